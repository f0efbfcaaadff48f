"""The kernel cache: Plans and loaded code in memory, above the disk cache."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from . import disk
from .arena import Arena, fit
from .dtypes import computing_size
from .form import Form
from .ir import Kernel
from .plan import Plan
from .planner import make_plan
from .runtime import Program, Runtime
from .settings import Settings
from .sweeps import Groups, fuse
from .tuning import Tuning

_MOST_PROGRAMS = 256


@dataclass(frozen=True)
class Problem:
    """A Form, known by a text that determines it. The Form is built only if no cache knows the text."""

    text: str
    owners: tuple[str, ...]
    dtype: str
    form: Callable[[], Form] = field(compare=False, repr=False)
    atomics: bool = False
    groups: Groups | None = None
    scatters: bool = True

    def settled(self, settings: Settings, tuning: Tuning, counts: Mapping[str, int] | None) -> Problem:
        """With the choices that change its kernels. With no `counts`, any fusion limit is taken to be met."""
        groups = None
        if settings.fusion_limit is not None and counts is not None:
            groups = fuse(self.form(), counts, tuning, computing_size(self.dtype), settings.fusion_limit)
        return replace(self, atomics=tuning.warps and not settings.deterministic, groups=groups)


class NotCompiledError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "a kernel is not loaded yet, and cannot be during a stream capture: "
            "call gpuconv.precompile with the same tp, dtype, device and wrt before the capture"
        )


@lru_cache(maxsize=4)
def generate(problem: Problem, tuning: Tuning) -> tuple[Plan, list[Kernel]]:
    tuning = replace(tuning, atomics=problem.atomics, parts=tuning.parts * problem.scatters)
    return make_plan(problem.form(), problem.owners, tuning, problem.dtype, problem.groups)


@lru_cache(maxsize=2 * _MOST_PROGRAMS)
def plan(problem: Problem, tuning: Tuning, lean: bool) -> Plan:
    tuning = replace(tuning, lean=lean)
    stored = disk.cached(f"plan {problem} {tuning}", lambda: pickle.dumps(generate(problem, tuning)[0]))
    return pickle.loads(stored)  # type: ignore[no-any-return]


def lay_out(
    problem: Problem, tuning: Tuning, counts: Mapping[str, int], settings: Settings, workers: int
) -> tuple[Problem, Arena]:
    """The problem, settled for these sizes, and its scratch."""
    problem = problem.settled(settings, tuning, counts)
    return problem, fit(partial(plan, problem, tuning), counts, settings.workspace_limit, workers)


_programs: dict[tuple[Runtime, Problem, bool], Program] = {}
_compiling = threading.Lock()

if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation: the child would inherit LLVM in the middle of it.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def program(runtime: Runtime, problem: Problem, lean: bool, *, capturing: bool = False) -> Program:
    """The loaded code. A runtime is one device, so the key holds the device's type and index."""
    key = runtime, problem, lean
    if found := _programs.get(key):
        return found
    if capturing:
        raise NotCompiledError
    with _compiling:
        if key not in _programs:
            tuning = replace(runtime.tuning, lean=lean)
            steps = plan(problem, runtime.tuning, lean)
            code = disk.cached(
                f"code {problem} {tuning} {runtime.compiler()}",
                lambda: runtime.compile(steps, generate(problem, tuning)[1]),
            )
            _programs[key] = runtime.load(steps, code)
            if len(_programs) > _MOST_PROGRAMS:
                del _programs[next(iter(_programs))]
        return _programs[key]

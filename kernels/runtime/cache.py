"""The kernel cache: Plans and loaded code in memory, in front of the disk cache."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Mapping
from dataclasses import replace

from ..codegen.planner import make_plan
from ..dtypes import computing_size
from ..form.problem import Problem
from ..form.settings import Settings
from ..ir.kernel import Kernel
from ..ir.plan import Plan
from ..ir.statements import flatten
from ..memo import FORMS_BYTES, Memo, memoized
from ..schedule.sweeps import fuse
from ..tuning import Tuning
from . import disk
from .protocols import LoadedCode, NotCompiledError, Runtime

# Loaded code holds an engine or module beside its bytes.
_LOADED_BYTES = 128 << 10


def settle(problem: Problem, settings: Settings, tuning: Tuning, counts: Mapping[str, int] | None) -> Problem:
    """Adds the choices that change a problem's kernels. With no `counts`, any fusion limit is taken to be met."""
    groups = None
    if settings.fusion_limit is not None and counts is not None:
        groups = fuse(problem.form(), counts, tuning, computing_size(problem.dtype), settings.fusion_limit)
    return replace(problem, atomics=tuning.warps and not settings.deterministic, groups=groups)


@memoized(FORMS_BYTES // 4, lambda made: 512 * sum(1 for kernel in made[1] for _ in flatten(kernel.body)))
def generate(problem: Problem, tuning: Tuning) -> tuple[Plan, list[Kernel]]:
    tuning = replace(tuning, atomics=problem.atomics, copies=tuning.copies * problem.scatters)
    return make_plan(problem.form(), problem.owners, tuning, problem.dtype, problem.groups)


@memoized(FORMS_BYTES, lambda plan: 4096 * len(plan.launches))
def plan(problem: Problem, tuning: Tuning, unpacked: bool) -> Plan:
    tuning = replace(tuning, unpacked=unpacked)
    stored = disk.cached(f"plan {problem} {tuning}", lambda: pickle.dumps(generate(problem, tuning)[0]))
    return pickle.loads(stored)  # type: ignore[no-any-return]


_programs = Memo[LoadedCode](FORMS_BYTES)
_compiling = threading.Lock()

if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation: the child would inherit LLVM in the middle of it.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def program(runtime: Runtime, problem: Problem, unpacked: bool, *, capturing: bool = False) -> LoadedCode:
    """The loaded code. A runtime is one device, so the key holds the device's type and index."""
    key = runtime, problem, unpacked
    if found := _programs.get(key):
        return found
    if capturing:
        raise NotCompiledError
    with _compiling:
        if (found := _programs.get(key)) is None:
            tuning = replace(runtime.tuning, unpacked=unpacked)
            its_plan = plan(problem, runtime.tuning, unpacked)
            code = disk.cached(
                f"code {problem} {tuning} {runtime.compiler()}",
                lambda: runtime.compile(its_plan, generate(problem, tuning)[1]),
            )
            found = _programs.put(key, runtime.load(its_plan, code), len(code) + _LOADED_BYTES)
        return found

"""The kernel cache: Plans and loaded code in memory, in front of the disk cache."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import replace

from ..codegen.planner import make_plan
from ..codegen.routines import Routine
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
def generate(problem: Problem | Routine, tuning: Tuning) -> tuple[Plan, list[Kernel]]:
    if isinstance(problem, Routine):
        return problem.generate(tuning)
    copies = tuning.copies * problem.scatters
    tuning = replace(tuning, atomics=problem.atomics, copies=copies, in_program=problem.in_program)
    return make_plan(problem.form(), problem.owners, tuning, problem.dtype, problem.groups, problem.adds)


@memoized(FORMS_BYTES, lambda plan: 4096 * len(plan.launches))
def plan(problem: Problem | Routine, tuning: Tuning, unpacked: bool) -> Plan:
    tuning = replace(tuning, unpacked=unpacked)
    stored = disk.cached(f"plan {problem} {tuning}", lambda: pickle.dumps(generate(problem, tuning)[0]))
    return pickle.loads(stored)  # type: ignore[no-any-return]


_loaded = Memo[LoadedCode](FORMS_BYTES)


def loaded(runtime: Runtime, problem: Problem | Routine, unpacked: bool, *, capturing: bool = False) -> LoadedCode:
    """The loaded code. A runtime is one device, so the key holds the device's type and index."""
    key = runtime, problem, unpacked
    if found := _loaded.get(key):
        return found
    if capturing:
        raise NotCompiledError
    with disk.COMPILING:
        if (found := _loaded.get(key)) is None:
            tuning = replace(runtime.tuning, unpacked=unpacked)
            its_plan = plan(problem, runtime.tuning, unpacked)
            code = disk.cached(
                f"code {problem} {tuning} {runtime.compiler()}",
                lambda: runtime.compile(its_plan, generate(problem, tuning)[1]),
            )
            found = _loaded.put(key, runtime.load(its_plan, code), len(code) + _LOADED_BYTES)
        return found

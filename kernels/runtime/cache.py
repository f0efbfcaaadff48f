"""The kernel cache: Plans and loaded code in memory, above the disk cache."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ..codegen.planner import make_plan
from ..dtypes import computing_size
from ..form.form import EDGE
from ..form.problem import Problem
from ..form.settings import DEFAULT_LIMIT, Settings
from ..ir.kernel import Kernel, flatten
from ..ir.plan import Plan
from ..ir.tiles import OVERHANG
from ..memo import FORMS_BYTES, Memo, memoized
from ..schedule.sweeps import fuse
from ..tuning import Tuning
from . import disk
from .arena import Arena, LimitError, fit
from .protocols import NotCompiledError, Program, Runtime

# A loaded program holds an engine or module beside its code.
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


def lay_out(
    problem: Problem, tuning: Tuning, counts: Mapping[str, int], settings: Settings, workers: int
) -> tuple[Problem, Arena]:
    """The problem, settled for these sizes, and its scratch."""
    problem = settle(problem, settings, tuning, counts)
    plan_for, limit = partial(plan, problem, tuning), settings.workspace_limit
    nodes = max((count for index, count in counts.items() if index != EDGE), default=0)
    if settings.default_limit and nodes < tuning.packed_nodes:
        packed = plan_for(False)
        limit = sum(b.row_bytes * counts.get(b.index, 1) for b in packed.buffers if b.rows == "index")
        limit += max(DEFAULT_LIMIT, tuning.tile_bytes if packed.longest_tile else 0)
    try:
        return problem, fit(plan_for, counts, limit, workers, not settings.default_limit)
    except LimitError as error:
        # The minimum that the error states has to do for any graph of this size.
        if hub_indices(plan_for(False), counts):
            try:
                fit(partial(plan, replace(problem, scatters=False), tuning), counts, error.least, workers)
            except LimitError as with_hubs:
                raise LimitError(error.limit, with_hubs.least) from None
        raise


def hub_indices(plan: Plan, counts: Mapping[str, int]) -> tuple[str, ...]:
    """The indices whose long rows call for a Plan that does not scatter.

    Only its owner can cut a long row into pieces. Added to edge by edge, it would lose digits in float32.
    """
    return plan.scattered if counts[EDGE] > OVERHANG and plan.dtype != "float64" else ()


_programs = Memo[Program](FORMS_BYTES)
_compiling = threading.Lock()

if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation: the child would inherit LLVM in the middle of it.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def program(runtime: Runtime, problem: Problem, unpacked: bool, *, capturing: bool = False) -> Program:
    """The loaded code. A runtime is one device, so the key holds the device's type and index."""
    key = runtime, problem, unpacked
    if found := _programs.get(key):
        return found
    if capturing:
        raise NotCompiledError
    with _compiling:
        if (found := _programs.get(key)) is None:
            tuning = replace(runtime.tuning, unpacked=unpacked)
            steps = plan(problem, runtime.tuning, unpacked)
            code = disk.cached(
                f"code {problem} {tuning} {runtime.compiler()}",
                lambda: runtime.compile(steps, generate(problem, tuning)[1]),
            )
            found = _programs.put(key, runtime.load(steps, code), len(code) + _LOADED_BYTES)
        return found

"""The kernels and workspace that a target would use for a Form, found without running anything."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from . import tuning
from .cpu import emit as cpu_emit
from .cpu.jit import host
from .cpu.pool import available_cores
from .cuda import driver
from .cuda import emit as cuda_emit
from .form import EDGE, Form
from .plan import Workspace, make_plan


@dataclass(frozen=True)
class KernelReport:
    name: str
    source: str = field(repr=False)
    """LLVM IR or CUDA, complete in itself."""
    warps: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    stack_bytes: int | None = None


def describe(
    form: Form, owners: Sequence[str], itemsize: int, counts: Mapping[str, int], target: str, threads: int | None
) -> tuple[tuple[KernelReport, ...], Workspace]:
    """`target` is "cpu" or a CUDA architecture."""
    if not counts[EDGE]:
        return (), Workspace({}, 0, 1)
    if target == "cpu":
        plan = make_plan(form, owners, host().tuning, itemsize)
        reports = tuple(KernelReport(kernel.name, cpu_emit.emit([kernel], itemsize)) for kernel in plan.kernels)
        return reports, plan.workspace(counts, threads or available_cores())
    plan = make_plan(form, owners, tuning.CUDA, itemsize)
    source = cuda_emit.emit(plan.kernels, itemsize, plan.tuning)
    used = driver.resources(source, target) if importlib.util.find_spec("cupy") else {}
    reports = tuple(
        KernelReport(
            kernel.name,
            cuda_emit.emit([kernel], itemsize, plan.tuning),
            counts[kernel.index] * kernel.columns,
            **(asdict(used[kernel.name]) if used else {}),
        )
        for kernel in plan.kernels
    )
    return reports, plan.workspace(counts, 1)

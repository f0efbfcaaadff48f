"""The kernels and workspace that a target would use for a Form, found without running anything."""

from __future__ import annotations

import importlib.util
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from ..cpu import emit as cpu_emit
from ..cpu.pool import available_cores
from ..cuda import emit as cuda_emit
from ..cuda import nvrtc
from ..cuda.geometry import geometry
from ..form.problem import Problem
from ..form.settings import Settings
from ..runtime import cache
from ..runtime.arena import Arena
from ..runtime.layout import lay_out
from . import tuned


@dataclass(frozen=True)
class KernelReport:
    name: str
    source: str = field(repr=False)
    """LLVM IR or CUDA, complete in itself."""
    launches: int | None = None
    warps: int | None = None
    """These two are totals over all tiles."""
    registers: int | None = None
    spill_bytes: int | None = None
    stack_bytes: int | None = None


def describe(
    problem: Problem, counts: Mapping[str, int], target: str, settings: Settings
) -> tuple[tuple[KernelReport, ...], Arena]:
    """`target` is "cpu" or a CUDA architecture. There has to be at least one edge."""
    constants = tuned.on_target(target).tuning
    workers = (settings.threads or available_cores()) if target == "cpu" else 1
    problem, arena = lay_out(problem, constants, counts, settings, workers)
    plan, kernels = cache.generate(problem, replace(constants, unpacked=arena.unpacked))
    if target == "cpu":
        return tuple(KernelReport(k.name, cpu_emit.emit(plan, [k])) for k in kernels), arena
    used = {}
    if importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        if target.rstrip("af") not in (known := nvrtc.architectures(cupy)):
            raise ValueError(f"target is {target!r}; expected 'cpu' or one that NVRTC knows: {', '.join(known)}")
        used = nvrtc.build(cupy, cuda_emit.emit(plan, kernels, constants), target)[1]
    launches, warps = Counter[str](), Counter[str]()
    for numbers, arguments, repeats in arena.rounds():
        for launch in (plan.launches[number] for number in numbers):
            if shape := geometry(launch, arguments, constants, plan.dtype):
                launches[launch.name] += repeats
                warps[launch.name] += repeats * math.prod(shape[0]) * shape[1] // 32
    reports = tuple(
        KernelReport(
            kernel.name,
            cuda_emit.emit(plan, [kernel], constants),
            launches[kernel.name],
            warps[kernel.name],
            **(asdict(used[kernel.name]) if used else {}),
        )
        for kernel in kernels
    )
    return reports, arena

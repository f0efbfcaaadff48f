"""Times the kernels as each tuning constant is changed in turn. Prints one JSON line for each variant.

python -m tools.sweep --device cuda --atoms 4096
"""

from __future__ import annotations

import argparse
import copy
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpuconv import Graph, interop
from gpuconv._bench import meters, structures
from gpuconv._bench.case import Case
from gpuconv._bench.own import Calls
from gpuconv._reference import TOLERANCES
from gpuconv.interop.device import Device

# In the order in which they are likely to matter: a sweep may be cut short.
WARPS: list[dict[str, Any]] = [
    {"prefetch": 0},
    {"prefetch": 8},
    {"columns_abreast": 1},
    {"columns_abreast": 16},
    {"hoist": False},
    {"live_values": 48, "registers": 80},
    {"min_columns": 1},
    {"warps_per_block": 2},
    {"warps_per_block": 8},
    {"live_values": 120, "registers": 168},
]
CORES: list[dict[str, Any]] = [
    {"chunk": 6, "prefetch": 6},
    {"chunk": 16, "prefetch": 16},
    {"prefetch": 20},
    {"accumulators": 12},
    {"accumulators": 26},
    {"parts": 2},
    {"hoist": False},
]


def sweep(device: Device, case: Case, budget: float) -> Iterator[dict[str, Any]]:
    """Each variant is checked, and then timed turn by turn with the present constants."""
    calls = Calls(case, device, threads=1)

    for changes in WARPS if device.runtime.tuning.warps else CORES:
        runtime = replace(device.runtime, tuning=replace(device.runtime.tuning, **changes))  # type: ignore[type-var]
        variant = replace(device, runtime=runtime)  # type: ignore[type-var]
        changed = copy.copy(calls)
        changed.graph = _sorted_for(variant, calls)
        error = changed.error()
        jobs: dict[str, meters.Job] = {"forward": calls.forward, "backward": calls.backward}
        times = meters.medians(jobs | {f"changed {name}": getattr(changed, name) for name in jobs}, budget)
        yield {
            "problem": case.problem,
            "changes": changes,
            "right": error <= TOLERANCES[case.dtype],
            "seconds": times,
            "speedup": {name: times[name] / times[f"changed {name}"] for name in jobs},
        }


def _sorted_for(device: Device, calls: Calls) -> Graph:
    """Calls run with the constants of their Graph's device."""
    interop.RECOGNISERS.insert(0, lambda array: device)
    try:
        return calls.sort()
    finally:
        del interop.RECOGNISERS[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--atoms", type=int, default=216)
    parser.add_argument("--problem", nargs="+", default=["mace-large", "nequip", "sevennet-l3i5"])
    parser.add_argument("--seconds", type=float, default=2.0)
    arguments = parser.parse_args()
    device, crystal = interop.named_device(arguments.device), structures.silicon(arguments.atoms, 6.0)
    for problem in arguments.problem:
        for row in sweep(device, Case(problem, crystal, "float32"), arguments.seconds):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()

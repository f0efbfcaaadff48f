"""Times a Potential on a device, and checks the timed calls against the CPU. It needs neither ASE nor vesin."""

from __future__ import annotations

import importlib
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from gpuconv import Potential
from gpuconv._bench import models, structures, systems
from gpuconv.interop.device import Device

STORED = Path(__file__).resolve().parent.parent / "tests/potential/stored/sevennet-1.safetensors"
_WITHOUT_VESIN = 64
"""A structure of so many atoms has all its pairs measured, with no search."""


def timed(name: str, device: Device, atoms: int, budget: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """On a few atoms, where launches set the pace, and on `atoms`. `name` is "stored", or one of SevenNet's."""
    if name == "stored":
        potential = Potential.load(STORED)
    else:
        potential = Potential.from_model(importlib.import_module("gpuconv._models.readers").load(name))
    for count in dict.fromkeys((8, atoms)):
        label, (positions, box) = f"{count} atoms", structures.silicon_positions(count)
        where: dict[str, Any] = {"cell": np.diag(box)}
        if count > _WITHOUT_VESIN and not find_spec("vesin"):
            copies, (positions, box) = count // _WITHOUT_VESIN, structures.silicon_positions(_WITHOUT_VESIN)
            label, positions = f"{copies} structures of {_WITHOUT_VESIN} atoms", np.tile(positions, (copies, 1))
            where = {"cell": np.tile(np.diag(box), (copies, 1, 1)), "batch": np.arange(copies).repeat(_WITHOUT_VESIN)}
        yield label, _measured(potential, device, systems.Motion(positions), where, budget)


def _measured(
    potential: Potential, device: Device, motion: systems.Motion, where: dict[str, Any], budget: float
) -> dict[str, Any]:
    numbers, times = np.full(len(motion.at(0)), 14), list[float]()
    with device.active():
        # The first call compiles, and is left out.
        while len(times) < 3 or sum(times[1:]) < budget:
            on_device = device.from_host(positions := motion.at(len(times)))
            device.synchronize()
            begin = time.perf_counter()
            result = potential(numbers, on_device, **where)
            device.synchronize()
            times.append(time.perf_counter() - begin)
        found = {key: device.to_host(getattr(result, key)) for key in models.TOLERANCES}
    on_cpu = potential(numbers, positions, **where)
    right = {key: getattr(on_cpu, key) for key in models.TOLERANCES}
    seconds = float(np.mean(times[1:]))
    verdict = models.judged(found, right, len(numbers) // np.size(on_cpu.energy), "the CPU")
    return verdict | {"seconds": seconds, "seconds_per_atom": seconds / len(numbers), "first_seconds": times[0]}

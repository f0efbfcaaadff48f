"""From structures to energies, forces and stresses. Between calls it keeps whatever still holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop.device import Device
from ..kernels.codegen.routines import TOTALS_WIDTH
from ..kernels.form.settings import Settings
from .lowering import Lowered
from .runner import Runner, volumes
from .skin import NeighbourList, spatial_order
from .structures import Structures


@dataclass(frozen=True)
class Result:
    """In eV and Å. With a batch, `energy` and `stress` have a first axis of structures."""

    energy: Any
    energies: Any
    """(atoms,): each atom's share."""
    forces: Any
    """(atoms, 3)."""
    stress: Any
    """(3, 3), with ASE's sign. None if no cell has a volume; NaN for such a structure among others."""


Lowering = Callable[[NDArray[Any], NDArray[Any] | None], tuple[Lowered, NDArray[Any]]]
"""From atomic numbers and a batch to the Program for them, and each atom's species in it."""


class Evaluator:
    """It serves one thread at a time. What it keeps changes no bit of any result."""

    def __init__(self, lowering: Lowering, cutoff: float, skin: float, device: Device) -> None:
        self._lowering, self._cutoff, self._skin = lowering, cutoff, skin
        self._runner = Runner(device, cutoff)
        self._atoms: tuple[Any, ...] = ()
        self._neighbours: NeighbourList | None = None

    def __call__(self, structures: Structures, settings: Settings, dtype: str, on_host: bool) -> Result:
        numbers, _, cells, _, batch = structures
        device, atoms, count = self._runner.device, len(numbers), len(cells)
        with device.active() as queue:
            results = self._step(structures, settings) if atoms else device.from_host(np.zeros(TOTALS_WIDTH * count))
            if on_host:
                results = device.to_host(results)
            totals, rest = results[: TOTALS_WIDTH * count].reshape(count, TOTALS_WIDTH), results[TOTALS_WIDTH * count :]
            energy, stress = totals[:, 0].astype(dtype), totals[:, 1:].astype(dtype).reshape(count, 3, 3)
            energies, forces = rest[:atoms].astype(dtype), rest[atoms : 4 * atoms].astype(dtype).reshape(atoms, 3)
            # Results that stay on a GPU go unchecked, as that would be a second wait.
            if isinstance(forces, np.ndarray) and not (np.isfinite(forces).all() and np.isfinite(energy).all()):
                raise FloatingPointError("an energy or a force is not finite; expected atoms less crowded, and in Å")
            if not on_host:
                self._runner.used_on(queue)
            if batch is None:
                energy, stress = energy[0], stress[0]
        return Result(energy, energies, forces, stress if volumes(cells).any() else None)

    def _step(self, structures: Structures, settings: Settings) -> Any:
        runner, (numbers, positions, cells, _, batch) = self._runner, structures
        atoms = (
            numbers.astype(np.int64).tobytes(),
            None if batch is None else batch.astype(np.int64).tobytes(),
            len(cells),
        )
        if atoms != self._atoms:
            self._atoms = ()
            runner.set_atoms(*self._lowering(numbers, batch), structures.owners, len(cells))
            self._atoms = atoms
        if not (self._neighbours and self._neighbours.serves(structures)):
            self._neighbours = None
            runner.set_edges(None)
            neighbours = NeighbourList(structures, self._cutoff, self._skin)
            runner.set_edges(neighbours.edges)
            self._neighbours = neighbours
        self._neighbours.refuse_coincident(structures)
        return runner.step(positions, cells, spatial_order(structures) if runner.wants_order() else None, settings)

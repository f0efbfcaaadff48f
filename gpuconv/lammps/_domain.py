"""One rank's share of a step, from LAMMPS's arrays and neighbour list to energies and forces.

LAMMPS keeps a ghost for each periodic image of an atom, and finds the virial from the forces on them. Here an atom has
one set of rows on a rank: a *ghost* is the first image of another rank's atom, and all further ones are *images*.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._graph.candidates import Candidates
from .._potential.layers import Reals
from .._potential.lowering import Lowered
from .._potential.runner import Runner
from .._potential.skin import spatial_order
from .._potential.structures import Structures
from ..interop.device import Device
from ..kernels.codegen.routines import TOTALS_WIDTH
from ..kernels.form.csr import MAX_COUNT
from ..kernels.form.settings import Settings
from ._halo import Halo, Integers, found, refuse_unowned
from ._ranks import Ranks

_NO_CELL = np.eye(3)[None]


class Neighbours(NamedTuple):
    """A full list with a skin, in LAMMPS's numbering."""

    atoms: Integers
    counts: Integers
    senders: Integers


class Domain:
    def __init__(self, lowered: Lowered, cutoff: float, device: Device, settings: Settings, ranks: Ranks) -> None:
        self._lowered, self._settings, self._ranks = lowered, settings, ranks
        self.halo: Halo | None = None
        self._runner = Runner(device, cutoff, self._exchange if ranks.size > 1 else None)

    def set_neighbours(self, neighbours: Neighbours, tags: Integers, positions: Reals) -> None:
        """Every rank calls it at the same time. The arrays have a row for each of LAMMPS's atoms and ghosts."""
        listed, counts, senders = neighbours
        if len(senders) > MAX_COUNT:
            raise ValueError(f"a rank has {len(senders)} neighbours; expected at most {MAX_COUNT}: use more ranks")
        self._runner.set_edges(None)
        self._order = spatial_order(Structures(listed, positions[listed], _NO_CELL, np.zeros((1, 3), bool), None))
        atoms, near = listed[self._order], np.zeros(len(tags), bool)
        near[senders], near[atoms] = True, False
        others = np.flatnonzero(near)
        foreign = others[found(tags[atoms], tags[others]) < 0]
        ghosts = foreign[np.unique(tags[foreign], return_index=True)[1]]
        if self._ranks.size > 1:
            self.halo = Halo(self._ranks, self._runner.device, tags[atoms], tags[ghosts])
            ghosts = ghosts[self.halo.order]
        else:
            refuse_unowned(tags[ghosts])
        near[ghosts] = False
        images, with_rows = np.flatnonzero(near), np.concatenate([atoms, ghosts])
        if not len(atoms):
            return
        # Counts are rounded up with copies that have no edges, so that a layout serves again after reneighbouring.
        self._points = np.concatenate([atoms, _padded(ghosts), _padded(images)])
        self._originals = _padded(found(tags[with_rows], tags[images]))
        self._used = np.concatenate([with_rows, images])
        self._places = np.r_[: len(with_rows), np.arange(len(images)) + len(self._points) - len(self._originals)]
        numbers = np.empty(len(tags), np.int32)
        numbers[self._used] = self._places

        offsets = np.full(len(self._points) + 1, len(senders), np.int32)
        starts, counts = (counts.cumsum() - counts)[self._order], counts[self._order]
        offsets[: len(atoms)] = counts.cumsum() - counts
        senders = numbers[senders][np.arange(len(senders)) + (starts - offsets[: len(atoms)]).repeat(counts)]
        self._runner.set_edges(Candidates(offsets, senders, np.zeros((len(senders), 3), np.float32)))
        self._species: Integers = np.zeros(0, np.int32)

    def step(self, species: Integers, positions: Reals, forces: Reals, unit: float) -> Reals:
        """Adds to `forces`, and returns the listed atoms' energies. `unit` is 1 eV in LAMMPS's units.

        A rank that lists no atoms need not call it. Monte Carlo moves change species between two lists.
        """
        runner, atoms = self._runner, len(self._order)
        if not np.array_equal(species := species[self._points], self._species):
            if species[self._places].min() < 0:
                raise ValueError("an atom's type has changed to one whose element is NULL; expected a new list first")
            self._species = species
            runner.set_atoms(self._lowered, species.clip(0), np.zeros(atoms, np.int32), 1, self._originals)
        with runner.device.active():
            results = runner.device.to_host(runner.step(positions[self._points], _NO_CELL, None, self._settings))
        results = unit * results[TOTALS_WIDTH:][: atoms + 3 * len(self._points)]
        if not np.isfinite(results).all():
            raise FloatingPointError("an energy or a force is not finite; expected atoms that are not so close")
        forces[self._used] += results[atoms:].reshape(-1, 3)[self._places]
        energies = np.empty(atoms)
        energies[self._order] = results[:atoms]
        return energies

    def _exchange(self, rows: Reals, reverse: bool) -> None:
        assert self.halo is not None
        self.halo.exchange(rows, reverse)


def _padded(indices: Integers) -> Integers:
    """With zeros, up to a length whose binary digits are zero after the first four."""
    return np.pad(indices, (0, -len(indices) % (1 << max(0, len(indices).bit_length() - 4))))

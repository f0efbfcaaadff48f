"""A neighbour list with a skin, which serves until atoms or cells move too far; and the atoms' order in space."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._graph.candidates import candidates, close_pairs
from .layers import Reals
from .structures import Structures

ONE_PLACE = 1e-6
"""Atoms that are nearer than this, in Å, have no direction between them."""

_MARGIN = 1e-5
_BIN, _BITS = 2.5, 10
_SPREAD = np.sum([(np.arange(1 << _BITS) >> bit & 1) << 3 * bit for bit in range(_BITS)], axis=0)


class NeighbourList:
    def __init__(self, structures: Structures, cutoff: float, skin: float) -> None:
        _, positions, cells, periodic, batch = structures
        self._first = structures
        self._cutoff, self._spare = cutoff, skin + _MARGIN
        self.edges = edges = candidates(positions, cutoff + self._spare, cells, periodic, batch)
        # Only these can come to one place while the list serves.
        close = close_pairs(edges, positions, cells, batch, self._spare + ONE_PLACE)
        self._close = edges.offsets.searchsorted(close, "right") - 1, edges.senders[close], edges.shifts[close]

    def serves(self, structures: Structures) -> bool:
        """A pair's vector is its first one, strained as the cell is, plus what its two atoms have moved beyond that."""
        first, (_, positions, cells, periodic, batch) = self._first, structures
        same_batch = batch is first.batch or np.array_equal(batch, first.batch)  # type: ignore[arg-type]
        if positions.shape != first.positions.shape or not same_batch or not np.array_equal(periodic, first.periodic):
            return False
        carried, least = first.positions, 1.0
        with np.errstate(all="ignore"):
            if (change := (cells - first.cells) * periodic[:, :, None]).any():
                if not np.abs(strains := np.linalg.pinv(first.cells * periodic[:, :, None]) @ change).max() < 1:
                    return False
                least = min(least, np.linalg.svd(np.eye(3) + strains, compute_uv=False).min())
                carried = carried + _times(carried, strains, batch)
            moves = positions - carried
            closer = 2 * np.sqrt(np.einsum("ai,ai->a", moves, moves).max())
        return bool(least * (self._cutoff + self._spare) - closer > self._cutoff)

    def refuse_coincident(self, structures: Structures) -> None:
        receivers, senders, shifts = self._close
        if not len(senders):
            return
        _, positions, cells, _, batch = structures
        images = _times(shifts, cells, None if batch is None else batch[senders])
        lengths = np.linalg.norm(positions[senders] - positions[receivers] + images, axis=1)
        if lengths[at := lengths.argmin()] < ONE_PLACE:
            raise ValueError(
                f"positions has atoms {receivers[at]} and {senders[at]} at one place"
                f"{', across the periodic boundary' * bool(shifts[at].any())}; "
                f"expected them at least {ONE_PLACE:g} Å apart"
            )


def spatial_order(structures: Structures) -> NDArray[np.int32]:
    """Atoms along a Z curve, so that a tile of them has few senders. It decides the bits, so it has no memory."""
    _, positions, cells, periodic, batch = structures
    if periodic.any():
        lattices = cells * periodic[:, :, None]
        positions = np.subtract(
            positions, _times(np.floor(_times(positions, np.linalg.pinv(lattices), batch) + 1e-9), lattices, batch)
        )
    bins = _SPREAD[np.floor(positions / _BIN).clip(-(2.0**62), 2.0**62).astype(np.int64) & (1 << _BITS) - 1]
    keys = bins[:, 0] << 2 | bins[:, 1] << 1 | bins[:, 2]
    return np.argsort(keys if batch is None else keys | batch.astype(np.int64) << 3 * _BITS, kind="stable").astype(
        np.int32
    )


def _times(rows: NDArray[Any], matrices: NDArray[Any], batch: NDArray[Any] | None) -> Reals:
    """Each row times its structure's matrix. Not by a BLAS, whose rounding may depend on its threads."""
    chosen = slice(1) if batch is None else batch
    total: Reals = (
        rows[:, :1] * matrices[chosen, 0] + rows[:, 1:2] * matrices[chosen, 1] + rows[:, 2:] * matrices[chosen, 2]
    )
    return total

"""Assigns atoms to parts by recursive coordinate bisection."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.integer]
Floats = NDArray[np.float64]


def coordinates(positions: Floats, cell: Floats, periodic: list[bool]) -> Floats:
    """Three numbers for each atom, along which to cut. Along a periodic axis, images of an atom get the same one."""
    repeated = cell[periodic]
    if not len(repeated) or not len(positions):
        return positions
    basis = cell.copy()
    basis[np.logical_not(periodic)] = np.linalg.svd(repeated)[2][len(repeated) :]
    fractions: Floats = positions @ np.linalg.inv(basis)
    for axis in np.flatnonzero(periodic):
        wrapped = fractions[:, axis] % 1
        # Wrapping around the cell separates atoms as a cut does, so wrap in the widest gap, such as a slab's vacuum.
        ordered = np.sort(wrapped)
        start = ordered[np.diff(ordered, prepend=ordered[-1] - 1).argmax()]
        fractions[:, axis] = wrapped + (wrapped < start)
    return fractions


def assign(places: Floats, senders: Indices, receivers: Indices, num_parts: int) -> NDArray[np.int64]:
    """Each atom's part. Every cut balances the edges, and is across the axis that makes the fewest ghosts."""
    # An atom counts for a little, so that those with no edges are spread too.
    loads = 16 * np.bincount(receivers, minlength=len(places)) + 1
    owners = np.zeros(len(places), np.int64)
    pending = [(np.arange(len(places)), senders, receivers, 0, num_parts)]
    while pending:
        atoms, senders, receivers, first, count = pending.pop()
        owners[atoms] = first
        if count == 1 or not len(atoms):
            continue
        lower = count // 2
        cuts = [_beyond(places[atoms, axis], loads[atoms], lower / count) for axis in range(3)]
        beyond = cuts[int(np.argmin([_ghosts(cut, senders, receivers) for cut in cuts]))]
        for side, start, share in ((~beyond, first, lower), (beyond, first + lower, count - lower)):
            inside, renumbered = side[senders] & side[receivers], np.cumsum(side, dtype=np.int32) - 1
            pending.append((atoms[side], renumbered[senders[inside]], renumbered[receivers[inside]], start, share))
    return owners


def _beyond(keys: Floats, loads: Indices, share: float) -> NDArray[np.bool_]:
    """Marks the atoms that are left once, in order of their keys, enough are taken to carry `share` of the load."""
    order = np.argsort(keys, kind="stable")
    totals = np.cumsum(loads[order])
    beyond = np.empty(len(keys), bool)
    beyond[order] = totals - loads[order] / 2 > share * totals[-1]
    return beyond


def _ghosts(beyond: NDArray[np.bool_], senders: Indices, receivers: Indices) -> int:
    return int(np.count_nonzero(np.bincount(senders[beyond[senders] != beyond[receivers]])))

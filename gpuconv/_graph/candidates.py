"""A Potential's neighbour list: 16 bytes an edge, in an order that depends on neither the reach nor the wrapping.

In a small structure every pair and image is measured, together with those of all like structures in the batch. The
others go to the general search, as does any that is odd, so all errors about a structure come from there.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import refuse_out_of_range
from .lattice import Floats, dual, heights
from .neighbours import MARGIN, PIECE, Indices, in_given_cell, most_edges, pairs, prepared

_BYTES_PER_EDGE = 32
_MOST_SHIFT = 2**24
"""float32 holds every whole number below this."""
_MOST_WORK = 1 << 18
"""Images of pairs that are measured at once. A structure with more is quicker to search."""
_PAIR_WORK = 8
"""What a pair itself costs, in images."""
_EYE = np.eye(3)


class Candidates(NamedTuple):
    """Edges by receiver, sender and shift. A vector is positions[sender] - positions[receiver] + shift @ cell."""

    offsets: NDArray[np.int32]
    """(atoms + 1,): where each receiver's edges start."""
    senders: NDArray[np.int32]
    shifts: NDArray[np.float32]
    """(edges, 3), whole numbers."""


def candidates(
    positions: Floats, reach: float, cells: Floats, periodic: NDArray[np.bool_], batch: NDArray[Any] | None
) -> Candidates:
    """An edge each way between all atoms and images that are nearer than `reach`, and some that are barely farther.

    Args:
        positions: (atoms, 3).
        reach: in their units.
        cells: (structures, 3, 3).
        periodic: (structures, 3).
        batch: each atom's structure, in any order, or None if there is only one.
    """
    if batch is not None:
        refuse_out_of_range("batch", batch, len(cells), f"structure < {len(cells)}")
        return _joined(_parts(positions, reach, cells, periodic, batch.astype(np.int64)), len(positions))
    lattices, duals, spans, work = _measures(reach, cells, periodic)
    if len(positions) and work[0] <= _MOST_WORK / len(positions) ** 2 and _near_origin(positions, reach).all():
        return _measured(positions[None], reach, lattices, duals, spans[0])
    return _searched(positions, reach, cells[0], periodic[0].tolist())


def close_pairs(
    found: Candidates, positions: Floats, cells: Floats, batch: NDArray[Any] | None, within: float
) -> Indices:
    """The numbers of the edges that are shorter than `within`, in order. Atoms may have moved since the search."""
    close, atoms = [np.zeros(0, np.int64)], len(positions)
    step = PIECE * atoms // (len(found.senders) + 1) + 1
    for first in range(0, atoms, step):
        rows, offsets = slice(first, first + step), found.offsets[first : first + step + 1]
        edges, counts = slice(offsets[0], offsets[-1]), offsets[1:] - offsets[:-1]
        vectors = positions.take(found.senders[edges], 0)
        vectors -= positions[rows].repeat(counts, 0)
        shifts = found.shifts[edges].astype(np.float64)
        if batch is None:
            vectors += shifts @ cells[0]
        else:
            vectors += np.einsum("ei,eij->ej", shifts, cells[batch[rows]].repeat(counts, 0))
        close.append((_squares(vectors) < within * within).nonzero()[0] + offsets[0])
    return np.concatenate(close)


def _squares(vectors: Floats) -> Floats:
    squares = vectors * vectors
    return squares[..., 0] + squares[..., 1] + squares[..., 2]


def _images(spans: Floats) -> Floats:
    """All shifts up to `spans`, in lexicographic order. So the zero is in the middle, and the reverse negates them."""
    shape = [2 * int(span) + 1 for span in spans.tolist()]
    return np.indices(shape, np.float64).reshape(len(shape), math.prod(shape)).T - spans


def _near_origin(positions: Floats, reach: float) -> NDArray[np.bool_]:
    """Which coordinates are so small that rounding stays within the margin. NaN is not."""
    return np.abs(positions) < 1e5 * reach


def _measures(reach: float, cells: Floats, periodic: NDArray[np.bool_]) -> tuple[Floats, Floats, Floats, Floats]:
    """For each cell: its periodic vectors, their dual, the images to each side, and the work for one pair.

    The work is infinite if the cell is too flat for this arithmetic, or not finite.
    """
    with np.errstate(all="ignore"):
        lattices, free = cells * periodic[:, :, None], ~periodic
        lengths = np.sqrt(_squares(lattices)) + free
        units = lattices / lengths[:, :, None]
        cosines = units @ units.swapaxes(1, 2) + free[:, None] * _EYE
        odd = ~(np.linalg.det(cosines) > 1e-4)
        cosines[odd] = _EYE
        duals = np.linalg.solve(cosines, units) / lengths[:, :, None]
        spans = np.floor(MARGIN * reach * np.sqrt(_squares(duals)) + 0.5)
        work = (2 * spans + 1).prod(axis=1) + _PAIR_WORK
    work[odd] = np.inf
    return lattices, duals.swapaxes(1, 2), spans, work


def _measured(positions: Floats, reach: float, lattices: Floats, duals: Floats, spans: Floats) -> Candidates:
    """For structures of one size, (structures, atoms, 3). Atoms are numbered through them all."""
    structures, atoms = positions.shape[:2]
    apart = (positions[:, None] - positions[:, :, None]).reshape(structures, -1, 3)
    wraps, images = np.rint(apart @ duals), _images(spans)
    apart -= wraps @ lattices
    moves = images @ lattices
    squares = apart @ (2 * moves).swapaxes(1, 2)
    squares += _squares(moves)[:, None]
    near = squares < ((MARGIN * reach) ** 2 - _squares(apart))[:, :, None]
    near[:, :: atoms + 1, len(images) // 2] = False
    pair, image = np.divmod(near.ravel().nonzero()[0], len(images))
    shifts = images.take(image, 0) - wraps.reshape(-1, 3).take(pair, 0)
    _check_shifts(shifts)
    offsets = pair.searchsorted(np.arange(0, structures * atoms * atoms + 1, atoms))
    senders = pair % atoms + pair // (atoms * atoms) * atoms
    return Candidates(offsets.astype(np.int32), senders.astype(np.int32), shifts.astype(np.float32))


def _searched(positions: Floats, cutoff: float, cell: Floats, periodic: Sequence[bool]) -> Candidates:
    """Between wrapped atoms there are few shifts. So an edge fits one integer, and those are sorted in place."""
    lattice, sums, reach = prepared(positions, cutoff, cell, periodic, _BYTES_PER_EDGE)
    atoms = len(positions)
    if not atoms:
        return _joined((), 0)
    wraps = np.rint(positions @ dual(lattice))
    wrapped, wraps = positions - wraps @ lattice, in_given_cell(wraps - wraps[0], sums, cell)
    spans = np.floor(1.05 * reach / heights(lattice) + 1)
    images = in_given_cell(_images(spans), sums, cell) + 0
    order = np.lexsort(images.T[::-1])
    images, ranks, last = images[order], order.argsort(), len(images) - 1
    strides = np.array([np.prod(2 * spans[axis + 1 :] + 1) for axis in range(len(spans))])
    low, high = last.bit_length(), last.bit_length() + atoms.bit_length()
    if atoms << high >= 2**63:
        raise ValueError(f"positions has {atoms} atoms; expected fewer than {2 ** ((63 - low) // 2)} in this cell")

    # One growing buffer, since the allocator would keep the memory of many small ones.
    buffer, edges = bytearray(), 0
    for first, second, found in pairs(wrapped, lattice, reach):
        _check_count(edges := edges + 2 * len(first))
        image = ranks.take((found @ strides).astype(np.int64) + last // 2)
        buffer += (first << high | second << low | image).data
        buffer += (second << high | first << low | last - image).data
    keys = np.frombuffer(buffer, np.int64)
    keys.sort()

    senders, shifts = np.empty(edges, np.int32), np.empty((edges, 3), np.float32)
    for start in range(0, edges, PIECE):
        piece = keys[start : start + PIECE]
        senders[start : start + PIECE] = sender = (piece & (1 << high) - 1) >> low
        shift = wraps.take(piece >> high, 0)
        shift -= wraps.take(sender, 0)
        shift += images.take(piece & (1 << low) - 1, 0)
        _check_shifts(shift)
        shifts[start : start + PIECE] = shift
    return Candidates(keys.searchsorted(np.arange(atoms + 1) << high).astype(np.int32), senders, shifts)


def _parts(
    positions: Floats, reach: float, cells: Floats, periodic: NDArray[np.bool_], batch: Indices
) -> Iterator[tuple[Indices, Candidates]]:
    """Some whole structures' atoms, and their edges with the atoms numbered in that order."""
    order, sizes = batch.argsort(kind="stable"), np.bincount(batch, minlength=len(cells))
    starts = sizes.cumsum() - sizes
    lattices, duals, spans, work = _measures(reach, cells, periodic)
    small = work <= _MOST_WORK / sizes.clip(min=1) ** 2
    small[batch[~_near_origin(positions, reach).all(axis=1)]] = False
    for structure in np.flatnonzero(~small):
        atoms = order[starts[structure] :][: sizes[structure]]
        try:
            yield atoms, _searched(positions[atoms], reach, cells[structure], periodic[structure].tolist())
        except ValueError as error:
            raise ValueError(f"in structure {structure}, {error}") from None
    alike: dict[tuple[float, ...], list[int]] = {}
    for number, kind in enumerate(np.column_stack([sizes, spans]).tolist()):
        if small[number] and kind[0]:
            alike.setdefault(tuple(kind), []).append(number)
    for group in alike.values():
        size = sizes[group[0]]
        step = int(_MOST_WORK / size**2 / work[group[0]])
        for some in (group[at : at + step] for at in range(0, len(group), step)):
            atoms = order[starts[some][:, None] + np.arange(size)]
            yield atoms.ravel(), _measured(positions[atoms], reach, lattices[some], duals[some], spans[some[0]])


def _joined(parts: Iterable[tuple[Indices, Candidates]], count: int) -> Candidates:
    offsets, kept, edges = np.zeros(count + 1, np.int32), [], 0
    for atoms, part in parts:
        _check_count(edges := edges + len(part.senders))
        offsets[atoms + 1] = np.diff(part.offsets)
        kept.append((atoms, part))
    offsets.cumsum(out=offsets)
    senders, shifts = np.empty(edges, np.int32), np.empty((edges, 3), np.float32)
    while kept:
        atoms, part = kept.pop()
        moves = (offsets[atoms] - part.offsets[:-1]).repeat(np.diff(part.offsets))
        for start in range(0, len(moves), PIECE):
            piece = slice(start, start + PIECE)
            places = moves[piece] + np.arange(start, start + len(moves[piece]))
            senders[places], shifts[places] = atoms.take(part.senders[piece]), part.shifts[piece]
    return Candidates(offsets, senders, shifts)


def _check_count(edges: int) -> None:
    most, expected = most_edges(_BYTES_PER_EDGE)
    if edges > most:
        raise ValueError(f"the atoms have {edges} edges or more; {expected}")


def _check_shifts(shifts: Floats) -> None:
    if (largest := np.abs(shifts).max(initial=0)) >= _MOST_SHIFT:
        raise ValueError(
            f"positions and cell give a shift of {largest:.0f} cells; expected less than {_MOST_SHIFT}: "
            "wrap the atoms into the cell, or reduce it"
        )

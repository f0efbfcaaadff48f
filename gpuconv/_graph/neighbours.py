"""The neighbour search: the one place that calls vesin.

vesin cuts its box into at most 100,000 bins and visits them all, so it is quick only in a compact box that atoms
fill. Any structure is brought to that form here. Pairs are searched a little past the cutoff, and then measured on
the positions as they were given.
"""

from __future__ import annotations

import builtins
import importlib.util
import itertools
import math
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.form.csr import MAX_COUNT
from .lattice import Floats, check_structure, dual, heights, reduced, reduced_sums

MAX_CELLS = 1 << 24
"""Most copies of the reduced cell that a search around one atom spans."""
MAX_DISTANCE = 1e13
"""In cutoffs, from the origin to an atom of a periodic structure. Past it, float64 is too coarse to wrap atoms."""
MARGIN = 1.0001
"""How far a search reaches, in cutoffs, so that rounding loses no pair."""
PIECE = 1 << 13
"""Pairs or edges that are worked on at once, so that temporary arrays stay in the cache."""

_GAP = 1.01
"""Empty space that no pair crosses, in units of the search's reach."""
_MOST_BINS = 50_000
_BYTES_PER_EDGE = 100
"""A little less than `neighbours` needs at its peak."""

Indices = NDArray[np.int64]
Pairs = tuple[Indices, Indices, Floats]
"""Two atoms and the shift of the second. Each pair occurs in one direction."""


def neighbours(
    positions: Floats, cutoff: float, cell: Floats, periodic: Sequence[bool]
) -> tuple[Indices, Indices, Floats, Floats]:
    """Receivers, senders and shifts, sorted in that order, and the vectors from the receivers to the senders."""
    lattice, sums, reach = prepared(positions, cutoff, cell, periodic, _BYTES_PER_EDGE)
    if not len(positions):
        return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 3)), np.zeros((0, 3))
    first, second, shifts = map(np.concatenate, zip(*pairs(positions, lattice, reach), strict=True))
    # Not a matrix product, whose rounding depends on the BLAS.
    offsets = sum(shifts[:, axis, None] * vector for axis, vector in enumerate(lattice))
    vectors = positions.take(second, 0) - positions.take(first, 0) + offsets
    near = np.flatnonzero(sum(column * column for column in vectors.T) < cutoff * cutoff)
    first, second, shifts, vectors = (array.take(near, 0) for array in (first, second, shifts, vectors))
    shifts = in_given_cell(shifts, sums, cell)
    receivers, senders = np.concatenate([first, second]), np.concatenate([second, first])
    shifts, vectors = np.concatenate([shifts + 0, 0 - shifts]), np.concatenate([vectors, 0 - vectors])
    order = _order(receivers * len(positions) + senders, shifts)
    return receivers[order], senders[order], shifts.take(order, 0), vectors.take(order, 0)


def _order(keys: Indices, shifts: Floats) -> Indices:
    order = np.argsort(keys)
    return order if np.diff(keys[order]).all() else np.lexsort((*shifts.T, keys))


def prepared(
    positions: Floats, cutoff: float, cell: Floats, periodic: Sequence[bool], edge_bytes: int
) -> tuple[Floats, Floats, float]:
    """After all checks: the reduced lattice, the whole numbers that make it of `cell`, and how far to search."""
    if not cutoff > 0:
        raise ValueError(f"cutoff is {cutoff}; expected more than 0")
    check_structure(positions, cell, periodic)
    lattice, sums = reduced(cell[list(periodic)])
    if len(positions):
        _check_size(positions, cutoff, lattice, edge_bytes)
    # Wrapping rounds the positions, by more the farther out they are.
    reach = MARGIN * cutoff + (1e-14 * np.abs(positions).max(initial=0) if len(lattice) else 0)
    return lattice, sums @ np.eye(3)[list(periodic)], reach


def in_given_cell(shifts: Floats, sums: Floats, cell: Floats) -> Floats:
    """Shifts in the reduced lattice, as shifts in `cell`."""
    if (np.abs(shifts) @ np.abs(sums)).max(initial=0) >= 2**53:
        raise ValueError(f"cell is {cell.tolist()}, so skewed that shifts pass 2**53; expected a reduced cell")
    return shifts @ sums


def most_edges(edge_bytes: int) -> tuple[int, str]:
    """The limit, and the words for it in an error."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    most = min(MAX_COUNT, memory // edge_bytes)
    why = "" if most == MAX_COUNT else f", which fill this machine's {memory / 1e9:.0f} GB of memory"
    return most, f"expected at most {most}{why}"


def _check_size(positions: Floats, cutoff: float, lattice: Floats, edge_bytes: int) -> None:
    """Refuse a hopeless search before it starts."""
    if len(lattice) and (farthest := np.abs(positions).max()) > MAX_DISTANCE * cutoff:
        raise ValueError(
            f"positions holds {farthest:.1e}; expected at most {MAX_DISTANCE:.0e} cutoffs in a periodic structure"
        )
    with np.errstate(all="ignore"):
        thickness = heights(lattice)
        spans = np.floor(cutoff / thickness + 0.5)
        cells = np.prod(2 * spans + 1)
    if not cells <= MAX_CELLS:
        raise ValueError(
            f"cutoff {cutoff} gives too many edges in this cell: it spans {cells:.1e} images, whose planes are "
            f"{thickness.min():.1e} apart; expected at most {MAX_CELLS}: is the cell nearly flat, or in other units?"
        )
    (most, expected), candidates = most_edges(edge_bytes), len(positions) ** 2 * cells
    if candidates <= most:
        return
    # The share of all pairs of an atom and an image that are edges, from a sample, less four standard errors.
    random, size = np.random.default_rng(0), int(min(1000 * candidates / most, len(positions) // 2 + 20_000))
    first, second = random.integers(len(positions), size=(2, size))
    with np.errstate(over="ignore", invalid="ignore"):
        apart = positions[second] - positions[first]
        shifts = (
            np.floor(random.random((size, len(lattice))) * (2 * spans + 1)) - spans - (apart @ dual(lattice)).round()
        )
        hits = np.count_nonzero(np.linalg.norm(apart + shifts @ lattice, axis=1) < cutoff)
    if candidates * (hits - 4 * math.sqrt(hits)) / size > most:
        raise ValueError(
            f"cutoff {cutoff} gives some {candidates * hits / size:.1e} edges{' in this cell' * bool(len(lattice))}; "
            + expected
        )


def pairs(positions: Floats, lattice: Floats, reach: float) -> Iterator[Pairs]:
    """All pairs within `reach`, in pieces."""
    wraps, closed = _wrapped(positions, lattice, reach)
    points, box = _compact(positions - wraps @ lattice, lattice[closed], reach)
    bins = heights(box).clip(min=1)
    wanted = 2 * len(points) + 64
    if (slabs := min(math.ceil(min(bins.prod(), wanted) / _MOST_BINS), 5)) > 1:
        # Too much for vesin's bins. Each slab, with the atoms that border on it, has fewer: no thick layer is empty.
        depths = slabs * (points @ dual(box)[:, bins.argmax()])
        owners, border = np.floor(depths) % slabs, _GAP * slabs / bins.max()
        for slab in range(slabs):
            atoms = np.flatnonzero((depths - slab + border) % slabs < 1 + 2 * border)
            for first, second, shifts in pairs(positions[atoms], lattice, reach) if len(atoms) else ():
                kept = owners[atoms[np.minimum(first, second)]] == slab
                yield atoms[first[kept]], atoms[second[kept]], shifts[kept]
        return
    folds = math.ceil(bins.prod() / wanted)
    for first, second, found in _folded(points, box, folds) if folds > 1 else _vesin(points, box):
        shifts = wraps.take(first, 0) - wraps.take(second, 0)
        for at, axis in enumerate(np.flatnonzero(closed)):
            shifts[:, axis] += found[:, at]
        yield first, second, shifts


def _wrapped(positions: Floats, lattice: Floats, reach: float) -> tuple[Floats, NDArray[np.bool_]]:
    """The shifts that bring the atoms into one cell, and the axes along which pairs can still leave that cell.

    Where a layer of vacuum is thicker than `reach`, the cell's faces are put in it.
    """
    fractions = positions @ dual(lattice)
    wraps, closed = fractions.round(), np.ones(len(lattice), bool)
    for axis, height in enumerate(heights(lattice)):
        inside = fractions[:, axis] - wraps[:, axis]
        ordered = np.sort(inside)
        gaps = np.diff(ordered, prepend=ordered[-1] - 1)
        if gaps.max() * height > _GAP * reach:
            wraps[:, axis] -= inside < ordered[gaps.argmax()]
            closed[axis] = False
    if closed.any() and not closed.all():
        # Without a slanted axis, the others have new faces: atoms may be far outside them, or leave vacuum along them.
        more, still = _wrapped(positions - wraps @ lattice, lattice[closed], reach)
        wraps[:, closed] += more
        closed[closed.copy()] = still
    return wraps, closed


def _compact(positions: Floats, lattice: Floats, reach: float) -> tuple[Floats, Floats]:
    """Points with the same pairs, in units of `reach`, and a periodic box whose first vectors stand for `lattice`.

    Along the other axes, each empty layer shrinks to `_GAP`, and one more keeps the box's images apart.
    """
    count = len(lattice)
    frame = np.linalg.qr(lattice.T, mode="complete")[0] if count else np.eye(3)
    points, box = positions @ frame, np.zeros((3, 3))
    points[:, :count] /= reach
    box[:count, :count] = lattice @ frame[:, :count] / reach
    for axis in range(count, 3):
        order = np.argsort(points[:, axis])
        with np.errstate(over="ignore"):
            steps = np.diff(points[order, axis], prepend=points[order[0], axis]).clip(max=_GAP * reach) / reach
        points[order, axis] = np.cumsum(steps)
        box[axis, axis] = points[order[-1], axis] + _GAP
    return points, box


def _folded(points: Floats, box: Floats, folds: int) -> Iterator[Pairs]:
    """The pairs in a mostly empty box, from a search in one that is `folds` times smaller.

    The small box's lattice has one more vector, a fraction of a sum of the large one's. That lays distant regions over
    each other, and the pairs that it makes up are those whose shifts are not whole in the large box.
    """
    longest, *others = np.argsort(-heights(box))
    sums = folds * np.eye(3, dtype=np.int64)
    sums[longest, longest] = 1
    # Multiples of these ratios spread evenly over a square, so no wire or sheet is laid over itself again and again.
    for axis, ratio in zip(others, (0.7548776662, 0.5698402910), strict=True):
        sums[longest, axis] = next(n for n in itertools.count(round(ratio * folds)) if math.gcd(n, folds) == 1)
    small, counts = reduced_sums(sums.tolist(), box)
    for first, second, found in _vesin(points, small / folds):
        shifts, rest = np.divmod(found.astype(np.int64) @ counts.astype(np.int64), folds)
        real = np.flatnonzero(rest[:, 0] | rest[:, 1] | rest[:, 2] == 0)
        yield first[real], second[real], shifts.take(real, 0).astype(np.float64)


def _vesin(points: Floats, box: Floats) -> Iterator[Pairs]:
    search = (sys.modules.get("vesin") or _vesin_alone()).NeighborList(cutoff=1.0, full_list=False)
    # Its pool of threads would copy the pairs. Older versions have neither the pool nor an argument for it.
    search.n_threads = 1
    first, second, shifts = search.compute(points, box, True, "ijS", False)
    # These are views of memory that goes with `search`, so only copies leave.
    for start in range(0, len(first) or 1, PIECE):
        piece = slice(start, start + PIECE)
        yield first[piece].astype(np.int64), second[piece].astype(np.int64), shifts[piece].astype(np.float64)


@cache
def _vesin_alone() -> ModuleType:
    """A private copy of vesin's search, for NumPy. `import vesin` imports torch and CuPy too, which takes seconds."""
    if (installed := importlib.util.find_spec("vesin")) is None:
        raise RuntimeError("finding neighbours needs vesin: install gpuconv with its structures extra")
    package = sys.modules["_gpuconv_vesin"] = ModuleType("_gpuconv_vesin")
    package.__path__ = list(installed.submodule_search_locations or ())
    spec = importlib.util.find_spec("_gpuconv_vesin._neighbors")
    if spec is None or spec.loader is None:
        return importlib.import_module("vesin")

    def importing(name: str, *rest: Any) -> ModuleType:
        if name in ("torch", "cupy"):
            raise ImportError(name)
        return builtins.__import__(name, *rest)

    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": importing}
    spec.loader.exec_module(module)
    return module

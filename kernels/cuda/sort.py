"""The launches of the stable sort in sort.cu."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from itertools import accumulate

from ..form.csr import lookup_name, offsets_name
from ..form.form import EDGE
from ..runtime.arena import ALIGNMENT
from ..runtime.protocols import Indices, Views
from .driver import Function

_DIGIT_BITS = 8
_THREADS = 256
_MIN_TILE = 256
_MAX_TILES = 4096


@cache
def source() -> str:
    return files(__package__).joinpath("sort.cu").read_text(encoding="utf-8")


def kernel_names() -> list[str]:
    return re.findall(r"__global__ void (\w+)", source())


def _tile(edges: int) -> int:
    return max(_MIN_TILE, -(-edges // _MAX_TILES))


def scratch_offsets(edges: int, indices: int) -> list[int]:
    """Where each of the sort's buffers starts, and then where the last one ends."""
    digits = 1 << _DIGIT_BITS
    lengths = (digits * -(-edges // _tile(edges)), digits, edges, edges, *[edges] * indices)
    return list(accumulate((4 * length + -4 * length % ALIGNMENT for length in lengths), initial=0))


def sort(
    run: Mapping[str, Function], indices: Indices, counts: Mapping[str, int], edges: int, results: Views, scratch: int
) -> None:
    tile = _tile(edges)
    tiles, blocks, digits = -(-edges // tile), -(-edges // _THREADS), 1 << _DIGIT_BITS
    histogram, totals, dropped, spare, *narrowed, _ = (scratch + at for at in scratch_offsets(edges, len(indices)))
    rows = dict(zip(indices, narrowed, strict=True))
    for number, (name, (view, itemsize)) in enumerate(indices.items()):
        integers = itemsize, counts[name], number == 0, edges
        run["narrow"]((blocks,), _THREADS, (view.address, rows[name], dropped), integers)
    for owner, count in counts.items():
        keys = rows[owner], dropped
        shifts = range(0, max(count.bit_length(), 1), _DIGIT_BITS)
        # Rounds alternate between two buffers, and the last has to write the result.
        order, other = results[lookup_name(owner, EDGE)].address, spare
        if len(shifts) % 2:
            order, other = other, order
        for shift in shifts:
            run["count_digits"]((tiles,), 32, (*keys, order, histogram), (count, shift, tile, edges))
            run["scan_tiles"]((digits,), 32, (histogram, totals), (tiles,))
            run["place_digits"]((tiles,), 32, (*keys, order, histogram, totals, other), (count, shift, tile, edges))
            order, other = other, order
        offsets = results[offsets_name(owner)].address
        run["find_offsets"]((count // _THREADS + 1,), _THREADS, (*keys, order, offsets), (count, edges))
        for name in counts:
            result = results[lookup_name(owner, name)].address
            run["reorder"]((blocks,), _THREADS, (rows[name], dropped, order, result), (edges,))

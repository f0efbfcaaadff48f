"""The launches of the stable sort in sort.cu."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files

from ..form import EDGE
from ..runtime import Allocator, View
from ..walk import lookup_name, offsets_name

_DIGIT_BITS = 8
_THREADS = 256
_MIN_TILE = 256
_MAX_TILES = 4096

Launch = Callable[[str, int, int, Sequence[int], Sequence[int]], None]
"""Takes a kernel's name, blocks, threads in a block, addresses and integers."""


@cache
def source() -> str:
    return files(__package__).joinpath("sort.cu").read_text(encoding="utf-8")


def kernel_names() -> list[str]:
    return re.findall(r"__global__ void (\w+)", source())


def sort(
    launch: Launch,
    indices: Mapping[str, tuple[View, int]],
    counts: Mapping[str, int],
    edges: int,
    results: Mapping[str, View],
    allocate: Allocator,
) -> None:
    tile = max(_MIN_TILE, -(-edges // _MAX_TILES))
    tiles, blocks, digits = -(-edges // tile), -(-edges // _THREADS), 1 << _DIGIT_BITS
    scratch = [allocate(4 * length) for length in (digits * tiles, digits, edges, edges, *[edges] * len(indices))]
    histogram, totals, dropped, spare, *narrowed = (view.address for view in scratch)
    rows = dict(zip(indices, narrowed, strict=True))
    for number, (name, (view, itemsize)) in enumerate(indices.items()):
        launch(
            "narrow",
            blocks,
            _THREADS,
            (view.address, rows[name], dropped),
            (itemsize, counts[name], number == 0, edges),
        )
    for owner, count in counts.items():
        keys = rows[owner], dropped
        shifts = range(0, max(count.bit_length(), 1), _DIGIT_BITS)
        # Rounds alternate between two buffers, and the last has to write the result.
        order, other = results[lookup_name(owner, EDGE)].address, spare
        if len(shifts) % 2:
            order, other = other, order
        for shift in shifts:
            launch("count_digits", tiles, 32, (*keys, order, histogram), (count, shift, tile, edges))
            launch("scan_tiles", digits, 32, (histogram, totals), (tiles,))
            launch("place_digits", tiles, 32, (*keys, order, histogram, totals, other), (count, shift, tile, edges))
            order, other = other, order
        offsets = results[offsets_name(owner)].address
        launch("find_offsets", count // _THREADS + 1, _THREADS, (*keys, order, offsets), (count, edges))
        for name in counts:
            result = results[lookup_name(owner, name)].address
            launch("reorder", blocks, _THREADS, (rows[name], dropped, order, result), (edges,))

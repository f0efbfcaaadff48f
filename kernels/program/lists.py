"""The index arrays that a Program reads beside its neighbour list, made on the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..form.csr import lookup_name, offsets_name, stable_order
from ..form.form import EDGE, RECEIVER, SENDER
from .sizes import Tile, tile_lengths

Indices = NDArray[Any]

RUN = 128
"""The most atoms whose totals one thread sums."""


def by_sender(senders: Indices, count: int) -> dict[str, Indices]:
    return {"sender_starts": _starts(senders, count), "by_sender": stable_order(senders, count)}


def runs_of(structures: Indices, count: int) -> dict[str, Indices]:
    """Each structure's atoms in short runs, which a GPU sums side by side."""
    starts = _starts(structures, count)
    lengths = -(-np.diff(starts) // RUN)
    firsts, numbers = np.concatenate([[0], np.cumsum(lengths)]), np.arange(lengths.sum())
    begins = RUN * numbers + np.repeat(starts[:-1] - RUN * firsts[:-1], lengths)
    return {
        "run_offsets": np.append(begins, len(structures)),
        "run_members": stable_order(structures, count),
        "structure_offsets": firsts,
        "structure_members": numbers,
    }


def least_tile(offsets: Indices, senders: Indices, count: int, atoms: int, gpu: bool) -> Tile:
    """The most edges and senders that a tile of so many atoms has. On a CPU, any atoms may come to share one."""
    if not gpu:
        edges = int(np.sort(np.diff(offsets))[-atoms:].sum())
        return Tile(atoms, edges, min(count, edges))
    tiles = [(len(numbers), len(members)) for _, members, numbers in _tiles(offsets, senders, count, atoms)]
    return Tile(atoms, *map(max, zip(*tiles, strict=True)))


def tile_lists(offsets: Indices, senders: Indices, count: int, tile: Tile) -> dict[str, Indices]:
    """For a GPU: each tile as a graph of its own, padded to one size. Its edges keep their numbers."""
    tiles = -(-(len(offsets) - 1) // tile.atoms)
    lists = {name: np.zeros((tiles, length), np.int32) for name, length in tile_lengths(tile).items()}
    lists["members"][:] = -1
    for at, (bounds, members, numbers) in enumerate(_tiles(offsets, senders, count, tile.atoms)):
        receivers = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        indices = {EDGE: np.arange(bounds[0], bounds[-1]), RECEIVER: receivers, SENDER: numbers}
        lists["members"][at, : len(members)] = members
        for owner, rows in ((RECEIVER, tile.atoms), (SENDER, tile.senders)):
            lists[offsets_name(owner)][at] = _starts(indices[owner], rows)
            order = stable_order(indices[owner], rows) if owner == SENDER else slice(None)
            for index, values in indices.items():
                lists[lookup_name(owner, index)][at, : len(values)] = values[order]
    return lists


def _tiles(offsets: Indices, senders: Indices, count: int, atoms: int) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Each tile's offsets, the atoms that send to it, and each edge's number among those. One tile has all atoms."""
    if atoms == len(offsets) - 1:
        yield offsets, np.arange(count), senders
        return
    for first in range(0, len(offsets) - 1, atoms):
        bounds = offsets[first : first + atoms + 1]
        yield bounds, *np.unique(senders[bounds[0] : bounds[-1]], return_inverse=True)


def _starts(keys: Indices, count: int) -> Indices:
    return np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])

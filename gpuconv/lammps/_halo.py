"""Finds the ranks that own a rank's ghosts, and moves rows between them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop.device import Device
from ._ranks import Ranks

Integers = NDArray[Any]


def found(tags: Integers, wanted: Integers) -> Integers:
    """Where each wanted tag is among `tags`, or -1."""
    order = tags.argsort()
    if (twice := np.flatnonzero(np.diff(tags[order]) == 0)).size:
        raise ValueError(f"two atoms have the ID {tags[order[twice[0]]]}; expected unique IDs, and atom_modify id yes")
    if not len(tags):
        return np.full(len(wanted), -1)
    at = order.take(tags.searchsorted(wanted, sorter=order), mode="clip")
    return np.where(tags[at] == wanted, at, -1)


class Halo:
    """Both ends of a message list its rows by tag, so only the rows travel. They pass through the host."""

    def __init__(self, ranks: Ranks, device: Device, own: Integers, ghosts: Integers) -> None:
        """`own` and `ghosts` are distinct tags. Every rank makes its Halo at the same time."""
        self._ranks, self._device, self.sent_bytes = ranks, device, 0
        loans = _loans(ranks, own, ghosts)
        lent, borrowed = loans[loans[:, 1] == ranks.rank], loans[loans[:, 2] == ranks.rank]
        lent, borrowed = lent[np.lexsort(lent.T[[0, 2]])], borrowed[np.lexsort(borrowed.T[[0, 1]])]
        self.order = found(ghosts, borrowed[:, 0])
        """The ghosts' rows follow the atoms' in this order."""
        self._ghosts = slice(len(own), len(own) + len(ghosts))
        self._borrowers, self._owners = _stretches(lent[:, 2]), _stretches(borrowed[:, 1])
        with device.active():
            self._lent = device.from_host(found(own, lent[:, 0]))

    def exchange(self, rows: Any, reverse: bool) -> None:
        """Fills the ghosts' rows; or in reverse adds them to their owners', in the order of the ranks."""
        if not (self._borrowers or self._owners):
            return
        device, lent, ghosts = self._device, self._lent, rows[self._ghosts]
        sent = np.ascontiguousarray(device.to_host(ghosts if reverse else rows[lent]))
        received = np.empty((len(lent if reverse else ghosts), sent.shape[1]), sent.dtype)
        self.sent_bytes += sent.nbytes
        if reverse:
            self._ranks.swap(sent, self._owners, received, self._borrowers)
            terms = device.from_host(received)
            for stretch in self._borrowers.values():
                rows[lent[stretch]] = rows[lent[stretch]] + terms[stretch]
        else:
            self._ranks.swap(sent, self._borrowers, received, self._owners)
            ghosts[...] = device.from_host(received)


def _loans(ranks: Ranks, own: Integers, ghosts: Integers) -> Integers:
    """A row of tag, owner and borrower for each ghost of this rank, and for each that another has of its atoms.

    A tag's owner and borrowers all write to the rank that the tag picks, which introduces them. So no rank holds
    all tags, and nothing depends on how LAMMPS has divided space.
    """
    tags = np.concatenate([own, ghosts], dtype=np.int64)
    notes = np.column_stack([tags, np.full(len(tags), ranks.rank), np.arange(len(tags)) < len(own)])
    notes = ranks.delivered(notes, tags % ranks.size)
    owned, wanted = notes[notes[:, 2] == 1], notes[notes[:, 2] == 0]
    at = found(owned[:, 0], wanted[:, 0])
    refuse_unowned(wanted[at < 0, 0])
    loans = np.column_stack([wanted[:, 0], owned[at, 1], wanted[:, 1]])
    return ranks.delivered(np.concatenate([loans, loans]), loans[:, 1:].T.ravel())


def refuse_unowned(tags: Integers) -> None:
    if len(tags):
        raise RuntimeError(f"atom {tags[0]} is a neighbour, but is in no rank's own list; expected it in one")


def _stretches(ranks: Integers) -> dict[int, slice]:
    """Where each rank is in a sorted array."""
    listed = (array.tolist() for array in np.unique(ranks, return_index=True, return_counts=True))
    return {rank: slice(start, start + count) for rank, start, count in zip(*listed, strict=True)}

"""The sizes that a Program is laid out for, and the arrays that a call gives it."""

from __future__ import annotations

from typing import NamedTuple

from ..codegen.routines import TOTALS_WIDTH
from ..form.csr import array_lengths
from ..form.form import RECEIVER, SENDER
from ..ir.plan import WORKSPACE

SPECIES = "species"
"""The index of a constant that has a row for each species."""

_BY_ATOM = ("positions", "cells", "references", SPECIES, "structures", "order", "places", "species_in_order")
_BY_CANDIDATE = ("offsets", "senders", "shifts", "sender_starts", "by_sender")
_RUNS = ("run_offsets", "run_members", "structure_offsets", "structure_members")
TILE_LISTS = (*array_lengths({RECEIVER: 0, SENDER: 0}, 0), "members")
"""A GPU is given these for every tile. A CPU makes those that it needs as it goes."""
ADDRESSES = (WORKSPACE, "constants", "results", *_BY_ATOM, *_BY_CANDIDATE, *_RUNS, *TILE_LISTS)


class Sizes(NamedTuple):
    atoms: int
    """Those that have edges and an energy."""
    senders: int
    """Those, and after them any ghosts."""
    candidates: int
    """Room for them."""
    species: int
    structures: int
    runs: int
    """The stretches of atoms that are summed before those sums are, for the structures' totals."""
    exchanges: bool = False
    """Whether the Program stops for ghosts' rows to be exchanged, even if it has none itself."""


class Tile(NamedTuple):
    atoms: int
    edges: int
    senders: int
    """These two are room for those of any tile."""


def results_length(sizes: Sizes) -> int:
    """The array "results" holds each structure's totals, the atoms' energies, and the senders' forces, in float64."""
    return TOTALS_WIDTH * sizes.structures + sizes.atoms + 3 * sizes.senders


def tile_lengths(tile: Tile) -> dict[str, int]:
    """Of each of TILE_LISTS, for one tile."""
    return {**array_lengths({RECEIVER: tile.atoms, SENDER: tile.senders}, tile.edges), "members": tile.senders}

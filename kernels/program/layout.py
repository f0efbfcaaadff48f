"""Chooses a Program's phases, its tile and its workers, for a call's sizes and Settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..codegen.routines import Routine
from ..dtypes import computing_size
from ..form.problem import Problem
from ..form.settings import Settings
from ..ir.plan import Plan
from ..ir.script import Script
from ..runtime import cache
from ..runtime.arena import Buffer, LimitError
from ..tuning import Tuning
from .phases import fuse
from .placement import Exchange, Placement
from .program import Program, with_reverse
from .sizes import Sizes, Tile

# A tile is chosen for atoms with so many edges and so many senders of their own, whatever the real numbers are: those
# depend on the skin, and the tile decides the bits.
_USUAL_EDGES, _USUAL_SENDERS = 64, 4
_TILES_IN_LIMIT, _ENOUGH_TILES = 8, 32
_CORE_BYTES = 8 << 20


class Layout(NamedTuple):
    script: Script
    """The code of its runs is each one's problem."""
    tile: Tile
    workers: int
    size: int
    buffers: tuple[Buffer, ...]
    """The values that have rows for all atoms or edges. They live from one phase to another."""
    exchanges: tuple[Exchange, ...]


def lay_out(
    program: Program, tuning: Tuning, sizes: Sizes, room: Callable[[int], Tile], settings: Settings, threads: int
) -> Layout:
    """`room` gives the Tile for a number of atoms."""

    def plan_of(problem: Problem | Routine) -> Plan:
        return cache.plan(problem, tuning, False)

    # A GPU has memory to spare, and each further launch costs it time. Ranks would have to exchange rows again.
    calls, widths = with_reverse(program, plan_of, recompute=not (tuning.warps or sizes.exchanges))
    atoms, limit = min(sizes.atoms, tuning.tile_atoms), None if settings.default_limit else settings.workspace_limit
    if not tuning.warps and sizes.atoms < _ENOUGH_TILES * tuning.tile_atoms:
        # Tiles of half the size are about as quick, and give more threads some work.
        atoms = -(-sizes.atoms // max(1, 2 * sizes.atoms // tuning.tile_atoms))
    most = settings.fusion_limit and settings.fusion_limit // (atoms * computing_size(program.dtype))
    phases = fuse(calls, widths, most)

    def placed(tile: Tile, sizes: Sizes) -> Placement:
        return Placement(program, plan_of, tuning, sizes, tile, phases, widths)

    budget = tuning.tile_bytes if tuning.warps else _CORE_BYTES
    budget = budget if limit is None else min(budget, limit // _TILES_IN_LIMIT)
    # A worker also has a number for each of all atoms, which no tile shrinks.
    usual = placed(Tile(atoms, _USUAL_EDGES * atoms, _USUAL_SENDERS * atoms), sizes._replace(senders=1)).worker_bytes
    atoms = max(1, min(atoms, atoms * budget // usual))
    while True:
        tiles = -(-sizes.atoms // atoms)
        found = placed(room(-(-sizes.atoms // tiles)), sizes)
        workers = min(threads, tiles, threads if limit is None else (limit - found.shared_bytes) // found.worker_bytes)
        if workers > 0:
            size = found.shared_bytes + workers * found.worker_bytes
            return Layout(found.script(), found.tile, workers, size, found.shared, found.exchanges())
        if atoms == 1:
            raise LimitError(limit or 0, found.shared_bytes + found.worker_bytes)
        atoms //= 2


def with_room(count: int) -> int:
    """Edge counts drift, and a layout should outlast that."""
    return count + count // 8 + 64


def roomy(least: Tile, sizes: Sizes) -> Tile:
    return Tile(least.atoms, with_room(least.edges), min(sizes.senders, with_room(least.senders)))

"""Bounds on a kernel's work: tiles of edges, and the cuts in long rows.

A launch covers one *tile* of positions in the owner's order, so that per-edge scratch needs rows for
one tile only. A row is cut at each multiple of CUT that lies at least CUT past its start. So short rows
are never cut, no piece is as long as 2 * CUT, and a tile has at most one piece for each CUT positions.

A task is a row's first piece, which is stored where the row's result goes, or a later one, which is
stored in the workspace and added afterwards. Each piece belongs to the tile in which it starts.
"""

from __future__ import annotations

from collections.abc import Sequence

from .ir import CUTS, PART, ROW, TASK, Expr, For, If, Kernel, Let, Lookup, Name, Set, Statement, Symbolic, count_of, op
from .walk import lookup_name, offsets_name

CUT = 128
OVERHANG = 2 * CUT
"""How far past the end of its tile a piece may reach."""

TILE = "tile"
"""Stands for an index where tasks are the tile's positions."""

TILE_BEGIN = Name("tile_begin")
TILE_END = Name("tile_end")
"""One more than the last position in the last tile, which so owns the empty rows at the very end."""
RING_BEGIN, RING_ROWS = Name("ring_begin"), Name("ring_rows")

POSITION = Name("position")
BEGIN, END = Name("begin"), Name("end")


def cut_count(edges: int, tile: int) -> int:
    return -(-tile // CUT) if edges > CUT else 0


def ring_rows(edges: int, tile: int) -> int:
    """Rows of per-edge scratch. A tile's overhang stays in them until the next tile finishes it."""
    return min(edges, tile + OVERHANG)


def tile_arguments(edges: int, tile: int, begin: int) -> dict[str, int]:
    count, ring = min(tile, edges - begin), ring_rows(edges, tile)
    return {
        TILE_BEGIN.text: begin,
        TILE_END.text: begin + count + (begin + count == edges),
        count_of(TILE).text: count,
        count_of(CUTS).text: cut_count(edges, count),
        RING_BEGIN.text: begin - begin % ring,
        RING_ROWS.text: ring,
    }


def ring_row() -> Symbolic:
    """POSITION modulo the ring's length, with no division."""
    ahead = POSITION - RING_BEGIN
    return op("select", op("lt", ahead, RING_ROWS), ahead, ahead - RING_ROWS)


def is_cut(owner: str) -> Symbolic:
    """Whether TASK is a later piece. These are numbered after the rows."""
    return op("le", count_of(owner), TASK)


def on_piece(owner: str, body: Sequence[Statement]) -> list[Statement]:
    """Run `body` with ROW, BEGIN and END set to TASK's piece, if it is one of this tile."""
    offsets, present = offsets_name(owner), Name("present")
    first_cut = op("div", BEGIN + (2 * CUT - 1), CUT) * CUT
    first_piece = [
        Set(BEGIN, Lookup(offsets, ROW)),
        Set(END, op("min", Lookup(offsets, ROW + 1), first_cut)),
        Set(present, op("select", op("and", op("le", TILE_BEGIN, BEGIN), op("lt", BEGIN, TILE_END)), 1, 0)),
    ]
    later_piece = [Set(END, op("min", Lookup(offsets, ROW + 1), BEGIN + CUT)), Set(present, 1)]
    return [
        *(Let(name, value, mutable=True) for name, value in ((ROW, TASK), (BEGIN, 0), (END, 0), (present, 0))),
        If(op("lt", TASK, count_of(owner)), first_piece),
        If(is_cut(owner), at_cut(owner, TASK - count_of(owner), later_piece)),
        If(op("lt", 0, present), body),
    ]


def at_cut(owner: str, number: Expr, body: Sequence[Statement]) -> list[Statement]:
    """Set BEGIN to the tile's `number`th multiple of CUT, and ROW to its row. Run `body` if a piece starts there."""
    long_enough = op("le", Lookup(offsets_name(owner), ROW) + CUT, BEGIN)
    return [
        Set(BEGIN, op("mul", number, CUT) + TILE_BEGIN),
        Set(ROW, Lookup(lookup_name(owner, owner), BEGIN)),
        If(op("le", 0, ROW), [If(long_enough, body)]),
    ]


def run_of_tasks(kernel: Kernel, runs: Name) -> list[Statement]:
    """Run a kernel's body for each TASK of run PART out of `runs`. If it walks, runs are measured in edges."""
    index, body, rows = kernel.index, kernel.body, count_of(kernel.index)
    if not kernel.walks:
        return [For(TASK, op("div", rows * PART, runs), op("div", rows * (PART + 1), runs), body)]
    offsets, edges, bit = offsets_name(index), Name("run_edges"), Name("search_bit")
    statements: list[Statement] = [Let(edges, op("max", op("min", Lookup(offsets, rows), TILE_END) - TILE_BEGIN, 0))]
    bounds = []
    for side, run in (("first", PART), ("last", PART + 1)):
        at, row, cut = (Name(f"{side}_{what}") for what in ("position", "row", "cut"))
        # Each run starts with nothing prefetched, so early ones are long; short late ones even out the threads.
        # A kernel that scatters has only as many runs as private copies, and needs them equal.
        left = runs - run
        share = (run, runs) if kernel.scatters else (runs * runs - left * left, runs * runs)
        inner = op("div", edges * share[0], share[1]) + TILE_BEGIN
        # A binary search for the number of rows that start before `at`.
        probe = op("min", row + bit, rows)
        before = op("lt", Lookup(offsets, op("max", probe - 1, 0)), at)
        search = [Set(row, op("select", before, probe, row)), Set(bit, op("div", bit + 1, 2))]
        statements += [
            Let(at, op("select", op("lt", run, runs), inner, TILE_END)),
            Let(row, 0, mutable=True),
            Let(bit, rows, mutable=True),
            For(Name("search_round"), 0, op("select", op("lt", rows, 64), 7, 33), search),
            Let(cut, op("min", op("div", at - TILE_BEGIN + (CUT - 1), CUT), count_of(CUTS))),
        ]
        bounds.append((row, cut))
    (first_row, first_cut), (last_row, last_cut) = bounds
    number = Name("task_number")
    task = op("select", op("lt", number, last_row), number, number - last_row + first_cut + rows)
    return [*statements, For(number, first_row, last_row + last_cut - first_cut, [Let(TASK, task), *body])]

"""Bounds on a kernel's work: tiles of edges, and the cuts in long rows.

A launch covers one *tile* of positions in the owner's order, so that per-edge scratch needs rows for
one tile only. A row is cut at each multiple of CUT that lies at least CUT past its start. So short rows
are never cut, no piece is as long as 2 * CUT, and a tile has at most one piece for each CUT positions.

A task is a row's first piece, which is stored where the row's result goes, or a later one, which is
stored in the workspace and added afterwards. Each piece belongs to the tile in which it starts, and so
does all other work on its positions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..form.csr import lookup_name, offsets_name
from ..form.form import EDGE
from .kernel import (
    CUTS,
    PART,
    ROW,
    TASK,
    Afresh,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Lookup,
    Name,
    Return,
    Set,
    Statement,
    Symbolic,
    count_of,
    op,
    slots_for,
)

CUT = 128
OVERHANG = 2 * CUT
"""How far past the end of its tile a piece may reach."""

TILE = "tile"
"""Stands for an index whose rows are the tile's positions."""
REACH = "reach"
"""The same, with those that its pieces may reach."""

TILE_BEGIN = Name("tile_begin")
TILE_END = Name("tile_end")
"""One more than the last position in the last tile, which so owns the empty rows at the very end."""
TILE_LENGTH = Name("tile_length")
"""From one TILE_BEGIN to the next."""
OWN_BEGIN, OWN_END = Name("own_begin"), Name("own_end")
"""The positions of the tile's pieces."""

POSITION = Name("position")
BEGIN, END = Name("begin"), Name("end")


def cut_count(edges: int, tile: int) -> int:
    return -(-tile // CUT) if edges > CUT else 0


def tile_arguments(counts: Mapping[str, int], tile: int, begin: int, overhang: int) -> dict[str, int]:
    edges = counts[EDGE]
    count, reach = min(tile, edges - begin), min(tile + overhang, edges - begin)
    # Only the device knows a tile's rows. With a sixteenth more slots than its share, few have to take a second.
    ample = count + count // 16
    return {
        **{slots_for(index).text: min(rows, rows * ample // edges) for index, rows in counts.items()},
        slots_for(REACH).text: min(reach, ample),
        TILE_LENGTH.text: tile,
        TILE_BEGIN.text: begin,
        TILE_END.text: begin + count + (begin + count == edges),
        count_of(TILE).text: count,
        count_of(REACH).text: reach,
        count_of(CUTS).text: cut_count(edges, count),
    }


def kept_edges(owner: str) -> Symbolic:
    """Dropped edges have the positions from here on."""
    return Lookup(offsets_name(owner), count_of(owner))


def own_positions(owner: str) -> list[Statement]:
    """Defines OWN_BEGIN and OWN_END."""
    if owner == EDGE:
        return [Let(OWN_BEGIN, TILE_BEGIN), Let(OWN_END, TILE_BEGIN + count_of(TILE))]
    statements: list[Statement] = []
    for bound, edge in ((OWN_BEGIN, TILE_BEGIN), (OWN_END, TILE_END)):
        row, start = Name(f"{bound.text}_row"), Name(f"{bound.text}_start")
        next_piece = op("min", Lookup(offsets_name(owner), row + 1), op("max", _first_cut(start), edge))
        inside: list[Statement] = [
            Let(row, Lookup(lookup_name(owner, owner), edge)),
            Let(start, Lookup(offsets_name(owner), row)),
            Set(bound, op("select", op("lt", start, edge), next_piece, edge)),
        ]
        statements += [Let(bound, kept_edges(owner), mutable=True), If(op("lt", edge, bound), inside)]
    return statements


def _first_cut(start: Symbolic) -> Symbolic:
    return op("div", start + (2 * CUT - 1), CUT) * CUT


def is_cut(owner: str) -> Symbolic:
    """Whether TASK is a later piece. These are numbered after the rows."""
    return op("le", count_of(owner), TASK)


def on_piece(owner: str, body: Sequence[Statement]) -> list[Statement]:
    """Run `body` with ROW, BEGIN and END set to TASK's piece, if it is one of this tile."""
    offsets, present = offsets_name(owner), Name("present")
    first_piece = [
        Set(BEGIN, Lookup(offsets, ROW)),
        Set(END, op("min", Lookup(offsets, ROW + 1), _first_cut(BEGIN))),
        Set(present, op("select", op("and", op("le", TILE_BEGIN, BEGIN), op("lt", BEGIN, TILE_END)), 1, 0)),
    ]
    later_piece = [Set(END, op("min", Lookup(offsets, ROW + 1), BEGIN + CUT)), Set(present, 1)]
    return [
        *(Let(name, op("int32", 0), mutable=True) for name in (ROW, BEGIN, END, present)),
        If(op("lt", TASK, count_of(owner)), [Set(ROW, TASK), *first_piece]),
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


def carry_rows(owner: str, row: Expr, begin: Expr, end: Expr) -> tuple[tuple[Symbolic, Symbolic], ...]:
    """How a sum over a long row's positions from `begin` to `end` passes its rounding error from tile to tile.

    Gives (test, number) for taking one over, and then for leaving one. There are two places, used in turn, because
    one launch does both, for different rows.
    """
    offsets, number = offsets_name(owner), op("div", TILE_BEGIN, TILE_LENGTH)
    parity = number - op("div", number, 2) * 2
    continued = op("and", op("le", begin, TILE_BEGIN), op("le", Lookup(offsets, row) + 2 * CUT, begin))
    return (continued, op("sub", 1, parity)), (op("lt", end, Lookup(offsets, op("add", row, 1))), parity)


def tile_slots(owner: str) -> Symbolic:
    """The tasks that a GPU launches for a tile's pieces: in all tiles together, not many more than there are pieces."""
    return slots_for(owner) + count_of(CUTS)


def pieces_of_slot(owner: str, body: Sequence[Statement]) -> list[Statement]:
    """Run `body` for every `tile_slots`-th piece of the tile, with TASK as `on_piece` takes it."""
    rows, number, bounds = count_of(owner), Name("piece_number"), (Name("first_row"), Name("last_row"))
    statements: list[Statement] = [Afresh()]
    for bound, position in zip(bounds, (TILE_BEGIN, TILE_END), strict=True):
        # The rows that start before a position end with the one that holds the position before it.
        inside = op("and", op("lt", 0, position), op("le", position, kept_edges(owner)))
        statements += [
            Let(bound, op("int32", op("select", op("lt", 0, position), rows, 0)), mutable=True),
            If(inside, [Set(bound, Lookup(lookup_name(owner, owner), position - 1) + 1)]),
        ]
    first, last = bounds
    place = number + first
    task = Let(TASK, op("select", op("lt", place, last), place, place - last + rows))
    # The bounds are found again for each piece: kept, they would hold registers throughout the body.
    statements += [If(op("le", last + count_of(CUTS), place), [Return()]), task, *body]
    return [For(number, TASK, rows + count_of(CUTS), statements, tile_slots(owner))]


def run_of_tasks(kernel: Kernel, runs: Name) -> list[Statement]:
    """Run a kernel's body for each TASK of run PART out of `runs`. If it walks, runs are measured in edges."""
    index, body, rows = kernel.index, kernel.body, count_of(kernel.index)
    if not kernel.walks:
        start, stop = (op("div", op("mul", kernel.tasks, run), runs) for run in (PART, PART + 1))
        return [For(TASK, start, stop, body)]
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

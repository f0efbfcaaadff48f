"""The loops by which a CPU thread or a GPU warp goes through its share of a kernel's tasks."""

from __future__ import annotations

from collections.abc import Sequence

from ..form.csr import lookup_name, offsets_name
from .expressions import Lookup, Name, Symbolic, ceil_div, op
from .kernel import EXTRA_PIECES, RUN, TASK, Kernel, count_of, expected_rows
from .statements import For, If, Let, Rematerialize, Return, Set, Statement
from .tiles import PIECE_LENGTH, TILE_BEGIN, TILE_END, kept_edges


def tile_tasks(owner: str) -> Symbolic:
    """The tasks that a GPU launches for a tile's pieces: in all tiles together, not many more than there are pieces."""
    return expected_rows(owner) + count_of(EXTRA_PIECES)


def grid_stride_over_pieces(owner: str, body: Sequence[Statement]) -> list[Statement]:
    """Run `body` for every `tile_tasks`th piece of the tile, with TASK set as `on_piece` expects."""
    rows, number, bounds = count_of(owner), Name("piece_number"), (Name("first_row"), Name("last_row"))
    statements: list[Statement] = [Rematerialize()]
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
    statements += [If(op("le", last + count_of(EXTRA_PIECES), place), [Return()]), task, *body]
    return [For(number, TASK, rows + count_of(EXTRA_PIECES), statements, tile_tasks(owner))]


def run_of_tasks(kernel: Kernel, runs: Name) -> list[Statement]:
    """On a CPU: the kernel's body for each TASK of one RUN out of `runs`. Edge loops are shared out by their edges."""
    index, body, rows = kernel.index, kernel.body, count_of(kernel.index)
    if not kernel.edge_loop:
        start, stop = (op("div", op("mul", kernel.tasks, run), runs) for run in (RUN, RUN + 1))
        return [For(TASK, start, stop, body)]
    offsets, edges, bit = offsets_name(index), Name("run_edges"), Name("search_bit")
    statements: list[Statement] = [Let(edges, op("max", op("min", Lookup(offsets, rows), TILE_END) - TILE_BEGIN, 0))]
    bounds = []
    for side, run in (("first", RUN), ("last", RUN + 1)):
        at, row, piece = (Name(f"{side}_{what}") for what in ("position", "row", "extra_piece"))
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
            Let(piece, op("min", ceil_div(at - TILE_BEGIN, PIECE_LENGTH), count_of(EXTRA_PIECES))),
        ]
        bounds.append((row, piece))
    (first_row, first_piece), (last_row, last_piece) = bounds
    number = Name("task_number")
    task = op("select", op("lt", number, last_row), number, number - last_row + first_piece + rows)
    return [*statements, For(number, first_row, last_row + last_piece - first_piece, [Let(TASK, task), *body])]

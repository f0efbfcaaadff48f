"""The kernels that look after the later pieces of long rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...form.csr import offsets_name
from ...ir.kernel import (
    COLUMN,
    COLUMN_END,
    CUTS,
    ROW,
    STEP,
    TASK,
    Branch,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Lookup,
    Name,
    Pointer,
    Set,
    Statement,
    Store,
    count_of,
    op,
)
from ...ir.tiles import BEGIN, CUT, TILE_END, TILE_LENGTH, at_cut, carry_rows, is_cut
from ...schedule.passes import Schedule
from .packing import clear, on_lanes
from .placement import Placed

# Sums that one owner carries side by side, which hides the latency of their loads.
_SIDE_BY_SIDE = 8


def choose_targets(plan: Schedule, partials: Sequence[Placed]) -> list[Statement]:
    """Point each `target` at the row's result, or at the piece's own row of the workspace."""
    number = TASK - count_of(plan.owner)
    return [
        Branch(
            placed.target.name,
            is_cut(plan.owner),
            (cuts.name, cuts.row(number)),
            (placed.sink.name, placed.sink.row(ROW)),
        )
        for placed in partials
        if (cuts := placed.cuts)
    ]


def clear_cuts(plan: Schedule, partials: Sequence[Placed]) -> Kernel | None:
    """Zero the pieces' rows of the outputs that are only added to."""
    buffers = [placed.cuts for placed in partials if placed.cuts and placed.zeroed and not placed.staged]
    body = [clear(plan, cuts, TASK) for cuts in buffers]
    return Kernel("clear_cuts", CUTS, 1, body, frozenset(cuts.name for cuts in buffers), 0) if buffers else None


def add_with_carry(
    pointer: str, stride: int, sums: Sequence[tuple[int, int, Name]], carry: str, places: Sequence[tuple[Expr, Expr]]
) -> list[Statement]:
    """Adds a tile's float64 sums to a row, and keeps what rounding takes, or a row over many tiles would lose digits.

    Each sum comes with its offsets in the row and in `carry`. `places` are `carry_rows`, with elements for rows.
    """
    (takes, taken_at), (leaves, left_at) = places
    olds, errors = ([Name(f"{what}{n}", real=True) for n in range(len(sums))] for what in ("old", "error"))
    offsets, carried, totals = zip(*sums, strict=True)

    def added(pointer: str, stride: int, offsets: Sequence[int], names: Sequence[Name]) -> list[Statement]:
        additions = (Set(total, total + op("widen", name)) for total, name in zip(totals, names, strict=True))
        return [Load(pointer, stride, tuple(zip(offsets, names, strict=True))), *additions]

    rounded = [op("narrow", total) for total in totals]
    lost = [op("narrow", total - op("widen", value)) for total, value in zip(totals, rounded, strict=True)]
    # An infinite sum has no error: it stays infinite, where carrying inf - inf would make it NaN.
    lost = [op("if_below", error, math.inf, op("if_below", -math.inf, error, error, 0.0), 0.0) for error in lost]
    return [
        *added(pointer, stride, offsets, olds),
        If(takes, [Pointer("carried", carry, taken_at), *added("carried", 1, carried, errors)]),
        Store(pointer, stride, tuple(zip(offsets, rounded, strict=True))),
        If(leaves, [Pointer("carried", carry, left_at), Store("carried", 1, tuple(zip(carried, lost, strict=True)))]),
    ]


def add_cuts(plan: Schedule, partials: Sequence[Placed]) -> Kernel | None:
    """Add each row's later pieces in this tile to its result: in order, in float64, by the first of them."""
    offsets = offsets_name(plan.owner)
    last, piece = Name("last_piece"), Name("piece")
    sums: list[Statement] = []
    columns, writes = 0, set()
    end = op("min", Lookup(offsets, ROW + 1), TILE_END)
    carries = carry_rows(plan.owner, ROW, BEGIN, end)
    for placed in partials:
        if not (placed.cuts and placed.sink.width):
            continue
        count = math.gcd(placed.sink.width, _SIDE_BY_SIDE)
        channels = placed.sink.width // count
        lanes = plan.tuning.lanes(channels, plan.itemsize)
        values = tuple((n * channels, Name(f"value{n}", real=True)) for n in range(count))
        totals = [Name(f"total{n}", real=True, wide=True) for n in range(count)]
        add: list[Statement] = [
            Pointer("source", placed.cuts.name, STEP * lanes + placed.cuts.row(piece)),
            Load("source", 1, values),
            *(Set(total, total + op("widen", value)) for total, (_, value) in zip(totals, values, strict=True)),
        ]
        # The two rows that carry errors follow those of the pieces.
        places = [(test, STEP * lanes + placed.cuts.row(op("div", TILE_LENGTH, CUT) + row)) for test, row in carries]
        triples = [(at, at, total) for (at, _), total in zip(values, totals, strict=True)]
        body: list[Statement] = [
            *(Let(total, op("widen", 0.0), mutable=True) for total in totals),
            For(piece, TASK, last, add),
            Pointer("target", placed.sink.name, STEP * lanes + placed.sink.row(ROW)),
            *add_with_carry("target", 1, triples, placed.cuts.name, places),
        ]
        steps = -(-channels // lanes)
        own = op("max", COLUMN - columns, 0), op("min", COLUMN_END - columns, steps)
        sums.append(For(STEP, *own, [on_lanes(channels, lanes, body)]))
        columns += steps
        writes |= {placed.sink.name, placed.cuts.name}
    # The row's first piece in this tile is the tile's first, or has none of the row's CUT before it.
    leads = op("lt", op("min", TASK * (2 * CUT), BEGIN - Lookup(offsets, ROW)), 2 * CUT)
    rest: list[Statement] = [Let(last, TASK + op("div", end - BEGIN + (CUT - 1), CUT)), If(leads, sums)]
    statements = [Let(ROW, 0, mutable=True), Let(BEGIN, 0, mutable=True), *at_cut(plan.owner, TASK, rest)]
    return Kernel("add_cuts", CUTS, columns, statements, frozenset(writes), 0) if columns else None

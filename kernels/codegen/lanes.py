"""The loops and guards that share out a kernel's work among columns, steps and lanes."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.expressions import Name, op
from ..ir.kernel import COLUMN, COLUMN_END, STEP
from ..ir.statements import For, If, Lanes, Statement


def in_columns(first: int, count: int, body: Sequence[Statement]) -> Statement:
    """Run `body` if the thread or warp has been given any of `count` columns from `first` on."""
    return If(op("and", op("lt", first, COLUMN_END), op("lt", COLUMN, first + count)), body)


def each_column(number: Name, first: int, count: int, body: Sequence[Statement]) -> Statement:
    """Run `body` for each of those columns that it has been given, with `number` counting from `first`."""
    return For(number, op("max", COLUMN - first, 0), op("min", COLUMN_END - first, count), body)


def on_lanes(channels: int, lanes: int, body: Sequence[Statement]) -> Statement:
    """Run `body` on the channels of STEP."""
    return Lanes(lanes, op("sub", channels, STEP * lanes) if channels % lanes else None, body)


def each_step(channels: int, lanes: int, *bodies: Sequence[Statement]) -> Statement:
    """Run `bodies` on all channels, one STEP at a time."""
    return For(STEP, 0, -(-channels // lanes), [on_lanes(channels, lanes, body) for body in bodies])

"""Long sums that lose no digits: they are made in float64, or keep their rounding error beside them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..ir.builder import Builder
from ..ir.expressions import Expr, Name, op
from ..ir.statements import For, If, Let, Load, Pointer, Set, Statement, Store


def sum_in_float64(code: Builder, loop: For, values: Sequence[Name]) -> list[Name]:
    """Adds a loop to `code`, and returns the totals of the `values` that its body defines."""
    totals = [Name(f"total{n}", real=True, wide=True) for n in range(len(values))]
    additions = [Set(total, total + op("widen", value)) for total, value in zip(totals, values, strict=True)]
    code.statements += [Let(total, op("widen", 0.0), mutable=True) for total in totals]
    code.statements.append(replace(loop, body=[*loop.body, *additions]))
    return totals


def add_compensated(
    code: Builder, pointer: str, stride: int, values: Sequence[tuple[int, Expr]], width: int, errors: str | None = None
) -> None:
    """Kahan summation. Each value comes with the offset of its sum, whose error is kept `width` further on.

    That is counted from the pointer `errors`, if there is one.
    """
    errors = errors or pointer
    for offset, value in values:
        (total,), (lost,) = code.load(pointer, stride, [offset]), code.load(errors, stride, [width + offset])
        term = code.compute("add", value, lost)
        new = code.compute("add", total, term)
        code.statements.append(Store(pointer, stride, ((offset, new),)))
        code.statements.append(Store(errors, stride, ((width + offset, term - (new - total)),)))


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

"""A Spline: a function of an edge's length, as a combination of a few neighbouring rows of a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from ..json_numbers import real, whole
from ..operand import EDGE, SHARED, Operand
from .base import Reals, Span, Term

RESULT, TABLE, LENGTH, FIRST_FACTOR = range(4)


class Knots(NamedTuple):
    """Section s runs from bounds[s] to bounds[s + 1], in intervals[s] equal steps."""

    degree: int
    bounds: tuple[float, ...]
    intervals: tuple[int, ...]

    @property
    def rows(self) -> int:
        """Of the table. Sections share none, so the function may have a kink between two."""
        return sum(self.intervals) + self.degree * len(self.intervals)


@cache
def basis_polynomials(degree: int, order: int) -> tuple[tuple[float, ...], ...]:
    """Derivative `order` of the B-splines that cover one unit interval, as coefficients of t^0, t^1 and so on."""

    def coefficient(number: int, power: int) -> float:
        shifts = range(degree - number + 1)
        total = sum((-1) ** k * math.comb(degree + 1, k) * (degree - number - k) ** (degree - power) for k in shifts)
        return float(Fraction(total * math.comb(degree, power) * math.perm(power, order), math.factorial(degree)))

    return tuple(tuple(coefficient(n, power) for power in range(order, degree + 1)) for n in range(degree + 1))


@dataclass(frozen=True)
class Spline(Term):
    """result[u] = the sum over n of table[n, u] * (derivative `order` of B-spline n)(length) * each factor.

    `spans` are the result, the table, the length and the factors. The table is a constant. The result is NaN before
    the first knot, and zero past the last.
    """

    knots: Knots
    order: int = 0

    inlinable = True

    @classmethod
    def from_json(cls, spans: tuple[Span, ...], *fields: Any) -> Self:
        (degree, bounds, intervals), order = fields
        return cls(spans, Knots(whole(degree), tuple(map(real, bounds)), tuple(map(whole, intervals))), whole(order))

    def components_of(self, at: int) -> int:
        return self.spans[RESULT].channels if at == TABLE else 1

    def is_valid(self, operands: Sequence[Operand], result: int, terms: Sequence[Term]) -> bool:
        (filled, table, *scalars), (degree, bounds, intervals) = self.spans, self.knots
        # Kernels read the table once for all terms, which so may differ only in order and factors.
        common = self.knots, self.spans[:FIRST_FACTOR]
        return (
            all(isinstance(term, Spline) and (term.knots, term.spans[:FIRST_FACTOR]) == common for term in terms)
            and (result, filled) == (RESULT, Span(filled.operand, 0, operands[RESULT].width))
            and (operands[RESULT].index, operands[TABLE].index) == (EDGE, SHARED)
            and (table.offset, table.component_stride) == (0, 1)
            and table.channels == self.knots.rows < 1 << 24  # Row numbers are held in float32.
            and bool(scalars)
            and all(scalar == Span(scalar.operand) for scalar in scalars)
            and all(operand.index != SHARED for operand in operands[LENGTH:])
            and 0 < degree < 16
            and len(bounds) == len(intervals) + 1 > 1
            and sorted(set(bounds)) == list(bounds)
            and all(intervals)
        )

    def partial(self, at: int, values: Sequence[Reals], shared: bool) -> Reals:
        value = self._at(values[LENGTH][:, 0, 0], values[TABLE][0], self.order + (at == LENGTH))[:, :, None]
        for number in range(FIRST_FACTOR, len(values)):
            value = value if number == at else value * values[number]
        return value if at == RESULT else (value * values[RESULT]).sum(axis=1, keepdims=True)

    def _at(self, lengths: Reals, table: Reals, order: int) -> Reals:
        """A derivative, by differences of the coefficients, and de Boor's algorithm."""
        degree, bounds, intervals = self.knots
        result = np.where((lengths >= bounds[0])[:, None], 0.0, np.full((1, table.shape[1]), np.nan))
        first = 0
        for begin, end, count in zip(bounds, bounds[1:], intervals, strict=False):
            inside = (begin <= lengths) & (lengths <= end)
            place = (lengths[inside] - begin) * count / (end - begin)
            cell = np.minimum(place.astype(int), count - 1)
            points = np.diff(table[first + cell[:, None] + np.arange(degree + 1)], order, axis=1)
            for left in range(degree - order, 0, -1):
                share = (((place - cell)[:, None] + np.arange(left - 1, -1, -1)) / left)[:, :, None]
                points = (1 - share) * points[:, :-1] + share * points[:, 1:]
            result[inside] = points.sum(axis=1) * (count / (end - begin)) ** order
            first += count + degree
        return result

    @property
    def multiply_adds(self) -> int:
        return self.spans[RESULT].channels * (self.knots.degree + 1)

    def sources(self, result: int) -> list[int]:
        return list(range(LENGTH, len(self.spans)))

    def needed_for(self, result: int, source: int) -> list[int]:
        return [at for at in range(TABLE, len(self.spans)) if at != source or at == LENGTH]

    def tangent(self, source: int, direction: str) -> Self:
        if source == LENGTH:
            return replace(self, spans=(*self.spans, Span(direction)), order=self.order + 1)
        return super().tangent(source, direction)

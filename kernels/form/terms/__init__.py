"""The terms that define an operand by other operands, where a path's one channel axis is not enough.

A Mix or a Spread is a scalar that is linear in each of its spans. The operand that it defines is the partial by
that operand's span, and the term's other partials carry that operand's own partial back to its sources.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Literal, NamedTuple

TYPES = "types"
"""The int32 array that picks each edge's matrix."""

Pattern = Literal["same", "first", "second"]


class Span(NamedTuple):
    """Part of an operand's row: number c of channel u is at offset + u * channel_stride + c * component_stride."""

    operand: str
    offset: int = 0
    channels: int = 1
    channel_stride: int = 1
    component_stride: int = 1

    def end(self, components: int) -> int:
        return self.offset + (self.channels - 1) * self.channel_stride + (components - 1) * self.component_stride + 1


@dataclass(frozen=True)
class Mix:
    """The sum over a, b and c of left[a, c] * matrix[a, b] * right[b, c], with `spans` in that order.

    The matrix's channels are a, and its components are b, which are contiguous. With `types`, its operand's row is
    that many equal parts, of which each edge uses the one that TYPES names, or zeros if that is out of range.
    """

    spans: tuple[Span, ...]
    components: int
    types: int = 0

    def length(self, at: int) -> int:
        """The components of a span."""
        return self.spans[2].channels if at == 1 else self.components

    @property
    def consistent(self) -> bool:
        left, matrix, _ = self.spans
        return left.channels == matrix.channels and matrix.component_stride == 1


@dataclass(frozen=True)
class Spread:
    """The sum over p and c of wide[p, c] * narrow[n(p), c], with `spans` in that order.

    For the pattern "same", n(p) is p. Otherwise p numbers the pairs (a, b) in row-major order, only those with a < b
    if `triangular`, and n(p) is the pair's first or second member.
    """

    spans: tuple[Span, ...]
    components: int
    pattern: Pattern = "same"
    triangular: bool = False

    def length(self, at: int) -> int:
        return self.components

    @property
    def sides(self) -> tuple[int, int]:
        """How many values a and b take."""
        wide, narrow = self.spans
        other = narrow.channels if self.triangular else wide.channels // narrow.channels
        return (narrow.channels, other) if self.pattern == "first" else (other, narrow.channels)

    @property
    def consistent(self) -> bool:
        (wide, narrow), (firsts, seconds) = self.spans, self.sides
        if self.pattern == "same":
            return wide.channels == narrow.channels
        pairs = firsts * (firsts - 1) // 2 if self.triangular else firsts * seconds
        return self.pattern in ("first", "second") and wide.channels == pairs


class Knots(NamedTuple):
    """Section s runs from bounds[s] to bounds[s + 1], in intervals[s] equal steps."""

    degree: int
    bounds: tuple[float, ...]
    intervals: tuple[int, ...]

    @property
    def rows(self) -> int:
        """Each section has B-splines of its own."""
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
class Spline:
    """result[u] = the sum over n of table[n, u] * (derivative `order` of B-spline n)(length) * each factor.

    `spans` are the result, the table, the length and the factors. The table is a constant. The result is NaN before
    the first knot, and zero past the last.
    """

    spans: tuple[Span, ...]
    knots: Knots
    order: int = 0

    def length(self, at: int) -> int:
        return self.spans[0].channels if at == 1 else 1

    @property
    def consistent(self) -> bool:
        result, table, *scalars = self.spans
        degree, bounds, intervals = self.knots
        ordered = len(bounds) == len(intervals) + 1 > 1 and sorted(set(bounds)) == list(bounds) and all(intervals)
        whole = result == Span(result.operand, 0, result.channels) and table.offset == 0 and table.component_stride == 1
        plain = bool(scalars) and all(scalar == Span(scalar.operand) for scalar in scalars)
        return ordered and whole and plain and 0 < degree < 16 and table.channels == self.knots.rows < 1 << 24


Term = Mix | Spread | Spline


class Definition(NamedTuple):
    """The operand is the sum of its terms, and zero where none reaches."""

    operand: str
    terms: tuple[Term, ...]

    def own(self, term: Term) -> int:
        """Which span of a term is the operand's."""
        return [span.operand for span in term.spans].index(self.operand)

    def sources(self, term: Term) -> list[int]:
        """The spans of a term that the operand has a derivative by."""
        constant = 1 if isinstance(term, Spline) else None
        return [at for at in range(len(term.spans)) if at not in (self.own(term), constant)]

    def needed_for(self, term: Term, source: int) -> list[int]:
        """The spans whose values enter that derivative."""
        nonlinear = isinstance(term, Spline) and source == 2
        return [at for at in range(len(term.spans)) if at != self.own(term) and (at != source or nonlinear)]

    @property
    def uses(self) -> set[str]:
        return {span.operand for term in self.terms for span in term.spans} - {self.operand}

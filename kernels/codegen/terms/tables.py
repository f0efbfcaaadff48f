"""An operand that is made of Splines: each edge combines a few neighbouring rows of a table.

A small kernel first writes each edge's *basis* row: the factors on the table's rows that give the operand's value,
those that give its slope along each scalar that has a partial, and the number of the first of those rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...form.form import EDGE, Operand, Segment
from ...form.terms import Definition, Knots, Spline, basis_polynomials
from ...ir.builder import Block
from ...ir.kernel import STEP, Expr, Lookup, Name, op
from ...schedule.storage import Place, Storage


@dataclass(frozen=True)
class Table:
    definition: Definition
    scalars: tuple[str, ...]
    """Those of the length and the factors that have a partial."""
    places: tuple[tuple[Place, ...], ...]
    """The operand's segments, in a row of the table."""
    basis: Storage

    @property
    def terms(self) -> list[Spline]:
        return [term for term in self.definition.terms if isinstance(term, Spline)]

    @property
    def knots(self) -> Knots:
        return self.terms[0].knots

    @property
    def slopes(self) -> Operand:
        """What stands for the operand's partial: its products with the slopes, summed over the row."""
        return Operand(self.definition.operand, EDGE, (Segment(1, len(self.scalars)),), broadcast=True)

    def combination(self, block: Block, number: int, row: Expr, step: int, offset: int, lane: int) -> Name:
        """Some lanes of the value if `number` is 0, or of slope `number - 1`, at a position."""
        table, count = self.terms[0].spans[1], self.knots.degree + 1
        at = self.basis.row(row, position=row)
        first = block.integer(Lookup(self.basis.name, op("add", at, count * (1 + len(self.scalars))), real=True))
        pointer = block.pointer(table.operand, STEP * step + first * table.channel_stride)
        factors = block.load(block.pointer(self.basis.name, at), 0, range(number * count, (number + 1) * count))
        total = None
        for n, factor in enumerate(factors):
            total = block.add_product(total, [factor, *block.load(pointer, lane, [offset + n * table.channel_stride])])
        assert isinstance(total, Name)
        return total

    def basis_row(self, block: Block, values: dict[str, Name], with_value: bool) -> list[Expr]:
        """`values` holds the scalars that are read."""
        degree, bounds, intervals = self.knots
        length = values[self.terms[0].spans[2].operand]
        section: list[Expr] = []
        first = 0
        for begin, end, count in zip(bounds, bounds[1:], intervals, strict=False):
            own = [begin, count / (end - begin), float(first), count - 1.0]
            pairs = zip(section, own, strict=False)
            section = [block.compute("if_below", length, begin, old, new) for old, new in pairs] or [*own]
            first += count + degree
        begin_at, scale, first_row, last_cell = section
        # Every length gets a row of the table, NaN and infinities too.
        inside = block.compute("if_below", length, bounds[-1], length, bounds[-1])
        place = block.compute("mul", block.compute("sub", inside, begin_at), scale)
        cell = block.compute("if_below", place, last_cell, block.compute("floor", place), last_cell)
        cell = block.compute("if_below", cell, 0.0, 0.0, cell)
        t = block.compute("sub", place, cell)
        unless_nan = block.compute("if_below", length, math.inf, 1.0, math.nan)
        gate = block.compute("if_below", bounds[-1], length, 0.0, unless_nan)
        gate = block.compute("if_below", length, bounds[0], math.nan, gate)

        def combined(parts: list[tuple[int, list[Name]]]) -> list[Expr]:
            totals: list[Expr | None] = [None] * (degree + 1)
            for order, factors in parts:
                weight = block.product([gate, *[scale] * order, *factors])
                for n, coefficients in enumerate(basis_polynomials(degree, order)):
                    value: Expr = coefficients[-1] if coefficients else 0.0
                    for coefficient in coefficients[-2::-1]:
                        value = block.compute("fma", value, t, coefficient)
                    totals[n] = block.add_product(totals[n], [weight, value])
            return [0.0 if total is None else total for total in totals]

        def factors(term: Spline, but: int = 0) -> list[Name]:
            return [values[span.operand] for at, span in enumerate(term.spans) if at > 2 and at != but]

        row = combined([(term.order, factors(term)) for term in self.terms if with_value])
        for scalar in self.scalars:
            uses = [(term, at) for term in self.terms for at, span in enumerate(term.spans) if span.operand == scalar]
            row += combined([(term.order + (at == 2), factors(term, at)) for term, at in uses])
        return [*row, op("add", first_row, cell)]

"""Builds straight-line code, and shares its common subexpressions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from .expressions import Expr, Name, Op, is_wide
from .statements import Let, Load, Pointer, Set, Statement


class Builder:
    """A list of statements in which nothing is computed or loaded twice. Its variables' names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.statements: list[Statement] = []
        self.pointers: dict[tuple[str, Expr], str] = {}
        self.values: dict[Hashable, Name] = {}
        self.prefix = prefix
        self._results: dict[Op, Name] = {}

    def compute(self, kind: str, *args: Expr) -> Name:
        expr = Op(kind, args)
        if expr not in self._results:
            self._results[expr] = Name(f"{self.prefix}{len(self._results)}", real=True, wide=is_wide(expr))
            self.statements.append(Let(self._results[expr], expr))
        return self._results[expr]

    def accumulator(self, text: str) -> Name:
        """A variable that starts as zero."""
        self.statements.append(Let(name := Name(text, real=True), 0.0, mutable=True))
        return name

    def integer(self, expr: Expr) -> Name:
        if expr not in self.values:
            self.values[expr] = Name(f"{self.prefix}_at{len(self.values)}")
            self.statements.append(Let(self.values[expr], expr))
        return self.values[expr]

    def pointer(self, buffer: str, at: Expr) -> str:
        if (buffer, at) not in self.pointers:
            self.pointers[buffer, at] = f"{buffer}_{self.prefix}{len(self.pointers)}"
            self.statements.append(Pointer(self.pointers[buffer, at], buffer, at))
        return self.pointers[buffer, at]

    def load(self, pointer: str, stride: int, offsets: Sequence[int]) -> list[Name]:
        """Loads are shared too, so this is only for memory that these statements have not written."""
        if missing := [offset for offset in offsets if (pointer, stride, offset) not in self.values]:
            for offset in missing:
                self.values[pointer, stride, offset] = Name(f"{pointer}_{stride}_{offset}", real=True)
            self.statements.append(
                Load(pointer, stride, tuple((at, self.values[pointer, stride, at]) for at in missing))
            )
        return [self.values[pointer, stride, offset] for offset in offsets]

    def product(self, factors: Sequence[Expr]) -> Expr:
        result = factors[0]
        for factor in factors[1:]:
            result = self.compute("mul", result, factor)
        return result

    def increase(self, variable: Name, factors: Sequence[Expr]) -> None:
        """variable += the product of `factors`. Never shared: the variable changes between uses."""
        if len(factors) == 1:
            self.statements.append(Set(variable, Op("add", (variable, factors[0]))))
        else:
            self.statements.append(Set(variable, Op("fma", (self.product(factors[:-1]), factors[-1], variable))))

    def add_product(self, total: Expr | None, factors: Sequence[Expr]) -> Expr:
        """total + the product of `factors`, where None is an empty sum."""
        factors = [factor for factor in factors if factor != 1.0] or [1.0]
        if total is None:
            return self.product(factors)
        if len(factors) == 1:
            return self.compute("add", total, factors[0])
        return self.compute("fma", self.product(factors[:-1]), factors[-1], total)

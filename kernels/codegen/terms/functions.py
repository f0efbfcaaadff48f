"""Activation functions, from plain arithmetic: they need no math library, and are alike on every back end."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.builder import Builder
from ...ir.expressions import Expr, Name

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


class Functions:
    """Their series are as long as numbers of `itemsize` bytes need."""

    def __init__(self, code: Builder, itemsize: int) -> None:
        self._code, self._single = code, itemsize == 4

    def sigmoid(self, x: Expr) -> Name:
        compute = self._code.compute
        small = self._exp(self._minus_abs(x))
        return compute("div", compute("if_below", x, 0.0, small, 1.0), compute("add", 1.0, small))

    def tanh(self, x: Expr) -> Name:
        compute = self._code.compute
        change = self._exp(compute("mul", 2.0, self._minus_abs(x)), minus=1.0)
        negative = compute("div", change, compute("add", 2.0, change))
        return compute("if_below", x, 0.0, negative, compute("sub", 0.0, negative))

    def softplus(self, x: Expr) -> Name:
        """max(x, 0) + log(1 + e) for e = exp(-|x|), where the logarithm is 2 atanh(e / (2 + e))."""
        compute = self._code.compute
        small = self._exp(self._minus_abs(x))
        ratio = compute("div", small, compute("add", 2.0, small))
        series = self._series(compute("mul", ratio, ratio), [2 / (2 * n + 1) for n in range(7 if self._single else 17)])
        return compute("fma", ratio, series, compute("if_below", x, 0.0, 0.0, x))

    def _minus_abs(self, x: Expr) -> Name:
        return self._code.compute("if_below", x, 0.0, x, self._code.compute("neg", x))

    def _exp(self, x: Expr, minus: float = 0.0) -> Name:
        """exp(x) - minus, for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2. What would be subnormal is zero."""
        compute, least = self._code.compute, -86.0 if self._single else -707.0
        bounded = compute("if_below", x, least, least, x)
        n = compute("floor", compute("fma", bounded, 1 / math.log(2), 0.5))
        r = compute("fma", n, -_LN2_LOW, compute("fma", n, -_LN2_HIGH, bounded))
        series = self._series(r, [1 / math.factorial(k) for k in range(1, 8 if self._single else 14)])
        scale = compute("if_below", x, least, 0.0, compute("exp2", n))
        return compute("fma", compute("mul", r, series), scale, compute("sub", scale, minus) if minus else scale)

    def _series(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total: Expr = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = self._code.compute("fma", total, x, coefficient)
        return total

"""The kinds of term that define an operand by other operands, where a path's one channel axis is not enough.

A new kind is a subclass of Term, listed in KINDS, and a Generator in `codegen/terms`.
"""

from .base import TYPES, Definition, Span, Term
from .mix import Mix
from .pointwise import Pointwise
from .spline import Knots, Spline, TypedSpline, basis_polynomials
from .spread import Pattern, Spread

__all__ = [
    "TYPES",
    "Definition",
    "Knots",
    "Mix",
    "Pattern",
    "Pointwise",
    "Span",
    "Spline",
    "Spread",
    "Term",
    "TypedSpline",
    "basis_polynomials",
]

KINDS: dict[str, type[Term]] = {kind.__name__: kind for kind in (Mix, Pointwise, Spread, Spline, TypedSpline)}
"""Stored Forms name a kind by its class, and list its fields in order. Neither can change."""

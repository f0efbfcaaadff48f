"""The kernels of the terms that define one operand by others: a Generator for each kind in `form/terms`."""

from typing import Any

from ...form.terms import Mix, Pointwise, Spline, Spread, Term, TypedSpline
from .base import Generator
from .mix import MixGenerator
from .pointwise import PointwiseGenerator
from .spline import SplineGenerator
from .spread import SpreadGenerator

GENERATORS: dict[type[Term], type[Generator[Any]]] = {
    Mix: MixGenerator,
    Pointwise: PointwiseGenerator,
    Spread: SpreadGenerator,
    Spline: SplineGenerator,
    TypedSpline: SplineGenerator,
}

"""A Mix: a matrix times a vector of channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..json_numbers import whole
from ..operand import EDGE, SHARED, Operand
from .base import Indices, Reals, Span, Term

LEFT, MATRIX, RIGHT = range(3)


@dataclass(frozen=True)
class Mix(Term):
    """The sum over a, b and c of left[a, c] * matrix[a, b] * right[b, c], with `spans` in that order.

    The matrix's channels are a, and its components are b, which are contiguous. With `types`, its operand's row is
    that many equal parts, of which each edge uses the one that TYPES names, or zeros if that is out of range.
    """

    components: int
    types: int = 0

    @classmethod
    def from_json(cls, spans: tuple[Span, ...], *fields: Any) -> Self:
        (left, matrix, right), (components, types) = spans, fields
        return cls((left, matrix, right), whole(components), whole(types))

    def components_of(self, at: int) -> int:
        return self.spans[RIGHT].channels if at == MATRIX else self.components

    def is_valid(self, operands: Sequence[Operand], result: int, terms: Sequence[Term]) -> bool:
        left, matrix, right = self.spans
        if self.types and (operands[result].index, operands[MATRIX].index) != (EDGE, SHARED):
            return False
        return (
            result != MATRIX
            and SHARED not in (operands[LEFT].index, operands[RIGHT].index)
            and (matrix.channels, matrix.component_stride) == (left.channels, 1)
            and matrix.end(right.channels) <= operands[MATRIX].width // (self.types or 1)
        )

    def partial(self, at: int, values: Sequence[Reals], shared: bool) -> Reals:
        left, matrix, right = values
        if at != MATRIX:
            return matrix @ right if at == LEFT else matrix.swapaxes(1, 2) @ left
        return np.tensordot(left, right, ([0, 2], [0, 2]))[None] if shared else left @ right.swapaxes(1, 2)

    @property
    def multiply_adds(self) -> int:
        return self.spans[LEFT].channels * self.spans[RIGHT].channels * self.components

    @property
    def typed_operands(self) -> tuple[str, ...]:
        return (self.spans[MATRIX].operand,) if self.types else ()

    def elements(self, at: int, width: int, types: Indices | None) -> Indices:
        first = super().elements(at, width, types)
        if at == MATRIX and self.types and types is not None:
            return first + (types * (width // self.types))[:, None, None]
        return first

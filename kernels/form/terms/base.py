"""What every kind of term has to say of itself, and the Definition that sums terms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..operand import Operand

TYPES = "types"
"""The int32 array that holds each edge's type."""

Reals = NDArray[np.float64]
Indices = NDArray[np.intp]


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
class Term(ABC):
    """A scalar function of some spans. Methods name a span by its position in `spans`.

    It is linear in the `result` span, which lies in the operand that it defines, and its partial by that span is
    what it adds to the operand. With the operand's partial in that span's place, its other partials are the backward
    pass. The defaults here are for a term that is linear in every span.
    """

    spans: tuple[Span, ...]

    inlinable: ClassVar[bool] = False
    """Whether the paths' kernel can compute the operand as it goes, so that it need not be stored."""

    @classmethod
    @abstractmethod
    def from_json(cls, spans: tuple[Span, ...], *fields: Any) -> Self:
        """From its other fields, in order, as read from a file that may be damaged."""

    @abstractmethod
    def components_of(self, at: int) -> int:
        """How many numbers each channel of a span has."""

    @abstractmethod
    def is_valid(self, operands: Sequence[Operand], result: int, terms: Sequence[Term]) -> bool:
        """Whether kernels can compute it, given each span's operand and all `terms` of its Definition.

        The Form has checked that each span lies within its operand's row.
        """

    @abstractmethod
    def partial(self, at: int, values: Sequence[Reals], shared: bool) -> Reals:
        """What it means: the partial by a span, given each span's values. All are [edge, channel, component].

        One row stands for all edges. If the partial is by a `shared` row, it may already be summed over the edges.
        """

    @property
    def multiply_adds(self) -> int:
        """For one row of any one partial."""
        return 0

    @property
    def typed_operands(self) -> tuple[str, ...]:
        """The operands of which each edge uses the part that TYPES names."""
        return ()

    def elements(self, at: int, width: int, types: Indices | None) -> Indices:
        """Where a span's numbers are in a row of that `width`, as [edge, channel, component]."""
        span = self.spans[at]
        channels, components = np.ogrid[: span.channels, : self.components_of(at)]
        return np.asarray(span.offset + channels * span.channel_stride + components * span.component_stride)[None]

    def sources(self, result: int) -> list[int]:
        """The spans that the result has a derivative by."""
        return [at for at in range(len(self.spans)) if at != result]

    def needed_for(self, result: int, source: int) -> list[int]:
        """The spans whose values enter that derivative."""
        return [at for at in range(len(self.spans)) if at not in (result, source)]

    def tangent(self, source: int, direction: str) -> Self:
        """The chain rule: the term for the result's change as a source moves along the operand `direction`."""
        return self.with_operand(source, direction)

    def with_operand(self, at: int, operand: str) -> Self:
        return replace(self, spans=(*self.spans[:at], self.spans[at]._replace(operand=operand), *self.spans[at + 1 :]))


class Definition(NamedTuple):
    """The operand is the sum of its terms, and zero where none of their spans covers it."""

    operand: str
    terms: tuple[Term, ...]

    def result(self, term: Term) -> int:
        """Which span of a term lies in the operand."""
        return [span.operand for span in term.spans].index(self.operand)

    def sources(self) -> list[tuple[Term, int]]:
        """Each term, with each span that the operand has a derivative by."""
        return [(term, at) for term in self.terms for at in term.sources(self.result(term))]

    def needed_for(self, term: Term, source: int) -> list[str]:
        """The operands whose values enter one of those derivatives."""
        return [term.spans[at].operand for at in term.needed_for(self.result(term), source)]

    @property
    def uses(self) -> set[str]:
        return {span.operand for term in self.terms for span in term.spans} - {self.operand}

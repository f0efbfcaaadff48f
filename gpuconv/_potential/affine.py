"""Linear maps that are not yet computed, so that neighbouring ones multiply out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..kernels.form.operand import Segment
from .layers import Reals

Source = tuple[str, int]
"""A segment of one of the Program's values."""


class Affine(NamedTuple):
    """One segment, as a bias plus a matrix times each of some sources. Arrays are by species; None is the identity."""

    segment: Segment
    matrices: Mapping[Source, Reals | None] = {}
    bias: Reals | None = None

    @property
    def plain(self) -> Source | None:
        """The source that it equals, if there is one."""
        if len(self.matrices) != 1 or self.bias is not None:
            return None
        ((source, matrix),) = self.matrices.items()
        return source if matrix is None else None

    @property
    def is_zero(self) -> bool:
        return not self.matrices and self.bias is None

    def matrix(self, source: Source) -> Reals:
        matrix = self.matrices[source]
        return np.eye(self.segment.channels)[None] if matrix is None else matrix

    def times(self, matrix: Reals) -> Affine:
        products = {source: matrix if own is None else own @ matrix for source, own in self.matrices.items()}
        bias = None if self.bias is None else (self.bias[:, None] @ matrix)[:, 0]
        return Affine(self.segment._replace(channels=matrix.shape[2]), products, bias)


def total(segment: Segment, terms: Iterable[Affine]) -> Affine:
    matrices: dict[Source, Reals] = {}
    bias = None
    for term in terms:
        for source in term.matrices:
            matrices[source] = matrices.get(source, 0) + term.matrix(source)
        if term.bias is not None:
            bias = term.bias if bias is None else bias + term.bias
    return Affine(segment, matrices, bias)

"""The functions of an edge's length and its two species that a potential's layers use, computed in NumPy."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]


class RadialFunction(Protocol):
    """It is `features @ matrix`, divided by the length if it is `singular`, and zero past the last of its `bounds`."""

    @property
    def matrix(self) -> Reals: ...

    @property
    def singular(self) -> bool: ...

    def features(self, lengths: Reals, sender: int, receiver: int) -> Reals:
        """(lengths, features), for lengths within the bounds. They are finite and accurate all the way down to 0."""

    def bounds(self, sender: int, receiver: int) -> tuple[float, ...]:
        """The lengths at which the features have a kink, in order, and then the pair's cutoff."""

    def kind(self, sender: int, receiver: int) -> Hashable:
        """Pairs of species of one kind have the same features."""

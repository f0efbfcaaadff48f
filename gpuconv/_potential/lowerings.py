"""A Model's Programs, one for each set of elements that it has lately been given."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.memo import Memo
from . import elements as symbols
from .layers import Model
from .lowering import Lowered, lower

_MOST_BYTES = 256 << 20


class Lowerings:
    def __init__(self, model: Model, dtype: str) -> None:
        self._model, self.elements, self.dtype = model, model.elements, dtype
        self._lowered = Memo[Lowered](_MOST_BYTES)

    def __call__(
        self, numbers: NDArray[Any], batch: NDArray[Any] | None, name: str = "numbers", gpu: bool = False
    ) -> tuple[Lowered, NDArray[Any]]:
        """The Program for some atomic numbers, which errors call `name`, and each atom's species in it."""
        present, species = np.unique(numbers, return_inverse=True)
        if missing := [number for number in present.tolist() if number not in self.elements]:
            at = int(np.argmax(numbers == missing[0]))
            raise ValueError(
                f"{name}[{at}] is {symbols.named(missing[0])}; "
                f"expected an element that the model has: {symbols.listed(self.elements)}"
            )
        key = tuple(map(self.elements.index, present.tolist())), _pairs(species, len(present), batch), self.dtype, gpu
        if (lowered := self._lowered.get(key)) is None:
            # How a BLAS rounds may depend on its threads.
            with importlib.import_module("threadpoolctl").threadpool_limits(1, "blas"):
                lowered = lower(self._model, *key)
            self._lowered.put(key, lowered, lowered.constants.nbytes)
        return lowered, species


def _pairs(species: NDArray[Any], count: int, batch: NDArray[Any] | None) -> Sequence[tuple[int, int]]:
    """Those that can meet. Among many elements, that is only those that share a structure."""
    meet = np.ones((count, count), bool)
    if batch is not None and count > 8:
        has = np.zeros((batch.max() + 1, count), bool)
        has[batch, species] = True
        meet = has.T @ has
    return tuple((sender, receiver) for sender, receiver in np.argwhere(meet).tolist())

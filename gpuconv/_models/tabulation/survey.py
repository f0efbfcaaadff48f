"""What the checks of all layers' tables need to know of a call's edges: their pairs of species, and a sample."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._radial.fitting import Reals
from ...interop.torch import private
from ...interop.torch.tensors import to_host, undifferentiated
from ..call import Embedded, Pairs

Pair = int | None
"""The number of a pair of species, as in `Pairs`. None for a network that does not see them."""

_CELLS = 8192
# A sample may have this many edges, or this share of them if that is more. Its grid never has fewer cells than that.
_LEAST_SAMPLE, _SAMPLE_SHARE = 256, 1 / 32


class Sample(NamedTuple):
    """Some of a call's edges: their lengths, and what the model made of them."""

    lengths: Reals
    features: Reals
    factor: Reals | None
    places: NDArray[Any]
    """Where each one's pair is in `Survey.present`."""


class Survey:
    def __init__(self, embedded: Embedded, pairs: Pairs | None, longest: float) -> None:
        self._embedded, self._lengths = embedded, undifferentiated(embedded.lengths.detach().reshape(-1))
        self.present: list[Pair] = [None]
        self.longest = [longest]
        """The longest edge of each pair that is present."""
        self.pairs: Tensor | None = None
        """Each edge's pair."""
        self.places: Tensor | None = None
        """Where that is in `present`."""
        if pairs is not None:
            ends = undifferentiated(pairs.of_edges(embedded.inputs))
            with private.no_transforms():
                self.pairs = torch.as_tensor(pairs.standing_for, device=ends.device)[ends[0], ends[1]]
                present, self.places = torch.unique(self.pairs, return_inverse=True)
                self.present = present.tolist()
                zeros = self._lengths.new_zeros(len(present))
                self.longest = zeros.scatter_reduce(0, self.places, self._lengths, "amax").tolist()
        self.probed: dict[bytes, Any] = {}
        """The embedding of some tables' fixed lengths and then of the sample, keyed by the fixed lengths."""
        self.again: list[tuple[Tensor, Tensor]] | None = None
        """A second embedding of all the lengths, with which the first is compared."""
        self._sample: Sample | None = None

    def sample(self) -> Sample:
        """For each pair, one edge from each occupied cell of a grid of lengths, as fine as the sample's size allows."""
        if self._sample is not None:
            return self._sample
        lengths, embedded, count = self._lengths, self._embedded, len(self.present)
        cells = (lengths * (_CELLS / max(self.longest))).long().clamp(max=_CELLS - 1)
        cells = cells if self.places is None else cells + _CELLS * self.places
        numbers = torch.arange(len(lengths), device=lengths.device)
        edges = to_host(cells.new_full((count * _CELLS,), -1).scatter_reduce(0, cells, numbers, "amax"))
        most = max(_LEAST_SAMPLE, _SAMPLE_SHARE * len(lengths))
        while len(edges) > count * _LEAST_SAMPLE and np.count_nonzero(edges >= 0) > most:
            edges = np.maximum(edges[::2], edges[1::2])
        chosen = torch.as_tensor(edges[edges >= 0], device=lengths.device)

        def rows(tensor: Tensor) -> Reals:
            return to_host(undifferentiated(tensor).detach()[chosen].double())

        at, features = rows(lengths), rows(embedded.features)
        factor = None if embedded.factor is None else rows(embedded.factor)
        self._sample = Sample(at, features, factor, np.flatnonzero(edges >= 0) // (len(edges) // count))
        return self._sample

"""The role of a radial network, which leaves its last layer, or all its work, to the convolution."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._radial.radial import Radial
from ..nn._watch import intercepted, warn_once
from . import layers
from .call import ModelCall, current
from .swap import Role
from .tabulation import tables
from .tabulation.fits import TableState


class Network(Role):
    NAME = "radial network"
    _gpuconv_label: str
    _gpuconv_table: TableState | None
    """None unless it is to be tabulated."""

    def forward(self, features: Tensor) -> Any:
        call = current()
        if call is None:
            return super().forward(features)
        if call.network is self and not intercepted(self):
            return Deferred(self, call, features, None)
        warn_once(self, f"{self._gpuconv_label} runs exactly and stores its weights, as a hook or a wrapper reads them")
        return super().forward(features)


class Deferred:
    """A placeholder for the network's result, which the model passes to the convolution. Nothing has run yet."""

    def __init__(self, network: Network, call: ModelCall, features: Tensor, factor: Tensor | None) -> None:
        self.network, self.call, self.features, self.factor = network, call, features, factor

    def __mul__(self, factor: Tensor) -> Deferred:
        """MACE may apply its cutoff, (num_edges, 1), to the weights."""
        return Deferred(self.network, self.call, self.features, factor if self.factor is None else self.factor * factor)

    def made(self) -> Any:
        """What `conv` takes as w."""
        if self.network._gpuconv_table is not None:
            tabulated = tables.look_up(self.network, self.call, self.features, self.factor)
            if tabulated is not None:
                return tabulated
        hidden, last = layers.split(self.network, self.features)
        hidden, matrix = (hidden, None) if last is None else layers.without_bias(hidden, last)
        if self.factor is not None:
            hidden = hidden * self.factor
        # Always a Radial where one is possible: on the CPU it is faster than stored weights, in training too.
        return hidden if matrix is None else Radial(hidden, matrix)

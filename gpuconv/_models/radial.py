"""A radial network that leaves its last layer, or all its work, to the convolution."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._radial import Radial
from . import tables
from .call import Call, current
from .swap import Role, as_plain, is_a


class Network(Role):
    NAME = "radial network"
    _gpuconv_label: str
    _gpuconv_table: tables.Stored | None
    """None unless it is to be tabulated."""

    def forward(self, features: Tensor) -> Any:
        call = current()
        # A hook is owed the weights themselves.
        return (
            super().forward(features) if call is None or self._forward_hooks else Deferred(self, call, features, None)
        )


class Deferred:
    """Stands for the network's result on its way to the convolution."""

    def __init__(self, network: Network, call: Call, features: Tensor, factor: Tensor | None) -> None:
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
        layers = _layers(self.network)
        last = _linear(layers[-1]) if layers else None
        if last is None:
            weights = as_plain(self.network).forward(self.features)
            return weights if self.factor is None else weights * self.factor
        hidden, (matrix, bias) = self.features, last
        for layer in layers[:-1]:
            hidden = layer(hidden)
        if bias is not None:
            hidden, matrix = torch.nn.functional.pad(hidden, (0, 1), value=1.0), torch.cat([matrix, bias[None]])
        if self.factor is not None:
            hidden = hidden * self.factor
        # On the CPU this was faster than stored weights for every model and size tried, in training too.
        return Radial(hidden, matrix)


def _layers(network: Any) -> list[Any]:
    """Its layers in order, if it is known to be nothing more."""
    if is_a(network, "nequip", "ScalarMLPFunction"):
        network = network.mlp
    elif is_a(network, "mace", "RadialMLP"):
        network = network.net
    plain = is_a(network, "e3nn", "FullyConnectedNet") or is_a(network, "torch", "Sequential")
    return list(network) if plain else []


def _linear(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The matrix and bias of a layer that is linear."""
    if layer._forward_hooks or layer._forward_pre_hooks:
        return None
    if is_a(layer, "e3nn", "_Layer") and layer.act is None:
        return layer.weight / (layer.h_in * layer.var_in / layer.var_out) ** 0.5, None
    if is_a(layer, "nequip", "ScalarLinearLayer"):
        return layer.weight * layer.alpha, layer.bias
    if is_a(layer, "torch", "Linear"):
        return layer.weight.T, layer.bias
    return None

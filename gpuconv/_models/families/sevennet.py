"""Where SevenNet keeps its convolutions and radial networks, and the roles that replace them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import Embedded, Embedding, ModelCall, current, during
from ..product import ProductRole
from ..swap import Role, is_a, swap
from . import Family, ModelRole


class SevenNet(ModelRole):
    NAME = "sevennet model"

    def forward(self, input: Any) -> Any:
        return during(ModelCall(self, self.training), super().forward, input)

    def _embedding(self, network: Any) -> Embedding | str:
        found: list[Any] = [child for child in self.children() if isinstance(child, EdgeEmbedding)]
        known = len(found) == 1 and is_a(found[0], "sevenn", "EdgeEmbedding")
        if not known or not is_a(found[0].basis_function, "sevenn", "BesselBasis"):
            return "the model does not have one EdgeEmbedding with a Bessel basis"
        basis, envelope = found[0].basis_function, found[0].cutoff_function
        if is_a(envelope, "sevenn", "XPLORCutoff"):
            return Embedding((basis, envelope), _evaluate, float(envelope.r_cut), (float(envelope.r_on),), (found[0],))
        if is_a(envelope, "sevenn", "PolynomialCutoff"):
            return Embedding((basis, envelope), _evaluate, float(envelope.cutoff_length), (), (found[0],))
        return f"its cutoff function, {type(envelope).__name__}, is unknown"


def _evaluate(lengths: Tensor, basis: Any, envelope: Any) -> tuple[Tensor, None]:
    return basis(lengths) * envelope(lengths)[:, None], None


class EdgeEmbedding(Role):
    NAME = "sevennet embedding"

    def forward(self, data: Any) -> Any:
        data = super().forward(data)
        if call := current():
            call.embed(Embedded(data["edge_length"], data["edge_embedding"]))
        return data


class Convolution(Role):
    NAME = "sevennet convolution"
    convolution: ProductRole
    weight_nn: Any
    denominator: Tensor
    key_x: str
    key_filter: str
    key_weight_input: str
    key_edge_idx: str
    is_parallel: bool

    def forward(self, data: Any) -> Any:
        call = current() or ModelCall()
        call.network = self.weight_nn if self.convolution.fuses() else None
        if call.network is None:
            return super().forward(data)
        x = data[self.key_x]
        if self.is_parallel:
            x = torch.cat([x, data["x_ghost"]])
        graph = call.graph(data[self.key_edge_idx], 1, x.shape[0])
        weights = during(call, self.weight_nn, data[self.key_weight_input])
        # Dividing x is cheaper than dividing the result, which is several times as wide.
        z = self.convolution.convolve(x / self.denominator, data[self.key_filter], weights, graph)
        data[self.key_x] = torch.tensor_split(z, data["nlocal"])[0] if self.is_parallel else z
        return data


def _fuse(layer: Any) -> None:
    swap(layer, Convolution)


def _adopt(module: Any) -> ModelRole | None:
    if not is_a(module, "sevenn", "AtomGraphSequential"):
        return None
    for child in module.children():
        if is_a(child, "sevenn", "EdgeEmbedding"):
            swap(child, EdgeEmbedding)
    return swap(module, SevenNet)


FAMILY = Family(lambda module: is_a(module, "sevenn", "IrrepsConvolution"), "convolution", "weight_nn", _fuse, _adopt)

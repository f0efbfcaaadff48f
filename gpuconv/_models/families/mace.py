"""Where MACE keeps its convolutions and radial networks, and the roles that replace them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..call import Embedded, Embedding, ModelCall, current, during
from ..product import ProductRole
from ..swap import Role, is_a, own_class, swap
from . import Family, ModelRole

# The layers whose radial network reads the edge's length alone, and those where it also reads the nodes.
_BY_LENGTH = tuple(f"RealAgnostic{kind}InteractionBlock" for kind in ("", "Residual", "Density", "DensityResidual"))
_BY_MORE = tuple(f"RealAgnostic{kind}InteractionBlock" for kind in ("AttResidual", "ResidualNonLinear"))


class MACE(ModelRole):
    NAME = "mace model"
    radial_embedding: Any

    def forward(self, data: Any, *arguments: Any, **keywords: Any) -> Any:
        # MACE takes no notice of `Module.training`.
        training = arguments[0] if arguments else keywords.get("training", False)
        return during(ModelCall(self, training), super().forward, data, *arguments, **keywords)

    def _embedding(self) -> Embedding | str:
        block: Any = self.radial_embedding
        known = isinstance(self.radial_embedding, RadialEmbedding) and is_a(block, "mace", "RadialEmbeddingBlock")
        if not known or not is_a(block.cutoff_fn, "mace", "PolynomialCutoff"):
            return "the model does not have a RadialEmbeddingBlock with a polynomial cutoff"
        if hasattr(block, "distance_transform"):
            return "its distance transform depends on the species"
        return Embedding((block,), _evaluate, float(block.cutoff_fn.r_max))


def _evaluate(lengths: Tensor, block: Any) -> Any:
    return block(lengths[:, None], None, None, None)


class RadialEmbedding(Role):
    NAME = "mace embedding"

    def forward(self, edge_lengths: Tensor, *arguments: Any, **keywords: Any) -> Any:
        features, factor = super().forward(edge_lengths, *arguments, **keywords)
        if call := current():
            call.embed(Embedded(edge_lengths, features, factor))
        return features, factor


class Convolution(ProductRole):
    NAME = "mace convolution"

    def __call__(self, x: Tensor, y: Tensor, weight: Any = None, edge_index: Tensor | None = None) -> Any:
        if edge_index is None:
            return super().__call__(x, y, weight)
        if self.fuses():
            return super().__call__(x, y, weight, edge_index)
        messages = super().__call__(x[edge_index[0]], y, weight)
        return messages.new_zeros(x.shape[0], messages.shape[1]).index_add(0, edge_index[1], messages)

    def forward(self, x: Tensor, y: Tensor, weight: Any = None, edge_index: Tensor | None = None) -> Tensor:
        if edge_index is None:
            return super().forward(x, y, weight)
        return self.convolve(x, y, weight, (current() or ModelCall()).graph(edge_index, 0, x.shape[0]))


class Interaction(Role):
    """It starts a ModelCall if there is none, as when activation checkpointing runs the layer again on its own."""

    NAME = "mace interaction"
    conv_tp: Any
    conv_tp_weights: Any

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        call = current() or ModelCall()
        call.network = self.conv_tp_weights if self.conv_tp.fuses() else None
        return during(call, super().forward, *arguments, **keywords)


def _fuse(layer: Any) -> None:
    swap(layer, Interaction)
    layer.conv_fusion = True


def unfuse(module: Any) -> None:
    if isinstance(getattr(module, "conv_tp", None), Convolution):
        del module.conv_fusion


def _adopt(module: Any) -> ModelRole | None:
    ours = any(base.__module__ == "mace.modules.models" for base in own_class(module).__mro__)
    if not ours or not hasattr(module, "radial_embedding"):
        return None
    if is_a(module.radial_embedding, "mace", "RadialEmbeddingBlock"):
        swap(module.radial_embedding, RadialEmbedding)
    return swap(module, MACE)


FAMILY = Family(
    lambda module: is_a(module, "mace", *_BY_LENGTH, *_BY_MORE),
    "conv_tp",
    "conv_tp_weights",
    _fuse,
    _adopt,
    Convolution,
    lambda layer: is_a(layer, "mace", *_BY_LENGTH),
)

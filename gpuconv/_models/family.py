"""What an adapter tells `accelerate` about one family of models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .call import Embedding
from .product import Product
from .swap import Role


class Model(Role):
    """The module whose `forward` runs all the layers."""

    def _embedding(self) -> Embedding | str:
        """Its present embedding of the lengths, or the reason why that cannot be tabulated."""
        raise NotImplementedError


class Family(NamedTuple):
    is_layer: Callable[[Any], bool]
    product: str
    network: str
    """With `product`, a path from a layer."""
    fuse: Callable[[Any], None]
    """Makes a layer call its product as a convolution."""
    adopt: Callable[[Any], Model | None]
    """Makes a module open a Call and report its embedding, if it is one of the family's models."""
    product_role: type[Product] = Product
    by_length: Callable[[Any], bool] = lambda layer: True
    """Whether a layer gives its radial network the embedding and nothing else."""

"""What an adapter tells `accelerate` about one family of models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .call import Embedding
from .product import Product
from .swap import Role, log


class Model(Role):
    """The module whose `forward` runs all the layers."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords:
            log.warning(
                "a %s that is built from the class of an accelerated one, as MACECalculator does for compile_mode, "
                "is plain and does not use gpuconv: leave out compile_mode, or accelerate the new model",
                cls.__name__,
            )
        return super().__new__(cls, *arguments, **keywords)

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

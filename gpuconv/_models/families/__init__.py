"""What `accelerate` needs to know about a family of models. Those that pass messages each have a `FAMILY`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..call import Embedding
from ..product import ProductRole
from ..swap import Role, log


class ModelRole(Role):
    """For the module whose `forward` runs all the layers. It starts a ModelCall."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords:
            log.warning(
                "a %s that is built from the class of an accelerated one, as MACECalculator does for compile_mode, "
                "is plain and does not use gpuconv: leave out compile_mode, or accelerate the new model",
                cls.__name__,
            )
        return super().__new__(cls, *arguments, **keywords)

    def _embedding(self, network: Any) -> Embedding | str:
        """Its present embedding of the lengths for one of its radial networks, or why that cannot be tabulated."""
        raise NotImplementedError

    def _hides_harmonics(self, module: Any) -> bool:
        """Whether that module's result is seen by the convolutions alone, so nobody can ask for a gradient by it."""
        return False


class Family(NamedTuple):
    is_layer: Callable[[Any], bool]
    product: str
    """The dotted path of attributes from a layer to its e3nn TensorProduct."""
    network: str
    """The same, to its radial network."""
    fuse: Callable[[Any], None]
    """Makes a layer call its product as a convolution."""
    adopt: Callable[[Any], ModelRole | None]
    """Gives a module its ModelRole, if it is one of the family's models."""
    product_role: type[ProductRole] = ProductRole

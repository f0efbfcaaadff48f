"""torch modules. Importing this also registers the operators that exported programs call."""

from ..interop import named_framework
from ._conv import TensorProductConv
from ._tensor_product import TensorProduct

__all__ = ["TensorProduct", "TensorProductConv"]

named_framework("torch")

# Pickles then name the public path, and private modules stay free to move.
TensorProduct.__module__ = TensorProductConv.__module__ = __name__

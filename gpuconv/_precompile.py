"""precompile: do the one-off work of later calls now."""

from __future__ import annotations

from typing import Any

from ._arguments import common_dtype, gradient_names, instance, integer
from ._lowering import convolution
from ._options import Options, options_or_default
from ._tensor_product import TensorProduct
from .interop import device_of
from .kernels import cache


def precompile(
    tp: TensorProduct, *, like: Any, derivatives: int = 1, wrt: str = "xyw", options: Options | None = None
) -> None:
    """Compile and load all that `Graph`, `conv` and `conv_vjp` need for any sizes: before a capture or a timing.

    Args:
        tp: the tensor product.
        like: an array of the library, device and dtype that the calls will use.
        derivatives: 0 for `conv` alone, 1 for `conv_vjp` too.
        wrt: the gradients that `conv_vjp` will be asked for.
        options: those of the calls.
    """
    product = instance("tp", tp, TensorProduct)._product
    device, itemsize = device_of("like", like), common_dtype({"like": like}).itemsize
    gradients = [(), gradient_names(wrt)][: 1 + integer("derivatives", derivatives, 0, 1)]
    # A call that would not fit the limit uses lean kernels, and sizes are not known yet.
    variants = (False,) if options_or_default(options).workspace_limit is None else (False, True)
    with device.active() as queue:
        device.runtime.load_sort(queue.capturing)
        for names in gradients:
            for lean in variants:
                cache.program(device.runtime, convolution(product, names, itemsize), lean, capturing=queue.capturing)

"""precompile: do the one-off work of later calls now."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ._arguments import common_dtype, gradient_names, instance, integer
from ._lowering import Product, convolution
from ._options import Options, options_or_default
from ._tensor_product import TensorProduct
from ._traced import operations
from .interop import adopted, describe, device_of, framework_of
from .kernels import cache
from .kernels.operation import Operation, parse
from .kernels.runtime import Runtime


def precompile(
    tp: TensorProduct, *, like: Any, derivatives: int = 1, wrt: str = "xyw", options: Options | None = None
) -> None:
    """Compile and load all that `Graph`, `conv` and `conv_vjp` need for any sizes: before a capture or a timing.

    Args:
        tp: the tensor product.
        like: an array of the library, device and dtype that the calls will use.
        derivatives: 0 for `conv` alone, 1 for its gradients too. For torch and jax, 2 adds the backward pass
            of those gradients, as in a force loss.
        wrt: the first gradients that will be asked for.
        options: those of the calls.
    """
    product = instance("tp", tp, TensorProduct)._product
    framework = framework_of(like)
    like = like if framework else adopted("like", like)
    describe("like", like)
    itemsize = np.dtype(common_dtype({"like": like}, framework)).itemsize
    names, options = gradient_names(wrt), options_or_default(options)
    derivatives = integer("derivatives", derivatives, 0, 2 if framework else 1)
    if framework:
        problems = [operation.problem(itemsize) for operation in _operations(product, derivatives, names, options)]
    else:
        problems = [convolution(product, wanted, itemsize) for wanted in [(), names][: 1 + derivatives]]
    # A call that would not fit the limit uses lean kernels, and sizes are not known yet.
    variants = (False,) if options.workspace_limit is None else (False, True)
    with framework.loading(like) if framework else _loading(like) as (runtime, capturing):
        runtime.load_sort(capturing)
        for problem in problems:
            for lean in variants:
                cache.program(runtime, problem, lean, capturing=capturing)


@contextmanager
def _loading(like: Any) -> Iterator[tuple[Runtime, bool]]:
    device = device_of("like", like)
    with device.active() as queue:
        yield device.runtime, queue.capturing


def _operations(product: Product, derivatives: int, wrt: tuple[str, ...], options: Options) -> Iterator[Operation]:
    """The forward pass, its backward pass by `wrt`, and the backward pass of that by all that it reads."""
    for text, _, _ in operations(product, (), True, options._key):
        yield (forward := parse(text))
        wanted = tuple(at for at, name in enumerate(forward.form.inputs) if name in wrt)
        for first, _, _ in forward.vjp((0,), wanted) if derivatives else ():
            yield first
            seeded, read = (tuple(range(len(names))) for names in (first.form.wanted, first.form.inputs))
            yield from (term.operation for term in (first.vjp(seeded, read) if derivatives > 1 else ()))

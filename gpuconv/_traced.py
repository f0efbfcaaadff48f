"""Checks the arguments of a call on torch or jax arrays, and hands it to the framework's operator.

torch.compile traces this file, so it keeps to plain Python and asks nothing of a length that may be symbolic.
"""

from __future__ import annotations

import operator
import pickle
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ._arguments import common_dtype, same_place
from ._lowering import OWNERS, Product, backward_form, forward_form
from ._options import Options, options_or_default
from ._shapes import convolution_shapes, leading_shape, wrong_shape
from .interop.framework import Framework
from .kernels.form import EDGE
from .kernels.operation import terms
from .kernels.settings import Settings

if TYPE_CHECKING:
    from ._graph import Graph

_INPUTS = ("x", "y", "w", "dz")

Calls = tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]
"""`Term`s, each with its Operation as text."""


def convolve(
    framework: Framework,
    product: Product,
    wrt: tuple[str, ...],
    inputs: Sequence[Any],
    graph: Graph,
    options: Options | None,
) -> list[Any]:
    """The gradients by `wrt`, or the forward pass if there are none."""
    place = same_place(framework, dict(zip(_INPUTS, inputs, strict=False)))
    if graph._framework is not framework or framework.describe(graph._walk[0]) != place:
        raise TypeError(f"graph was built from {graph._describe()}; expected {place}, as x is: use graph.to(like=x)")
    if len(graph._walk[0].shape) != 1:
        raise ValueError(f"graph is a stack of shape {tuple(graph._walk[0].shape[:-1])}; expected one graph: use vmap")
    inputs = framework.promoted(inputs)
    common_dtype(dict(zip(_INPUTS, inputs, strict=False)), framework)
    shapes = convolution_shapes(product, graph)
    for name, array in zip(_INPUTS, inputs, strict=False):
        right = shapes[name[-1]]
        if len(array.shape) != len(right) or any(map(framework.differ, array.shape, right)):
            raise wrong_shape(product, name, name[-1], array.shape, right)
    calls = operations(product, wrt, True, options_or_default(options)._key)
    return _sum(framework, calls, inputs, graph._walk, [shapes[name] for name in wrt or "z"])


def row_by_row(framework: Framework, product: Product, x: Any, y: Any, w: Any) -> Any:
    same_place(framework, {"x": x, "y": y, "w": w})
    arrays = dict(zip("xyw", framework.promoted([x, y, w]), strict=True))
    common_dtype(arrays, framework)
    leading = leading_shape(product, arrays, framework.namespace)
    # The leading axes become the operator's batch axes, along which it broadcasts with no copy.
    rows = [
        array.reshape((*[1] * (len(leading) + 1 - len(array.shape)), *array.shape[:-1], 1, array.shape[-1]))
        for array in arrays.values()
    ]
    shape = (*leading, 1, product.widths["z"][0])
    calls = operations(product, (), False, options_or_default(None)._key)
    return _sum(framework, calls, rows, (), [shape])[0].reshape((*leading, shape[-1]))


def _sum(
    framework: Framework, calls: Calls, inputs: Sequence[Any], walk: Sequence[Any], shapes: Sequence[Sequence[Any]]
) -> list[Any]:
    totals: list[Any] = [None] * len(shapes)
    for text, values, results in calls:
        for at, result in zip(results, framework.apply(text, [inputs[at] for at in values], walk), strict=True):
            totals[at] = result if totals[at] is None else totals[at] + result
    return [framework.zeros(s, inputs[0]) if total is None else total for total, s in zip(totals, shapes, strict=True)]


def operations(product: Product, wrt: tuple[str, ...], graph: bool, settings: tuple[Any, ...]) -> Calls:
    # torch.compile may have made a symbol of any int, and `index` pins it to its value.
    pinned = tuple([operator.index(value) if type(value) is int else value for value in settings])
    return _constant(product.pickled, wrt, graph, pinned)


def _constant(pickled: bytes, wrt: tuple[str, ...], graph: bool, settings: tuple[Any, ...]) -> Calls:
    return _operations(pickled, wrt, graph, settings)


# This is all that `torch.compiler.assume_constant_result` does, and torch may not be imported.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=512)
def _operations(pickled: bytes, wrt: tuple[str, ...], graph: bool, settings: tuple[Any, ...]) -> Calls:
    product = pickle.loads(pickled)
    if not graph:
        form = forward_form(product, (EDGE,) * 4)
    else:
        form = backward_form(product, wrt) if wrt else forward_form(product)
    found = terms(form, _INPUTS, OWNERS if graph else (), Settings(*settings))
    return tuple((term.operation.text, term.values, term.results) for term in found)

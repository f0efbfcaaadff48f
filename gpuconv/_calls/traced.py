"""Checks the arguments of a call on torch or jax arrays, and hands it to the framework's operator.

torch.compile traces this file, so it keeps to plain Python and asks nothing of a length that may be symbolic.
"""

from __future__ import annotations

import math
import operator
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arguments import common_dtype, same_place
from .._options import Options, options_or_default
from .._product.lowering import ARRAY, GRAPH_INDICES, OWNERS, Product, Source, backward_form, forward_form
from .._product.shapes import convolution_shapes, is_shared, leading_shape, wrong_shape
from .._product.weights import Weights
from ..interop.framework import Framework
from ..kernels.form.form import EDGE, Form
from ..kernels.form.operation import summands
from ..kernels.form.settings import Settings
from ..kernels.memo import FORMS_BYTES, memoized

if TYPE_CHECKING:
    from .._graph.graph import Graph

Calls = tuple[tuple[str, tuple[str, ...], tuple[int, ...]], ...]
"""`Summand`s, each with its Operation as text and its values by name."""


def convolve(
    framework: Framework,
    product: Product,
    wrt: tuple[str, ...],
    inputs: dict[str, Any],
    weights: Weights,
    graph: Graph,
    options: Options | None,
) -> list[Any]:
    """The gradients by `wrt`, or the forward pass if there are none."""
    place = same_place(framework, inputs)
    if graph._framework is not framework or framework.describe(graph._walk[0]) != place:
        raise TypeError(f"graph was built from {graph._describe()}; expected {place}, as x is: use graph.to(like=x)")
    if len(graph._walk[0].shape) != 1:
        raise ValueError(f"graph is a stack of shape {tuple(graph._walk[0].shape[:-1])}; expected one graph: use vmap")
    inputs = _promoted(framework, inputs, weights)
    shapes = convolution_shapes(product, weights.source, graph)
    for name, array in inputs.items():
        operand = "z" if name == "dz" else name
        if len(array.shape) != len(shapes[operand]) or any(map(framework.differ, array.shape, shapes[operand])):
            raise wrong_shape(product, name, operand, array.shape, shapes[operand])
    values, types = weights.in_framework(framework, inputs, (graph.num_edges,))
    values |= {name: _as_rows(product, name, array) for name, array in inputs.items()}
    calls = operations(product, wrt, weights.source, True, options_or_default(options)._key)
    wanted = [shapes[name] for name in weights.wanted(wrt) or "z"]
    return summed(framework, calls, values, (*graph._walk, *types), wanted)


def _promoted(framework: Framework, arrays: dict[str, Any], weights: Weights) -> dict[str, Any]:
    arrays = dict(zip(arrays, framework.promoted(list(arrays.values())), strict=True))
    weights.check_dtype(framework.dtype_name(arrays["x"]))
    common_dtype(arrays, framework)
    return arrays


def _as_rows(product: Product, name: str, array: Any) -> Any:
    if is_shared(product, name):
        return array.reshape((1, math.prod(array.shape)))
    return array[..., None] if name == "lengths" else array


def row_by_row(framework: Framework, product: Product, x: Any, y: Any, weights: Weights) -> Any:
    arrays = {"x": x, "y": y, **weights.arrays}
    same_place(framework, arrays)
    arrays = _promoted(framework, arrays, weights)
    leading = leading_shape(product, weights.source, arrays, framework.namespace)
    values, types = weights.in_framework(framework, arrays, leading)
    flat = product.shared or weights.source != ARRAY
    for name, given in arrays.items():
        array = _as_rows(product, name, given)
        if is_shared(product, name):
            values[name] = array
        elif flat:
            # One gradient sums over all rows, so they have to be one axis.
            shape = (*leading, array.shape[-1])
            values[name] = framework.namespace.broadcast_to(array, shape).reshape((math.prod(leading), shape[-1]))
        else:
            # The leading axes become the operator's batch axes, along which it broadcasts with no copy.
            ones = [1] * (len(leading) + 1 - len(array.shape))
            values[name] = array.reshape((*ones, *array.shape[:-1], 1, array.shape[-1]))
    calls = operations(product, (), weights.source, False, options_or_default(None)._key)
    return summed(framework, calls, values, types, [(*leading, product.widths["z"][0])])[0]


def summed(
    framework: Framework, calls: Calls, inputs: dict[str, Any], walk: Sequence[Any], shapes: Sequence[Sequence[Any]]
) -> list[Any]:
    totals: list[Any] = [None] * len(shapes)
    for text, values, places in calls:
        for at, result in zip(places, framework.apply(text, [inputs[name] for name in values], walk), strict=True):
            totals[at] = result if totals[at] is None else totals[at] + result
    results = [
        framework.zeros(shape, inputs["x"])
        if total is None
        else total
        if _alike(total, shape)
        else total.reshape(shape)
        for total, shape in zip(totals, shapes, strict=True)
    ]
    if "dz" not in inputs:
        read = [name for _, values, _ in calls for name in values]
        for name, array in inputs.items():
            if name not in read and getattr(array, "requires_grad", False):
                # torch gives None, not zeros, for what no path reads, and DistributedDataParallel stops at that.
                # The factor is 1. Unlike an added zero, it is in the derivatives of every order.
                results[0] = results[0] * (1 + array[..., :0].sum())
    return results


def _alike(rows: Any, shape: Sequence[Any]) -> bool:
    """Whether a result needs no reshaping. Only the last length is sure to be a number."""
    return len(rows.shape) == len(shape) == 2 and rows.shape[-1] == shape[-1]


def operations(product: Product, wrt: tuple[str, ...], source: Source, graph: bool, settings: tuple[Any, ...]) -> Calls:
    return _constant(product.pickled, wrt, pinned((source.hidden, source.types, source.knots)), graph, pinned(settings))


def pinned(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch.compile may have made a symbol of any int, and `index` pins it to its value."""
    return tuple([operator.index(value) if type(value) is int else value for value in values])


def _constant(*arguments: Any) -> Calls:
    return _operations(*arguments)


# This is all that `torch.compiler.assume_constant_result` does, and torch may not be imported.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]


@memoized(FORMS_BYTES, lambda calls: sum(len(call[0]) for call in calls))
def _operations(
    pickled: bytes, wrt: tuple[str, ...], fields: tuple[Any, ...], graph: bool, settings: tuple[Any, ...]
) -> Calls:
    product, source = pickle.loads(pickled), Source(*fields)
    if wrt:
        form = backward_form(product, wrt, source)
    else:
        form = forward_form(product, GRAPH_INDICES if graph else (EDGE,) * 4, source)
    return calls_of(form, OWNERS if graph else (), settings)


def calls_of(form: Form, owners: tuple[str, ...], settings: tuple[Any, ...]) -> Calls:
    found = summands(form, form.inputs, owners, Settings(*settings))
    return tuple((term.operation.text, term.operation.form.inputs, term.results) for term in found)

"""Checks a convolution's arguments and runs it, on NumPy or CuPy arrays.

All that follows from types, shapes and strides is worked out once and kept, so a repeated call only
allocates its outputs and supplies addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import gcd
from operator import is_not, itemgetter
from typing import Any

from ._arguments import common_dtype, instance
from ._graph import Graph
from ._lowering import convolution
from ._options import Options, options_or_default
from ._resident import Resident
from ._shapes import convolution_shapes, wrong_shape
from ._tensor_product import TensorProduct
from .interop import adopted, common_device
from .interop.device import Device
from .kernels.call import Call
from .kernels.runtime import View
from .kernels.storage import partial_name
from .kernels.workspace import MANAGER

_INPUTS = ("x", "y", "w", "dz")
_MOST_SIGNATURES = 512


class _Checked:
    """A call whose arguments are right. `wrt` is empty for the forward pass."""

    def __init__(
        self, tp: Any, wrt: tuple[str, ...], inputs: Sequence[Any], graph: Any, outs: Sequence[Any], options: Any
    ) -> None:
        product = instance("tp", tp, TensorProduct)._product
        instance("graph", graph, Graph)
        self.options = options_or_default(options)
        self.labels = [f"out[{'xyw'.index(name)}]" for name in wrt] or ["out"]
        given = [(name, name[-1], array) for name, array in zip(_INPUTS, inputs, strict=False)]
        given += [entry for entry in zip(self.labels, wrt or "z", outs, strict=False) if entry[2] is not None]
        arrays = {label: array for label, _, array in given}
        device = common_device(arrays)
        if graph._resident is None or graph._resident.device != device:
            raise TypeError(
                f"graph was built from {graph._describe()}; expected {device}, as x is: use graph.to(like=x)"
            )
        common_dtype(arrays)
        self.dtype, self.itemsize = inputs[0].dtype, inputs[0].itemsize
        shapes = convolution_shapes(product, graph)
        for label, operand, array in given:
            if array.shape != shapes[operand]:
                raise wrong_shape(product, label, operand, array.shape, shapes[operand])
        self.shapes = [shapes[operand] for operand in wrt or "z"]
        self.names = [*_INPUTS[: len(inputs)], *map(partial_name, wrt or "z")]
        self.problem = convolution(product, wrt, self.itemsize)
        self.call: Call | None = None
        """Set once a call with these very strides has been bound."""
        self.used: Callable[[list[int]], Sequence[int]] = list

    def bind(self, edges: Resident, views: Sequence[View], capturing: bool) -> Call:
        strides = {name: view.stride for name, view in zip(self.names, views, strict=True)}
        limit, threads = self.options.workspace_limit, self.options.threads
        call = Call(
            edges.device.runtime,
            self.problem,
            edges.counts,
            strides,
            limit=limit,
            threads=threads,
            capturing=capturing,
        )
        used = [self.names.index(name) for name in (*call.plan.inputs, *call.plan.outputs)]
        self.used = itemgetter(*used) if len(used) > 1 else itemgetter(slice(used[0], used[0] + 1))
        return call


_checked: dict[tuple[Any, ...], _Checked] = {}


def run(
    tp: TensorProduct,
    wrt: tuple[str, ...],
    inputs: tuple[Any, ...],
    graph: Graph,
    outs: tuple[Any, ...],
    stream: Any,
    options: Options | None,
) -> list[Any]:
    """`outs` is empty, or has an array or None for each result."""
    edges: Any
    try:
        edges = graph._resident
        signature = edges.device.signature
        key = (tp._product.text, wrt, edges.key, options and options._key, *map(signature, inputs))
        if outs:
            key += tuple(None if out is None else signature(out) for out in outs)
        checked = _checked.get(key)
    except (AttributeError, TypeError):
        key, checked = (), None
    if checked is None:
        views = [adopted(name, array, stream) for name, array in zip(_INPUTS, inputs, strict=False)]
        views += [adopted("out", array, stream) for array in outs]
        if any(map(is_not, views, (*inputs, *outs))):
            results = run(tp, wrt, (*views[: len(inputs)],), graph, (*views[len(inputs) :],), stream, options)
            return [result if out is None else out for result, out in zip_longest(results, outs)]
        checked = _Checked(tp, wrt, inputs, graph, outs, options)
        if len(_checked) >= _MOST_SIGNATURES:
            _checked.clear()
        if key:
            _checked[key] = checked
    device = edges.device
    if outs:
        _check_outs(device, dict(zip(_INPUTS, inputs, strict=False)), dict(zip(checked.labels, outs, strict=True)))

    with device.active(stream) as queue:
        if outs:
            results = [
                device.empty(s, checked.dtype) if o is None else o for s, o in zip(checked.shapes, outs, strict=True)
            ]
        else:
            results = [device.empty(shape, checked.dtype) for shape in checked.shapes]
        arrays = (*inputs, *results)
        if queue.capturing:
            MANAGER.hold(queue, arrays)
        addresses = [device.address(array) for array in arrays]
        if checked.call and not gcd(*addresses) % checked.itemsize:
            edges.run(checked.call, queue, checked.used(addresses))
        elif not graph.num_edges:
            for result in results:
                result.fill(0)
        else:
            views = [device.view(array) for array in arrays]
            copies = [view.owner for view, array in zip(views, arrays, strict=True) if view.owner is not array]
            call = checked.bind(edges, views, queue.capturing)
            edges.run(call, queue, checked.used([view.address for view in views]))
            if copies:
                MANAGER.hold(queue, copies)
            else:
                checked.call = call
    return results


def _check_outs(device: Device, inputs: dict[str, Any], outs: dict[str, Any]) -> None:
    given = {label: array for label, array in outs.items() if array is not None}
    for label, array in given.items():
        if not device.writable(array):
            raise ValueError(f"{label} is read-only; expected a writable array")
        rows_overlap = array.size and len(array) > 1 and abs(array.strides[0]) < array.shape[1] * array.itemsize
        if rows_overlap or not device.viewable(array):
            raise ValueError(
                f"{label} has strides {array.strides} and address {device.address(array):#x}; "
                "expected aligned, contiguous rows that do not overlap"
            )
        for name, other in (inputs | given).items():
            if name != label and device.overlap(array, other):
                raise ValueError(f"{label} overlaps {name} in memory; expected an array of its own")

"""Checks a convolution's arguments and runs it, on NumPy or CuPy arrays.

All that follows from types, shapes and strides is worked out once and kept, so a repeated call only
allocates its outputs and supplies addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from operator import is_not
from typing import Any, NamedTuple

from .._arguments import common_dtype, instance
from .._graph.graph import Graph
from .._graph.resident import Resident
from .._options import Options, options_or_default
from .._product.lowering import Product, convolution
from .._product.shapes import convolution_shapes, wrong_shape
from .._product.weights import Weights
from ..interop import adopted, common_device, hand_back
from ..interop.device import Device
from ..kernels.form.settings import Settings
from ..kernels.form.terms import TYPES
from ..kernels.memo import CALLS
from ..kernels.runtime.call import Call
from ..kernels.runtime.protocols import View
from ..kernels.runtime.workspace import MANAGER
from ..kernels.schedule.storage import partial_name

_OUTS = {"z": "out", "x": "out[0]", "y": "out[1]", "hidden": "out[2].hidden", "matrix": "out[2].matrix"}


class _Checked:
    """A call whose arguments are right. `wrt` is empty for the forward pass."""

    def __init__(
        self,
        product: Product,
        wrt: tuple[str, ...],
        inputs: dict[str, Any],
        weights: Weights,
        graph: Any,
        outs: dict[str, Any],
        options: Any,
    ) -> None:
        instance("graph", graph, Graph)
        self.settings = Settings(*options_or_default(options)._key)
        given = [(name, name.removeprefix("d"), array) for name, array in inputs.items()]
        given += [(_label(name), name, array) for name, array in outs.items()]
        arrays = {label: array for label, _, array in given}
        device = common_device(arrays)
        if graph._resident is None or graph._resident.device != device:
            raise TypeError(
                f"graph was built from {graph._describe()}; expected {device}, as x is: use graph.to(like=x)"
            )
        weights.check_dtype(str(inputs["x"].dtype))
        dtype = common_dtype(arrays)
        self.dtype, self.itemsize = inputs["x"].dtype, inputs["x"].itemsize
        shapes = convolution_shapes(product, weights.source, graph)
        for label, operand, array in given:
            if array.shape != shapes[operand]:
                raise wrong_shape(product, label, operand, array.shape, shapes[operand])
        self.wanted = weights.wanted(wrt) or ("z",)
        self.shapes = [shapes[operand] for operand in self.wanted]
        self.names = [*inputs, *map(partial_name, self.wanted)]
        self.names += ["table"] * bool(weights.table) + [TYPES] * bool(weights.source.types)
        self.problem = convolution(product, wrt, dtype, weights.source)
        self.calls: dict[tuple[int, ...], _Bound] = {}
        self.in_place: _Bound | None = None
        """Set once a call has needed no copy."""

    def bind(self, edges: Resident, views: Sequence[View], capturing: bool) -> _Bound:
        if (key := tuple(view.stride for view in views)) not in self.calls:
            strides = dict(zip(self.names, key, strict=True))
            call = Call(edges.device.runtime, self.problem, edges.counts, strides, self.settings, capturing)
            self.calls[key] = _Bound(call, [self.names.index(name) for name in call.plan.arrays])
        return self.calls[key]


class _Bound(NamedTuple):
    call: Call
    used: list[int]


def run(
    product: Product,
    wrt: tuple[str, ...],
    inputs: dict[str, Any],
    weights: Weights,
    graph: Graph,
    outs: dict[str, Any],
    stream: Any,
    options: Options | None,
) -> list[Any]:
    """`inputs` and `outs` are by operand."""
    edges: Any
    try:
        edges = graph._resident
        signature = edges.device.signature
        key = (product.text, wrt, weights.source, edges.key, options and options._key, *map(signature, inputs.values()))
        key += (len(inputs), *outs, *map(signature, outs.values()))
        checked = CALLS.get(key)
    except (AttributeError, TypeError):
        key, checked = (), None
    if checked is None:
        own_inputs = {name: adopted(name, array, stream) for name, array in inputs.items()}
        own_outs = {name: adopted(_label(name), array, stream, written=True) for name, array in outs.items()}
        if any(map(is_not, (*own_inputs.values(), *own_outs.values()), (*inputs.values(), *outs.values()))):
            results = run(product, wrt, own_inputs, weights, graph, own_outs, stream, options)
            for given, own in ((inputs, own_inputs), (outs, own_outs)):
                for name in given:
                    hand_back(name, given[name], own[name], stream)
            return [outs.get(name, result) for name, result in zip(weights.wanted(wrt) or "z", results, strict=True)]
        checked = _Checked(product, wrt, inputs, weights, graph, outs, options)
    device = edges.device
    if outs:
        _check_outs(device, inputs if weights.types is None else inputs | {TYPES: adopted(TYPES, weights.types)}, outs)

    with device.active(stream) as queue:
        extras = weights.on_device(device, inputs, (graph.num_edges,), queue.capturing, stream)
        shapes = zip(checked.wanted, checked.shapes, strict=True)
        results = [outs[name] if name in outs else device.empty(shape, checked.dtype) for name, shape in shapes]
        arrays = (*inputs.values(), *results, *extras)
        if queue.capturing:
            MANAGER.hold(queue, arrays)
        addresses = [device.address(array) for array in arrays]
        if checked.in_place and not gcd(*addresses[: len(arrays) - len(extras)]) % checked.itemsize:
            edges.run(checked.in_place.call, queue, [addresses[at] for at in checked.in_place.used])
        elif not graph.num_edges:
            for result in results:
                result.fill(0)
        else:
            views = [device.view(array, name == "matrix") for name, array in zip(checked.names, arrays, strict=True)]
            copies = [view.owner for view, array in zip(views, arrays, strict=True) if view.owner is not array]
            bound = checked.bind(edges, views, queue.capturing)
            edges.run(bound.call, queue, [views[at].address for at in bound.used])
            if key:
                CALLS.put(key, checked, sum(one.call.nbytes for one in list(checked.calls.values())))
            if copies:
                MANAGER.hold(queue, copies)
            else:
                checked.in_place = bound
        if extras:
            weights.outlive(device, queue, extras)
    return results


def _label(operand: str) -> str:
    return _OUTS.get(operand, "out[2]")


def _check_outs(device: Device, inputs: dict[str, Any], outs: dict[str, Any]) -> None:
    given = {_label(name): array for name, array in outs.items()}
    for label, array in given.items():
        if not device.writable(array):
            raise ValueError(f"{label} is read-only; expected a writable array")
        several = array.size and array.ndim == 2 and len(array) > 1
        rows_overlap = several and abs(array.strides[0]) < array.shape[1] * array.itemsize
        whole = label == _label("matrix")
        if rows_overlap or not device.viewable(array, whole):
            raise ValueError(
                f"{label} has strides {array.strides} and address {device.address(array):#x}; "
                f"expected aligned, contiguous rows {'with no gaps' if whole else 'that do not overlap'}"
            )
        for name, other in (inputs | given).items():
            if name != label and device.overlap(array, other):
                raise ValueError(f"{label} overlaps {name} in memory; expected an array of its own")

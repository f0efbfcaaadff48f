"""The fused convolution and its gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._arguments import common_dtype, gradient_names, instance
from ._graph import OWNERS, Graph
from ._lowering import backward_form, forward_form
from ._options import Options, options_or_default
from ._tensor_product import TensorProduct
from .interop import common_device
from .interop.device import Device
from .kernels.form import Form
from .kernels.runtime import execute

_ROWS = {"x": "sender", "y": "edge", "w": "edge", "z": "node"}


def conv(
    tp: TensorProduct,
    x: Any,
    y: Any,
    w: Any,
    graph: Graph,
    *,
    out: Any = None,
    stream: Any = None,
    options: Options | None = None,
) -> Any:
    """z[r] = the sum of tp(x[senders[e]], y[e], w[e]) over the edges e with receivers[e] = r.

    Args:
        tp: the tensor product.
        x: (num_senders, irreps_in1.dim) features.
        y: (num_edges, irreps_in2.dim) edge attributes, usually spherical harmonics.
        w: (num_edges, weight_numel) weights.
        graph: the edges, on the arrays' device.
        out: an array to overwrite with the result. It may not overlap an input.
        stream: a CuPy stream to use in place of the current one.
        options: see `Options`.

    Returns:
        (num_nodes, irreps_out.dim), of the inputs' library, device and dtype.

    >>> import numpy as np
    >>> tp = TensorProduct.channelwise("2x0e", "0e")
    >>> graph = Graph(senders=np.array([0, 1]), receivers=np.array([1, 1]), num_nodes=2)
    >>> conv(tp, np.array([[1.0, 2.0], [10.0, 20.0]]), np.ones((2, 1)), np.ones((2, 2)), graph)
    array([[ 0.,  0.],
           [11., 22.]])
    """
    form = forward_form(instance("tp", tp, TensorProduct)._product)
    outs = {} if out is None else {"z": ("out", out)}
    return _run(tp, form, {"x": x, "y": y, "w": w}, graph, outs, stream, options)["z"]


def conv_vjp(
    tp: TensorProduct,
    x: Any,
    y: Any,
    w: Any,
    graph: Graph,
    dz: Any,
    *,
    wrt: str = "xyw",
    out: tuple[Any, Any, Any] | None = None,
    stream: Any = None,
    options: Options | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients (dx, dy, dw) of sum(dz * conv(tp, x, y, w, graph)).

    Args:
        dz: (num_nodes, irreps_out.dim), the gradient by the result of `conv`.
        wrt: the letters of the gradients to compute. The others come back as None and cost nothing.
        out: (dx, dy, dw), each an array to overwrite, or None.

    The other arguments are those of `conv`.
    """
    names = gradient_names(wrt)
    form = backward_form(instance("tp", tp, TensorProduct)._product, names)
    outs = {}
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 3:
            came = f"{len(out)} items" if isinstance(out, tuple | list) else f"type {type(out).__name__}"
            raise TypeError(f"out has {came}; expected a tuple (dx, dy, dw) of arrays or None")
        outs = {name: (f"out[{n}]", out[n]) for n, name in enumerate("xyw") if out[n] is not None}
    for name, (label, _) in outs.items():
        if name not in names:
            raise ValueError(f"{label} is given; expected None, as wrt is {wrt!r} and lacks {name!r}")
    results = _run(tp, form, {"x": x, "y": y, "w": w, "dz": dz}, graph, outs, stream, options)
    return results.get("x"), results.get("y"), results.get("w")


def _run(
    tp: TensorProduct,
    form: Form,
    inputs: Mapping[str, Any],
    graph: Graph,
    outs: Mapping[str, tuple[str, Any]],
    stream: Any,
    options: Options | None,
) -> dict[str, Any]:
    """Check everything, then compute. `outs` maps an operand to the name and value of its `out` argument."""
    counts = instance("graph", graph, Graph)._counts
    threads = options_or_default(options).threads
    arguments = {**inputs, **dict(outs.values())}
    device = common_device(arguments)
    if graph._device != device:
        raise TypeError(f"graph was built from {graph._device}; expected {device}, as x is: use graph.to(like=x)")
    dtype = common_dtype(arguments)
    shapes = {operand.name: (counts[operand.index], operand.width) for operand in form.operands}
    for operand, (label, array) in (*((name, (name, array)) for name, array in inputs.items()), *outs.items()):
        if array.shape != shapes[operand]:
            kind = operand[-1]
            raise ValueError(
                f"{label} has shape {array.shape}; expected {shapes[operand]}: "
                f"one row per {_ROWS[kind]}, {tp._product.widths[kind][1]} wide"
            )
    for label, array in outs.values():
        _check_out(device, label, array, arguments)

    with device.active(stream):
        results = {name: outs[name][1] if name in outs else device.empty(shapes[name], dtype) for name in form.wanted}
        if graph.num_edges == 0:
            for result in results.values():
                result.fill(0)
            return results
        device.wait(graph._built)
        execute(
            device.runtime,
            form,
            dtype.itemsize,
            inputs={name: device.view(inputs[name]) for name in form.inputs},
            outputs={name: device.view(result) for name, result in results.items()},
            owners=OWNERS,
            lookups=graph._lookups,
            counts=counts,
            allocate=device.allocate,
            threads=threads,
        )
    return results


def _check_out(device: Device, label: str, array: Any, arguments: Mapping[str, Any]) -> None:
    if not device.writable(array):
        raise ValueError(f"{label} is read-only; expected a writable array")
    rows_overlap = array.size and len(array) > 1 and abs(array.strides[0]) < array.shape[1] * array.itemsize
    if rows_overlap or not device.viewable(array):
        raise ValueError(f"{label} has strides {array.strides}; expected aligned, contiguous rows that do not overlap")
    for name, other in arguments.items():
        if name != label and device.overlap(array, other):
            raise ValueError(f"{label} overlaps {name} in memory; expected an array of its own")

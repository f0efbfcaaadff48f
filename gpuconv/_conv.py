"""The fused convolution and its gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._arguments import gradient_names, instance
from ._calls import eager, traced
from ._graph.graph import Graph
from ._options import Options
from ._product.tensor_product import TensorProduct
from ._product.weights import Weights, unpack
from ._radial.radial import Radial
from .interop import framework_of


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
        w: (num_edges, weight_numel) weights, or (weight_numel,) if they are shared, or None if there are none.
            A `Radial`, or a `RadialTable` called on the lengths, stands for them without their being stored.
        graph: the edges, on the arrays' device.
        out: an array to overwrite with the result. It may not overlap an input. Not for torch or jax.
        stream: a CuPy stream to use in place of the current one.
        options: see `Options`.

    Returns:
        (num_nodes, irreps_out.dim), of the inputs' library, device and dtype. A torch or jax result can be
        differentiated to any order.

    >>> import numpy as np
    >>> tp = TensorProduct.channelwise("2x0e", "0e")
    >>> graph = Graph(senders=np.array([0, 1]), receivers=np.array([1, 1]), num_nodes=2)
    >>> conv(tp, np.array([[1.0, 2.0], [10.0, 20.0]]), np.ones((2, 1)), np.ones((2, 2)), graph)
    array([[ 0.,  0.],
           [11., 22.]])
    """
    return _run(tp, (), x, y, w, (), graph, None if out is None else (out,), stream, options)[0]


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
        out: (dx, dy, dw), each an array to overwrite, or None. For a Radial, dw is a Radial of such arrays.

    The other arguments are those of `conv`. For a Radial, dw is a Radial of the gradients by `hidden` and
    `matrix`. For a table, it is the derivative by each edge's length.
    """
    names = gradient_names(wrt)
    outs = None
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 3:
            came = f"{len(out)} items" if isinstance(out, tuple | list) else f"type {type(out).__name__}"
            raise TypeError(f"out has {came}; expected a tuple (dx, dy, dw) of arrays or None")
        for at, name in enumerate("xyw"):
            if out[at] is not None and name not in names:
                raise ValueError(f"out[{at}] is given; expected None, as wrt is {wrt!r} and lacks {name!r}")
        outs = tuple(out["xyw".index(name)] for name in names)
    results = _run(tp, names, x, y, w, (dz,), graph, outs, stream, options)
    dx = results.pop(0) if "x" in names else None
    dy = results.pop(0) if "y" in names else None
    if results and isinstance(w, Radial):
        return dx, dy, Radial(*results, types=w.types)
    return dx, dy, results.pop() if results else None


def _run(
    tp: TensorProduct,
    wrt: tuple[str, ...],
    x: Any,
    y: Any,
    w: Any,
    dz: tuple[Any, ...],
    graph: Graph,
    outs: tuple[Any, ...] | None,
    stream: Any,
    options: Options | None,
) -> list[Any]:
    """`outs` has an entry for each of `wrt`, or for z."""
    product = instance("tp", tp, TensorProduct)._product
    weights = unpack(product, w)
    inputs = {"x": x, "y": y, **weights.arrays}
    given = {} if outs is None else _named_outs(wrt, outs, weights)
    if dz:
        inputs["dz"], wrt = dz[0], wrt[:-1] if w is None and "w" in wrt else wrt
        if not wrt:
            return []
    framework = None if type(x) is np.ndarray else framework_of(x)
    if framework is None:
        return eager.run(product, wrt, inputs, weights, graph, given, stream, options)
    if stream is not None:
        raise TypeError(f"stream is given; expected None, as calls run on the stream that {framework.NAME} is using")
    if given:
        raise TypeError(f"out is given; expected None, as {framework.NAME} allocates the results")
    return traced.convolve(framework, product, wrt, inputs, weights, instance("graph", graph, Graph), options)


def _named_outs(wrt: tuple[str, ...], outs: tuple[Any, ...], weights: Weights) -> dict[str, Any]:
    named = {letter: out for letter, out in zip(wrt or "z", outs, strict=True) if out is not None}
    if "w" in named and "matrix" in weights.arrays:
        radial = instance("out[2]", named.pop("w"), Radial)
        named |= {"hidden": radial.hidden, "matrix": radial.matrix}
    elif "w" in named and weights.arrays:
        named[next(iter(weights.arrays))] = named.pop("w")
    elif "w" in named:
        raise ValueError("out[2] is given; expected None, as w is")
    return named

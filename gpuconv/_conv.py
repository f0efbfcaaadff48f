"""The fused convolution and its gradients."""

from __future__ import annotations

from typing import Any

from ._arguments import gradient_names
from ._dispatch import run
from ._graph import Graph
from ._options import Options
from ._tensor_product import TensorProduct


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
    return run(tp, (), (x, y, w), graph, () if out is None else (out,), stream, options)[0]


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
    outs: tuple[Any, ...] = ()
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 3:
            came = f"{len(out)} items" if isinstance(out, tuple | list) else f"type {type(out).__name__}"
            raise TypeError(f"out has {came}; expected a tuple (dx, dy, dw) of arrays or None")
        for at, name in enumerate("xyw"):
            if out[at] is not None and name not in names:
                raise ValueError(f"out[{at}] is given; expected None, as wrt is {wrt!r} and lacks {name!r}")
        outs = tuple(out["xyw".index(name)] for name in names)
    results = run(tp, names, (x, y, w, dz), graph, outs, stream, options)
    dx = results.pop(0) if "x" in names else None
    dy = results.pop(0) if "y" in names else None
    return dx, dy, results.pop() if results else None

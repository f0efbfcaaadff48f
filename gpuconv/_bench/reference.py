"""Compares a convolution's results with the plain NumPy evaluator, path by path."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import TensorProduct
from ..kernels.form.evaluate import evaluate
from ..kernels.form.form import EDGE, RECEIVER, SENDER, Operand

TOLERANCES = {"float32": 2e-6, "float64": 1e-12}


class Reference:
    """The right z, dx, dy and dw on some rows: those of `nodes`, and of every edge that touches one.

    With shared weights `nodes` must be all of them, because dw sums over every edge.
    """

    def __init__(
        self,
        tp: TensorProduct,
        inputs: Mapping[str, NDArray[Any]],
        senders: NDArray[Any],
        receivers: NDArray[Any],
        nodes: NDArray[Any],
    ) -> None:
        edges = np.flatnonzero(np.isin(senders, nodes) | np.isin(receivers, nodes))
        touched = np.unique(np.concatenate([nodes, senders[edges], receivers[edges]]))
        values = {
            name: array[edges if name in ("y", "w") else touched] for name, array in inputs.items() if array.ndim > 1
        }
        values |= {"w": inputs["w"][None]} if tp.shared_weights else {}
        indices = {
            SENDER: np.searchsorted(touched, senders[edges]),
            RECEIVER: np.searchsorted(touched, receivers[edges]),
        }
        counts = {SENDER: len(touched), RECEIVER: len(touched), EDGE: len(edges)}
        self._form = tp._product.convolution().form()
        results = evaluate(self._form, values, indices, counts)
        results |= evaluate(tp._product.convolution(("x", "y", "w")).form(), values, indices, counts)
        self.rows = {
            "z": nodes,
            "x": nodes,
            "y": edges,
            "w": np.arange(tp.weight_numel) if tp.shared_weights else edges,
        }
        self.expected = results | {name: results[name][np.searchsorted(touched, nodes)] for name in "zx"}

    def error(self, results: Mapping[str, NDArray[Any]]) -> float:
        """The worst error of any segment, over that segment's largest value. `results` hold `rows` only."""
        return max(_worst(self._form[name], np.atleast_2d(rows), self.expected[name]) for name, rows in results.items())


def _worst(operand: Operand, result: NDArray[Any], expected: NDArray[Any]) -> float:
    if result.shape != expected.shape:
        return np.inf
    segments = (slice(*ends) for ends in pairwise(operand.offsets))
    return max((relative_error(result[:, columns], expected[:, columns]) for columns in segments), default=0.0)


def relative_error(result: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest error over the largest expected value. It is infinite in place of NaN, which max() would drop."""
    if result.shape != expected.shape or not (np.isfinite(result).all() and np.isfinite(expected).all()):
        return np.inf
    error, size = (float(np.abs(array).max(initial=0)) for array in (result - expected, expected))
    return error / size if size else np.inf if error else 0.0


def random_inputs(tp: TensorProduct, nodes: int, edges: int, dtype: str) -> dict[str, NDArray[Any]]:
    """Seeded x, y, w and dz."""
    random = np.random.default_rng(0)
    shapes = {
        "x": (nodes, tp.irreps_in1.dim),
        "y": (edges, tp.irreps_in2.dim),
        "w": (tp.weight_numel,) if tp.shared_weights else (edges, tp.weight_numel),
        "dz": (nodes, tp.irreps_out.dim),
    }
    return {name: random.standard_normal(shape, dtype=np.dtype(dtype)) for name, shape in shapes.items()}

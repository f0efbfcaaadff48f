"""OpenEquivariance's products and convolutions on jax arrays."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._immutable import check_format
from ..interop import jax as adapter
from ..interop import type_name
from ._base import DERIVED, Convolution, Product, transposed
from ._problem import TPProblem

_FORMAT = 1


class _Static(Product):
    """Equal if they compute the same, so that a model that holds one as a static field compiles only once."""

    def _key(self) -> tuple[Any, ...]:
        return (self._tp,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and type(other) is type(self) and other._key() == self._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in DERIVED} | {"_format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        check_format(self, vars(self).pop("_format"), _FORMAT)
        self._derive()


class TensorProduct(_Static):
    """The product of each row of its inputs."""

    def __init__(self, problem: TPProblem) -> None:
        self._adopt("problem", problem)

    def forward(self, X: Any, Y: Any, W: Any) -> jax.Array:
        """(batch, irreps_out.dim), from X, (batch, irreps_in1.dim), and Y, (batch, irreps_in2.dim).

        W is in OpenEquivariance's order, and is (weight_numel,) if shared and otherwise (batch, weight_numel).
        """
        X, Y, W = _arrays(X=X, Y=Y, W=W)
        result: jax.Array = self._tp(X, Y, self._weights(W))
        return result

    def __call__(self, X: Any, Y: Any, W: Any) -> jax.Array:
        return self.forward(X, Y, W)


class TensorProductConv(_Static, Convolution):
    """The product on each edge of a graph, summed into its nodes.

    Args:
        config: the product.
        deterministic: if False, CUDA kernels may add atomically. Edges may be in any order either way.
        kahan: compute in float64, and round once. It needs `deterministic`, and `jax_enable_x64`.
        requires_jvp: has no effect, as every derivative is there.
    """

    def __init__(
        self, config: TPProblem, deterministic: bool = False, kahan: bool = False, requires_jvp: bool = True
    ) -> None:
        self._adopt("config", config)
        self._choose(deterministic, kahan)

    def forward(self, X: Any, Y: Any, W: Any, rows: Any, cols: Any, sender_perm: Any = None) -> jax.Array:
        """Z[i] = the sum of the products of X[cols[e]], Y[e] and W[e] over the edges e with rows[e] = i.

        W is in OpenEquivariance's order, and is (weight_numel,) if shared. `sender_perm` is not read.
        An edge with an index out of range is padding: it adds nothing and has zero gradient.
        """
        if self.kahan and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
            raise ValueError("jax_enable_x64 is False; expected True, as kahan is True and sums in float64")
        X, Y, W, rows, cols = _arrays(X=X, Y=Y, W=W, rows=rows, cols=cols)
        result: jax.Array = self._convolve(adapter, X, Y, W, rows, cols, check=False)
        return result

    def __call__(self, X: Any, Y: Any, W: Any, rows: Any, cols: Any, sender_perm: Any = None) -> jax.Array:
        return self.forward(X, Y, W, rows, cols, sender_perm)

    def _key(self) -> tuple[Any, ...]:
        return self._tp, self.deterministic, self.kahan


def transpose_irreps(array: Any, irreps: object, src_layout: str, dst_layout: str) -> jax.Array:
    """A copy of `array`, (..., irreps.dim), in another layout: "mul_ir" or "ir_mul"."""
    result: jax.Array = transposed(_arrays(array=array)[0], irreps, src_layout, dst_layout)
    return result


def _arrays(**arrays: Any) -> list[jax.Array]:
    """Like any of jax's primitives, OpenEquivariance's take NumPy arrays too."""
    for name, array in arrays.items():
        if not isinstance(array, jax.Array | np.ndarray):
            raise TypeError(f"{name} has type {type_name(array)}; expected a jax or NumPy array")
    return [jnp.asarray(array) for array in arrays.values()]

"""The shapes that a product's arrays have to have, and the errors for others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ._lowering import Product

_ROWS = {"x": "sender", "y": "edge", "w": "edge", "z": "node"}


def convolution_shapes(product: Product, graph: Any) -> dict[str, tuple[Any, ...]]:
    rows = {"x": graph.num_senders, "y": graph.num_edges, "w": graph.num_edges, "z": graph.num_nodes}
    return {operand: (count, product.widths[operand][0]) for operand, count in rows.items()}


def wrong_shape(product: Product, name: str, operand: str, shape: Sequence[Any], right: Sequence[Any]) -> ValueError:
    return ValueError(
        f"{name} has shape {tuple(shape)}; expected {tuple(right)}: "
        f"one row per {_ROWS[operand]}, {product.widths[operand][1]} wide"
    )


def leading_shape(product: Product, arrays: Mapping[str, Any], namespace: Any) -> tuple[Any, ...]:
    """What the leading axes of a product with no graph broadcast to."""
    for name, array in arrays.items():
        width, known_as = product.widths[name]
        if tuple(array.shape[-1:]) != (width,):
            raise ValueError(f"{name} has shape {tuple(array.shape)}; expected (..., {width}): {known_as} wide")
    try:
        return tuple(namespace.broadcast_shapes(*[tuple(array.shape[:-1]) for array in arrays.values()]))
    except (ValueError, RuntimeError):
        raise ValueError(f"{shapes_of(arrays)}; expected leading axes that broadcast") from None


def shapes_of(arrays: Mapping[str, Any]) -> str:
    x, y, w = (tuple(array.shape) for array in arrays.values())
    return f"x, y and w have shapes {x}, {y} and {w}"

"""The shapes that a product's arrays have to have, and the errors for others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .lowering import Product, Source

_ROWS = {"x": "sender", "z": "node"}


def is_shared(product: Product, operand: str) -> bool:
    return operand == "matrix" or (operand == "w" and product.shared)


def _trailing(product: Product, source: Source, operand: str) -> tuple[int, ...]:
    """An operand's shape, less the axes of its rows."""
    hidden, width = source.hidden or 0, product.widths["w"][0]
    if operand == "matrix":
        return (source.types, hidden, width) if source.types else (hidden, width)
    return () if operand == "lengths" else (hidden,) if operand == "hidden" else (product.widths[operand][0],)


def convolution_shapes(product: Product, source: Source, graph: Any) -> dict[str, tuple[Any, ...]]:
    rows = {"x": graph.num_senders, "z": graph.num_nodes}
    shapes = {operand: _trailing(product, source, operand) for operand in ("x", "y", "z", *source.variables)}
    return {
        o: shape if is_shared(product, o) else (rows.get(o, graph.num_edges), *shape) for o, shape in shapes.items()
    }


def _width(product: Product, operand: str) -> str:
    return "as wide as matrix has rows" if operand == "hidden" else f"{product.widths[operand][1]} wide"


def wrong_shape(product: Product, name: str, operand: str, shape: Sequence[Any], right: Sequence[Any]) -> ValueError:
    if is_shared(product, operand):
        reason = "that of matrix" if operand == "matrix" else "one vector of weight_numel, as tp has shared_weights"
    elif operand == "lengths":
        reason = "one for each edge"
    else:
        reason = f"one row per {_ROWS.get(operand, 'edge')}, {_width(product, operand)}"
    return ValueError(f"{name} has shape {tuple(shape)}; expected {tuple(right)}: {reason}")


def leading_shape(product: Product, source: Source, arrays: Mapping[str, Any], namespace: Any) -> tuple[Any, ...]:
    """What the leading axes of a product with no graph broadcast to."""
    leading = []
    for name, array in arrays.items():
        right, shape = _trailing(product, source, name), tuple(array.shape)
        if is_shared(product, name) and shape != right:
            raise wrong_shape(product, name, name, shape, right)
        if right and shape[-len(right) :] != right:
            raise ValueError(f"{name} has shape {shape}; expected (..., {right[0]}): {_width(product, name)}")
        leading.append(shape[: len(shape) - len(right)])
    try:
        return tuple(namespace.broadcast_shapes(*leading))
    except (ValueError, RuntimeError):
        raise ValueError(f"{shapes_of(arrays)}; expected leading axes that broadcast") from None


def shapes_of(arrays: Mapping[str, Any]) -> str:
    def listed(items: list[str]) -> str:
        return f"{', '.join(items[:-1])} and {items[-1]}"

    return f"{listed(list(arrays))} have shapes {listed([str(tuple(array.shape)) for array in arrays.values()])}"

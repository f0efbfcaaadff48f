"""The primitive that sorts a graph's edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...kernels.walk import packed_shapes
from . import internals, lowering


def sort(owners: Sequence[str], indices: Sequence[Any], counts: Sequence[Any]) -> list[Any]:
    """The indices have one shape: batch axes, then edges."""
    return list(PRIMITIVE.bind(*internals.varying_alike(indices), owners=tuple(owners), counts=tuple(counts)))


def _shapes(index: Any, counts: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(*index.shape[:-1], *shape) for shape in packed_shapes(counts, index.shape[-1])]


def _types(*indices: Any, owners: Sequence[str], counts: Sequence[Any]) -> list[Any]:
    return [internals.result_type(indices[0], shape, np.int32) for shape in _shapes(indices[0], counts)]


def _lower(platform: str, *indices: Any, owners: Sequence[str], counts: Sequence[Any]) -> list[Any]:
    return lowering.sort(platform, owners, indices, _shapes(indices[0], counts))


def _jvp(
    indices: Sequence[Any], tangents: Sequence[Any], *, owners: Sequence[str], counts: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    results = sort(owners, indices, counts)
    return results, [internals.zero_tangent(result) for result in results]


def _batch(
    indices: Sequence[Any], axes: Sequence[Any], *, owners: Sequence[str], counts: Sequence[Any]
) -> tuple[list[Any], list[int]]:
    fronted = [
        index if axis is None else jnp.moveaxis(index, axis, 0) for index, axis in zip(indices, axes, strict=True)
    ]
    shape = max((index.shape for index in fronted), key=len)
    results = sort(owners, [jnp.broadcast_to(index, shape) for index in fronted], counts)
    return results, [0] * len(results)


PRIMITIVE = internals.primitive("gpuconv_sort", types=_types, lower=_lower, batch=_batch, jvp=_jvp)

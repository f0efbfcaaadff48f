"""The primitive that sorts a graph's edges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...kernels.form.csr import MAX_COUNT, packed_shapes
from . import internals, lowering, sharding
from .sharding import Partitioning


def sort(owners: Sequence[str], indices: Sequence[Any], counts: Sequence[Any]) -> list[Any]:
    """The CSR arrays. All the indices have the same shape: batch axes, then edges."""
    indices = internals.varying_alike(indices)
    partitioning = sharding.partitioning_of(indices, _signature(indices)) if sharding.is_explicit(indices) else None
    return list(PRIMITIVE.bind(*indices, owners=tuple(owners), counts=tuple(counts), partitioning=partitioning))


@jax.jit
def narrowed(indices: Sequence[Any]) -> list[Any]:
    """Unsorted copies in int32, which can be sharded along the edges. An index that was out of range stays so."""
    # With float64 off, int64 indices would wrap before they are clipped.
    with jax.enable_x64(True):
        return [jnp.clip(index, -1, MAX_COUNT).astype(np.int32) for index in indices]


def lowered(platform: str, owners: Sequence[str], indices: Sequence[Any], counts: Sequence[Any]) -> list[Any]:
    return lowering.sort(platform, owners, indices, _shapes(indices[0], counts))


def _signature(indices: Sequence[Any]) -> sharding.Signature:
    rows = (*sharding.batch_labels(indices[0].shape[:-1]), None)
    return sharding.Signature((rows,) * len(indices), (*(rows,) * len(indices), (*rows, None)))


def _shapes(index: Any, counts: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(*index.shape[:-1], *shape) for shape in packed_shapes(counts, index.shape[-1])]


def _types(*indices: Any, owners: Sequence[str], counts: Sequence[Any], partitioning: Partitioning | None) -> list[Any]:
    types = [internals.result_type(indices[0], shape, np.int32) for shape in _shapes(indices[0], counts)]
    return sharding.typed(types, _signature(indices), partitioning) if partitioning else types


def _lower(
    target: internals.LoweringTarget,
    *indices: Any,
    owners: Sequence[str],
    counts: Sequence[Any],
    partitioning: Partitioning | None,
) -> list[Any]:
    def local(_: Mapping[str, int], *own: Any) -> list[Any]:
        return lowered(target.platform, owners, own, counts)

    return sharding.lower(target, partitioning, local, repr(owners), _signature(indices), indices)


def _jvp(
    indices: Sequence[Any], tangents: Sequence[Any], *, owners: Sequence[str], counts: Sequence[Any], **_: Any
) -> tuple[list[Any], list[Any]]:
    results = sort(owners, indices, counts)
    return results, [internals.zero_tangent(result) for result in results]


def _batch(
    indices: Sequence[Any], axes: Sequence[Any], *, owners: Sequence[str], counts: Sequence[Any], **_: Any
) -> tuple[list[Any], list[int]]:
    fronted = [
        index if axis is None else jnp.moveaxis(index, axis, 0) for index, axis in zip(indices, axes, strict=True)
    ]
    results = sort(owners, jnp.broadcast_arrays(*fronted), counts)
    return results, [0] * len(results)


PRIMITIVE = internals.primitive("gpuconv_sort", types=_types, lower=_lower, batch=_batch, jvp=_jvp)

"""Recovers a mesh from the shardings that XLA passes to a partitioning callback, which lack the user's own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def recovered(arrays: Sequence[Any]) -> tuple[Mesh, list[Any]]:
    """A mesh on which the arrays' shardings can be written, and their specs."""
    devices = np.array(arrays[0].sharding._device_assignment)
    for shape in _factorisations(len(devices)):
        mesh = Mesh(devices.reshape(shape), tuple(f"axis{at}" for at in range(len(shape))))
        specs = [_spec_on(mesh, array) for array in arrays]
        if all(
            NamedSharding(mesh, spec).is_equivalent_to(array.sharding, array.ndim)
            for array, spec in zip(arrays, specs, strict=True)
        ):
            return mesh, specs
    raise ValueError(f"the arrays have {[array.sharding for array in arrays]}; expected shardings on one mesh")


def _factorisations(number: int) -> Iterator[tuple[int, ...]]:
    """Its prime factors, in every order."""
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _factorisations(number // factor))


def _spec_on(mesh: Mesh, array: Any) -> Any:
    """The array's spec, read off from how far a shard moves for one step along each axis of the mesh."""
    shards = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    entries: list[list[tuple[int, str]]] = [[] for _ in range(array.ndim)]
    for name, step in zip(mesh.axis_names, np.eye(len(mesh.axis_names), dtype=int), strict=True):
        moves = [piece.start or 0 for piece in shards[mesh.devices[tuple(step)]]]
        if any(moves):
            entries[int(np.argmax(moves))].append((-max(moves), name))
    return PartitionSpec(*(tuple(name for _, name in sorted(entry)) or None for entry in entries))  # type: ignore[no-untyped-call]

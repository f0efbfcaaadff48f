"""Moves weights between e3nn's order and the one that OpenEquivariance's kernels read.

Both have the paths one after another. e3nn lays a path out as [u][v][w], where "uvu" has one w. OpenEquivariance cuts
each axis into blocks of 32 and a shorter last one, and lays it out as [u block][v block][w block][v][u][w].

Weights are only sliced and transposed, so there is no table of indices to keep on a device.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..interop import adopted, device_of, framework_of
from ._problem import Instruction

BLOCK = 32
"""The width of a warp on NVIDIA's GPUs."""

Runs = tuple[tuple[int, int, int], ...]
"""Each path's (u, v, w). Neighbours whose order is the same in both libraries are one run of (count, 1, 1)."""


def runs_of(instructions: Sequence[Instruction]) -> Runs:
    runs: list[tuple[int, int, int]] = []
    for path in instructions:
        if not (path.has_weight and (count := math.prod(path.path_shape))):
            continue
        # OpenEquivariance has no other modes, and so no order for them.
        u, v, w = (*path.path_shape, 1)[:3] if path.connection_mode in ("uvu", "uvw") else (count, 1, 1)
        if min(u, v) > 1 or (max(u, v) > 1 and w > BLOCK):
            runs.append((u, v, w))
        else:
            runs.append((count + runs.pop()[0] if runs and runs[-1][1:] == (1, 1) else count, 1, 1))
    return tuple(runs)


def differs(runs: Runs) -> bool:
    return len([v for _, v, w in runs if v * w > 1]) > 0


def reordered(name: str, weights: Any, runs: Runs, to_e3nn: bool) -> Any:
    """A copy of argument `name`, (..., weight_numel), in the other order."""
    if framework := framework_of(weights):
        return _reordered(framework.namespace, name, weights, runs, to_e3nn)
    weights = adopted(name, weights)
    device = device_of(name, weights)
    with device.active():
        return _reordered(device.namespace, name, weights, runs, to_e3nn)


def _reordered(xp: Any, name: str, weights: Any, runs: Runs, to_e3nn: bool) -> Any:
    # torch.compile may have made a symbol of any int, and `index` pins it to its value.
    shapes = [(operator.index(u), operator.index(v), operator.index(w)) for u, v, w in runs]
    counts = [u * v * w for u, v, w in shapes]
    if tuple(weights.shape[-1:]) != (sum(counts),):
        raise ValueError(f"{name} has shape {tuple(weights.shape)}; expected (..., {sum(counts)}): weight_numel wide")
    pieces = [
        piece if v * w == 1 else _path(xp, piece, u, v, w, to_e3nn)
        for piece, (u, v, w) in zip(_split(weights, counts), shapes, strict=True)
    ]
    return xp.concatenate(pieces or [weights], axis=-1)


def _path(xp: Any, weights: Any, u: int, v: int, w: int, to_e3nn: bool) -> Any:
    def u_block(block: Any, rows: int) -> Any:
        block = block if to_e3nn else _swapped(block, rows, v, w)
        if w > BLOCK:
            block = _by_block(xp, block, v, rows * w, lambda part, count: _w_blocks(xp, part, count * rows, w, to_e3nn))
        return _swapped(block, v, rows, w) if to_e3nn else block

    return _by_block(xp, weights, u, v * w, u_block)


def _by_block(xp: Any, array: Any, length: int, width: int, function: Callable[[Any, int], Any]) -> Any:
    """For [length][width], `function(block, its length)` of each block. All whole blocks go in one call."""
    kinds = [(count, size) for count, size in ((length // BLOCK, BLOCK), (1, length % BLOCK)) if count * size]
    parts = [
        _flattened(function(_unflattened(part, count, size * width), size), 2)
        for part, (count, size) in zip(_split(array, [n * size * width for n, size in kinds]), kinds, strict=True)
    ]
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)


def _w_blocks(xp: Any, array: Any, rows: int, w: int, to_e3nn: bool) -> Any:
    """[rows][w] as [w block][rows][w], or the reverse."""
    count, rest = w // BLOCK, w % BLOCK
    if to_e3nn:
        whole, last = _split(array, [rows * count * BLOCK, rows * rest])
        whole = _unflattened(_swapped(whole, count, rows, BLOCK), rows, count * BLOCK)
        return _flattened(xp.concatenate([whole, _unflattened(last, rows, rest)], axis=-1), 2)
    whole, last = _split(_unflattened(array, rows, w), [count * BLOCK, rest])
    return xp.concatenate([_swapped(_flattened(whole, 2), rows, count, BLOCK), _flattened(last, 2)], axis=-1)


def _swapped(array: Any, first: int, second: int, width: int) -> Any:
    """[first][second][width] as [second][first][width]."""
    return _flattened(_unflattened(array, first, second, width).swapaxes(-3, -2), 3)


def _unflattened(array: Any, *shape: int) -> Any:
    return array.reshape((*array.shape[:-1], *shape))


def _flattened(array: Any, axes: int) -> Any:
    return array.reshape((*array.shape[:-axes], math.prod(array.shape[-axes:])))


def _split(array: Any, counts: list[int]) -> Sequence[Any]:
    # In torch, the gradient of each slice would be an array of the whole size.
    if counts and hasattr(array, "split_with_sizes"):
        return list(array.split_with_sizes(counts, -1))
    return [array[..., sum(counts[:at]) : sum(counts[: at + 1])] for at in range(len(counts))]

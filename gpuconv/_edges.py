"""Edges from the forms in which other libraries hold them, and from the positions of atoms."""

from __future__ import annotations

import importlib
import math
import reprlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arguments import choice, common_dtype, flag, real
from .interop import adopted, device_of, framework_of, type_name
from .kernels.walk import MAX_COUNT


class Edges(NamedTuple):
    """Sorted by receiver. `shifts` count lattice vectors, in the dtype of the positions."""

    senders: Any
    receivers: Any
    shifts: Any
    vectors: Any


def of_edge_index(edge_index: Any, flow: str) -> dict[str, Any]:
    sender = choice("flow", flow, ("source_to_target", "target_to_source")) == "target_to_source"
    if not framework_of(edge_index):
        device_of("edge_index", edge_index := adopted("edge_index", edge_index))
    if len(edge_index.shape) != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index has shape {tuple(edge_index.shape)}; expected (2, num_edges)")
    return {"senders": edge_index[int(sender)], "receivers": edge_index[1 - sender]}


def of_sparse(matrix: Any) -> dict[str, Any]:
    if not hasattr(matrix, "tocoo"):
        raise TypeError(f"matrix has type {type_name(matrix)}; expected a SciPy sparse matrix or array")
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix has shape {matrix.shape}; expected (num_nodes, num_senders)")
    entries = matrix.tocoo()
    return {
        "senders": entries.col,
        "receivers": entries.row,
        "num_nodes": matrix.shape[0],
        "num_senders": matrix.shape[1],
    }


def of_positions(positions: Any, cutoff: float, cell: Any, periodic: Any) -> Edges:
    framework = framework_of(positions)
    positions = positions if framework else adopted("positions", positions)
    device = None if framework else device_of("positions", positions)
    dtype = common_dtype({"positions": positions}, framework)
    if len(positions.shape) != 2 or positions.shape[1] != 3:
        raise ValueError(f"positions has shape {tuple(positions.shape)}; expected (num_nodes, 3)")

    def moved(array: NDArray[Any], dtype: str | None = None) -> Any:
        if framework:
            own = framework.from_host(array, positions)
            return framework.astype(own, dtype) if dtype else own
        assert device
        with device.active():
            return device.from_host(array.astype(positions.dtype) if dtype else array)

    lattice = np.zeros((3, 3)) if cell is None else _on_host("cell", cell)
    flags = _flags(cell is not None if periodic is None else periodic)
    receivers, senders, shifts = neighbours(_on_host("positions", positions), real("cutoff", cutoff), lattice, flags)
    senders, receivers, shifts = moved(senders), moved(receivers), moved(shifts, dtype)
    own_cell = framework.astype(cell, dtype) if framework and framework_of(cell) is framework else moved(lattice, dtype)
    # Not a matrix product, which a GPU may round to 10 bits.
    offsets = sum(shifts[:, axis : axis + 1] * own_cell[axis] for axis in range(3))
    return Edges(senders, receivers, shifts, positions[senders] - positions[receivers] + offsets)


def _on_host(name: str, array: Any) -> NDArray[np.float64]:
    if framework := framework_of(array):
        if not framework.concrete(array):
            raise TypeError(f"{name} is being traced; expected values that can be read: find the edges beforehand")
        array = framework.to_host(framework.astype(array, "float64"))
    elif hasattr(array, "get"):
        array = device_of(name, array).to_host(array)
    try:
        return np.array(array, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {reprlib.repr(array)}; expected an array of numbers") from None


def _flags(periodic: Any) -> list[bool]:
    flags = periodic.tolist() if hasattr(periodic, "tolist") else periodic
    flags = flags if isinstance(flags, list | tuple) else [flags] * 3
    if len(flags) != 3:
        raise ValueError(f"periodic is {reprlib.repr(periodic)}; expected one flag or three")
    return [flag("periodic", one) for one in flags]


def neighbours(
    positions: NDArray[np.float64], cutoff: float, cell: NDArray[np.float64], periodic: list[bool]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Receivers, senders and shifts, sorted in that order."""
    if not cutoff > 0:
        raise ValueError(f"cutoff is {cutoff}; expected more than 0")
    if cell.shape != (3, 3):
        raise ValueError(f"cell has shape {cell.shape}; expected (3, 3)")
    for name, array in (("positions", positions), ("cell", cell)):
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity; expected finite numbers")
    repeated = cell[periodic]
    if len(repeated) and np.linalg.matrix_rank(repeated) < len(repeated):
        raise ValueError(f"cell is {cell.tolist()}; expected independent vectors along the periodic axes, {periodic}")
    ball = (1, 2, math.pi, 4 * math.pi / 3)[len(repeated)] * cutoff ** len(repeated)
    images = ball / math.sqrt(np.linalg.det(repeated @ repeated.T))
    if (estimate := images * len(positions) ** (2 if all(periodic) else 1)) > MAX_COUNT:
        raise ValueError(f"cutoff {cutoff} gives some {estimate:.1e} edges in this cell; expected at most {MAX_COUNT}")
    try:
        vesin = importlib.import_module("vesin")
    except ImportError as error:
        raise RuntimeError("finding neighbours needs vesin: install gpuconv with its structures extra") from error
    if not len(positions):
        return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 3))
    # vesin wants a whole cell, whatever is periodic.
    box = cell.copy()
    box[np.logical_not(periodic)] = np.linalg.svd(cell * np.array(periodic)[:, None])[2][len(repeated) :]
    receivers, senders, shifts = vesin.NeighborList(cutoff=cutoff, full_list=True).compute(
        positions, box, periodic, "ijS"
    )
    order = np.lexsort((*shifts.T, senders, receivers))
    return receivers[order].astype(np.int64), senders[order].astype(np.int64), shifts[order].astype(np.float64)

"""Edges from the forms in which other libraries hold them, and from the positions of atoms."""

from __future__ import annotations

import reprlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import choice, common_dtype, dtype_name, flag, real
from ..interop import adopted, device_of, framework_of, type_name
from .neighbours import neighbours

# Each dtype holds every integer up to this.
_WHOLE_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}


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

    places, (lattice, flags) = _on_host("positions", positions), cell_on_host(cell, periodic)
    receivers, senders, shifts, vectors = neighbours(places, real("cutoff", cutoff), lattice, flags)
    if (most := shifts.max(initial=0)) > _WHOLE_UP_TO[dtype]:
        raise ValueError(
            f"positions and cell give a shift of {most:.0f} cells; expected at most {_WHOLE_UP_TO[dtype]}, which "
            f"{dtype} holds exactly: use a wider dtype, wrap the positions, or reduce the cell"
        )
    senders, receivers, shifts, vectors = moved(senders), moved(receivers), moved(shifts, dtype), moved(vectors, dtype)
    # In the arrays' own dtype, positions far from the origin would cancel and lose digits. So the vectors' values come
    # from the host, and their gradients from terms that are added to them and are exactly zero.
    if framework:
        zeros = positions - moved(places, dtype)
        vectors = vectors + (zeros[senders] - zeros[receivers])
        if framework_of(cell) is framework:
            zeros = framework.astype(cell - moved(lattice, dtype_name(framework, cell)), dtype)
            vectors = vectors + sum(shifts[:, axis : axis + 1] * zeros[axis] for axis in range(3))
    return Edges(senders, receivers, shifts, vectors)


def cell_on_host(cell: Any, periodic: Any) -> tuple[NDArray[np.float64], list[bool]]:
    """The cell and a flag for each axis, with their defaults."""
    flags = _flags(cell is not None if periodic is None else periodic)
    if cell is None and any(flags):
        raise ValueError(f"cell is None; expected independent vectors along the periodic axes, {flags}")
    return np.zeros((3, 3)) if cell is None else _on_host("cell", cell), flags


def _on_host(name: str, array: Any) -> NDArray[np.float64]:
    if framework := framework_of(array):
        if not framework.concrete(array):
            raise TypeError(f"{name} is being traced; expected values that can be read: find the edges beforehand")
        array = framework.to_host(framework.astype(array, "float64"))
    elif hasattr(array := adopted(name, array), "get"):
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

"""The arguments of a Potential's call, checked, as NumPy arrays on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import refuse_out_of_range
from ..interop import adopted, device_of, framework_of, type_name
from ..interop.device import Device
from ..interop.numpy import host_device
from ..kernels.form.csr import MAX_COUNT
from .layers import Reals

_KINDS = {"iu": "integers", "fiu": "real numbers", "biu": "booleans"}
_MOST_EMPTY = 1 << 20
"""Structures with no atoms that the numbers in `batch` may pass over."""


class Structures(NamedTuple):
    numbers: NDArray[Any]
    positions: Reals
    cells: Reals
    """(structures, 3, 3); zeros if there is no cell."""
    periodic: NDArray[np.bool_]
    """(structures, 3)."""
    batch: NDArray[Any] | None

    @property
    def owners(self) -> NDArray[Any]:
        """Each atom's structure."""
        return np.zeros(len(self.numbers), np.int32) if self.batch is None else self.batch


def checked(numbers: Any, positions: Any, cell: Any, periodic: Any, batch: Any) -> tuple[Structures, Device, Any]:
    """With the device and the dtype of `positions`."""
    given = {"numbers": numbers, "positions": positions, "cell": cell, "periodic": periodic, "batch": batch}
    kinds = {"numbers": "iu", "positions": "fiu", "cell": "fiu", "periodic": "biu", "batch": "iu"}
    arrays = {
        name: _array(name, one, kinds[name])
        for name, one in given.items()
        if one is not None or name in ("numbers", "positions")
    }
    device, dtype = device_of("positions", arrays["positions"]), arrays["positions"].dtype
    if dtype.kind == "f" and dtype.name not in ("float32", "float64"):
        raise TypeError(f"positions has dtype {dtype}; expected float32 or float64")
    arrays |= _fetched(arrays, device)
    numbers, positions, cell, periodic, batch = map(arrays.get, given)

    if positions.ndim != 2 or positions.shape[1] != 3 or len(positions) > MAX_COUNT:
        raise ValueError(f"positions has shape {positions.shape}; expected (atoms, 3)")
    for name in ("numbers", "batch"):
        if name in arrays and arrays[name].shape != positions.shape[:1]:
            raise ValueError(
                f"{name} has shape {arrays[name].shape}; expected {positions.shape[:1]}: one for each atom"
            )
    if cell is not None and (cell.shape[-2:] != (3, 3) or cell.ndim != 2 + (batch is not None)):
        right = "(3, 3), as batch is None" if batch is None else "(structures, 3, 3), as batch is given"
        raise ValueError(f"cell has shape {cell.shape}; expected {right}")
    count, batch = 1, None if batch is None else batch.copy()  # Kernels read it in later calls too.
    if batch is not None:
        count = min(int(batch.max(initial=-1)) + 1, len(batch) + _MOST_EMPTY) if cell is None else len(cell)
        refuse_out_of_range(
            "batch", batch, count, f"structure < {count}" + ", the number of cells" * (cell is not None)
        )
    periodic = np.asarray(cell is not None if periodic is None else periodic, bool)
    if periodic.shape not in (shapes := [(), (3,), *([] if batch is None else [(count, 3)])]):
        raise ValueError(f"periodic has shape {periodic.shape}; expected {' or '.join(map(str, shapes))}")
    if cell is None and periodic.any():
        raise ValueError("cell is None; expected one, as periodic is True along some axis")
    for name, array in (("positions", positions), ("cell", cell)):
        if array is not None and not np.isfinite(array).all():
            at = np.argwhere(~np.isfinite(array))[0].tolist()
            raise ValueError(f"{name}{at} is {array[(*at,)]}; expected finite numbers, not NaN or infinity")
    cells = np.zeros((count, 3, 3)) if cell is None else np.array(cell, np.float64).reshape(count, 3, 3)
    found = Structures(numbers, np.array(positions, np.float64, order="C"), cells, np.full((count, 3), periodic), batch)
    return found, device, dtype.name if dtype.kind == "f" else "float64"


def _array(name: str, given: Any, kinds: str) -> Any:
    if framework_of(given):
        raise TypeError(
            f"{name} has type {type_name(given)}; expected an array of NumPy or CuPy, such as from_dlpack gives: "
            "a Potential takes no part in a framework's derivatives"
        )
    array = adopted(name, given)
    # ASE's Cell has a dtype, but is no array.
    if not hasattr(array, "dtype") or isinstance(array, np.generic) or type(array).__module__ == "ase.cell":
        try:
            array = np.asarray(array)
        except ValueError:
            raise ValueError(f"{name} has rows of several lengths; expected an array of {_KINDS[kinds]}") from None
        array = array if array.size else array.astype(int)
    device_of(name, array)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} has dtype {array.dtype}; expected {_KINDS[kinds]}")
    return array


def _fetched(arrays: dict[str, Any], device: Device) -> dict[str, NDArray[Any]]:
    """Those that are on a GPU, in one copy, as each copy waits for the device."""
    distant = {name: array for name, array in arrays.items() if not isinstance(array, np.ndarray)}
    for name, array in distant.items():
        if (own := device_of(name, array)) != device:
            right = " or ".join(dict.fromkeys(map(str, (host_device(), device))))
            raise TypeError(f"{name} is {own}; expected {right}, as positions is {device}")
    if not distant:
        return {}
    with device.active() as queue:
        if queue.capturing:
            raise RuntimeError(
                "a stream is capturing; expected none: a Potential waits for its input, and captures its own step"
            )
        joined = device.to_host(
            device.namespace.concatenate([array.astype(np.float64).ravel() for array in distant.values()])
        )
    parts = np.split(joined, np.cumsum([array.size for array in distant.values()])[:-1])
    return {
        name: part.astype(array.dtype).reshape(array.shape)
        for (name, array), part in zip(distant.items(), parts, strict=True)
    }

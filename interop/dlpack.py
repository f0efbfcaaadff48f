"""Arrays of any other library that exports DLPack, seen as NumPy's or CuPy's with no copy."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import cupy

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13


def foreign(array: Any) -> bool:
    # A NumPy array that gets here is a masked one, whose DLPack export would silently drop the mask.
    return hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__") and not isinstance(array, np.ndarray)


def view(name: str, array: Any, stream: Any) -> Any:
    kind, index = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise TypeError(f"{name} is on DLPack device type {int(kind)}; expected the CPU or CUDA")
    if kind in (_CPU, _PINNED):
        return _read(name, array, np)
    library = cupy.library()
    # `from_dlpack` makes the current stream wait for the exporting library's work, so `stream` is made current.
    with cupy.device_at(index).active(stream):
        return _read(name, array, library)


def _read(name: str, array: Any, library: Any) -> Any:
    try:
        return library.from_dlpack(array)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read through DLPack ({error}); expected an array that can") from error

"""Arrays of any other library that offers `__cuda_array_interface__`, such as Numba's, seen as CuPy's with no copy."""

from __future__ import annotations

import math
import operator
import reprlib
from typing import Any, NamedTuple

import numpy as np

from . import cupy

_LAST_VERSION = 3


class Interface(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: np.dtype[Any]
    address: int
    read_only: bool
    stream: int | None
    """The handle of the stream on which its library orders its work, if there is any to wait for."""


def foreign(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def interface(name: str, array: Any) -> Interface:
    given = array.__cuda_array_interface__
    try:
        (address, read_only), strides, stream = given["data"], given.get("strides"), given.get("stream")
        found = Interface(
            tuple(map(operator.index, given["shape"])),
            None if strides is None else tuple(map(operator.index, strides)),
            np.dtype(str(given["typestr"])),
            operator.index(address or 0),
            bool(read_only),
            None if stream is None else operator.index(stream),
        )
        version = operator.index(given["version"])
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} has the __cuda_array_interface__ {reprlib.repr(given)} ({error!r}); "
            "expected a dict of shape, typestr, data and version"
        ) from error
    if version > _LAST_VERSION:
        raise TypeError(f"{name} has version {version} of __cuda_array_interface__; expected at most {_LAST_VERSION}")
    if given.get("mask") is not None:
        raise TypeError(f"{name} has a mask; expected an array with none")
    if found.dtype.kind not in "biufc" or not found.dtype.isnative:
        raise TypeError(f"{name} has dtype {found.dtype.str}; expected numbers in this machine's byte order")
    if min(found.shape, default=0) < 0 or (found.strides is not None and len(found.strides) != len(found.shape)):
        raise ValueError(
            f"{name} has shape {found.shape} and strides {found.strides}; expected a length and a stride for each axis"
        )
    if found.stream is not None and found.stream <= 0:
        raise ValueError(f"{name} names the stream {found.stream}; expected None, 1, 2 or a stream's handle")
    return found


def view(name: str, array: Any, stream: Any, written: bool) -> Any:
    """A CuPy view. `stream`, by default the current one, is made to wait for the array's own; the host is not."""
    found = interface(name, array)
    if written and found.read_only:
        raise ValueError(f"{name} is read-only; expected a writable array")
    wrapped = _wrapped(name, array, found)
    device = cupy.device_at(wrapped.device.id)
    with device.active(stream):
        if found.stream:
            device.driver.order(device.driver.stream(found.stream), device.namespace.cuda.get_current_stream())
    return wrapped


def hand_back(name: str, array: Any, wrapped: Any, stream: Any) -> None:
    """Make the array's stream wait for the work on `stream`, which used its view `wrapped`."""
    if handle := interface(name, array).stream:
        device = cupy.device_at(wrapped.device.id)
        with device.active(stream):
            device.driver.order(device.namespace.cuda.get_current_stream(), device.driver.stream(handle))


def _wrapped(name: str, array: Any, found: Interface) -> Any:
    """Not by `cupy.asarray`, which makes the host wait, and copies what is not on the current device."""
    library = cupy.library()
    cuda, size = library.cuda, math.prod(found.shape) * found.dtype.itemsize
    index = cuda.runtime.getDevice()  # An empty array has no address from which to look up its device.
    if size:
        place = cuda.runtime.pointerGetAttributes(found.address)
        if place.type == cuda.runtime.memoryTypeUnregistered:
            raise TypeError(
                f"{name} is at address {found.address:#x}, which CUDA does not know; expected device memory"
            )
        index = place.device
    memory = cuda.UnownedMemory(found.address, size, array, index)
    return library.ndarray(found.shape, found.dtype, cuda.MemoryPointer(memory, 0), found.strides)

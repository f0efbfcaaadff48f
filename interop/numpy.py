"""NumPy arrays, on the CPU."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..kernels.cpu import memory
from ..kernels.cpu.jit import host
from ..kernels.cpu.runtime import CpuRuntime
from .device import Device


@dataclass(frozen=True)
class NumpyDevice(Device):
    runtime: CpuRuntime = field(compare=False)

    def __str__(self) -> str:
        return "a NumPy array"

    @property
    def namespace(self) -> Any:
        return np

    @property
    def name(self) -> str:
        return self.runtime.processor.name

    def active(self, stream: Any = None) -> AbstractContextManager[Any]:
        if stream is not None:
            raise TypeError(f"stream is {stream!r}; expected None, as the arrays are NumPy's")
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return np.ndarray(shape, dtype, memory.allocate(math.prod(shape) * np.dtype(dtype).itemsize))

    def address(self, array: Any) -> int:
        return memory.address(array)

    def writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def from_host(self, array: NDArray[Any]) -> Any:
        return array

    def record(self) -> None:
        """Calls on the CPU are done when they return, so there is nothing to order."""

    def wait(self, mark: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


@cache
def host_device() -> NumpyDevice:
    return NumpyDevice(CpuRuntime(host(), host().tuning))


def recognise(array: Any) -> NumpyDevice | None:
    # A kernel would read straight through a mask.
    plain = type(array) is np.ndarray or (isinstance(array, np.ndarray) and not isinstance(array, np.ma.MaskedArray))
    return host_device() if plain else None

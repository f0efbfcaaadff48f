"""Every call into CuPy that allocates, loads, launches or orders work."""

from __future__ import annotations

import hashlib
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime import Mark, View

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_ELF = b"\x7fELF"


@dataclass(frozen=True)
class _Handle:
    value: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.value


@dataclass(frozen=True)
class Driver:
    """One device of a module that behaves as `cupy` does."""

    cupy: Any
    index: int

    @contextmanager
    def current(self) -> Iterator[None]:
        cuda = self.cupy.cuda
        chosen, has_context = cuda.runtime.getDevice() == self.index, cuda.driver.ctxGetCurrent()
        if chosen and has_context:
            yield
        elif chosen or has_context:
            with cuda.Device(self.index):
                yield
        else:
            # The thread has never used its own device, and switching back to it would create a context there.
            cuda.driver.ctxSetCurrent(_context(self))
            try:
                yield
            finally:
                cuda.driver.ctxSetCurrent(0)

    @contextmanager
    def active(self, stream: Any = None) -> Iterator[StreamQueue]:
        """Make this device current, and `stream` if one is given. Every other method needs that."""
        with self.current(), nullcontext() if stream is None else stream:
            yield StreamQueue(self, self.cupy.cuda.get_current_stream())

    @contextmanager
    def borrowed(self, handle: int) -> Iterator[StreamQueue]:
        """`active`, on a stream that a framework owns."""
        cuda = self.cupy.cuda
        stream = cuda.Stream.from_external(_Handle(handle)) if handle > _PER_THREAD_STREAM else None
        with self.active(stream or (cuda.Stream.ptds if handle == _PER_THREAD_STREAM else cuda.Stream.null)) as queue:
            yield queue

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """From the user's allocator, on the current stream."""
        return self.cupy.empty(shape, dtype=dtype)

    def architecture(self) -> int:
        return int(self.cupy.cuda.Device(self.index).compute_capability)

    def load(self, code: bytes, names: Sequence[str]) -> dict[str, Function]:
        # CuPy loads only from files, and remembers them by path: so the name is a digest of the content.
        folder = tempfile.TemporaryDirectory(prefix="gpuconv-")
        path = Path(folder.name, f"{hashlib.sha256(code).hexdigest()}.{'cubin' if code[:4] == _ELF else 'ptx'}")
        path.write_bytes(code)
        module = self.cupy.RawModule(path=str(path))
        return {name: Function(module.get_function(name), folder) for name in names}

    def synchronize(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def name(self) -> str:
        return str(self.cupy.cuda.runtime.getDeviceProperties(self.index)["name"].decode())


@cache
def _context(driver: Driver) -> int:
    """The device's primary context, found on a thread whose current device does not matter."""

    def find() -> int:
        driver.cupy.cuda.runtime.setDevice(driver.index)
        return int(driver.cupy.cuda.driver.ctxGetCurrent())

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(find).result()


@dataclass(frozen=True)
class Function:
    kernel: Any
    folder: object
    """Keeps the file that it was loaded from."""

    def __call__(self, grid: tuple[int, ...], threads: int, addresses: Sequence[int], integers: Sequence[int]) -> None:
        """On the current stream. CuPy checks no argument against the signature, so each gets its exact type."""
        self.kernel(grid, (threads,), (*map(np.uint64, addresses), *map(np.int64, integers)))


@dataclass(frozen=True)
class EventMark:
    """Its device is made current for each query, which would otherwise create a context on another."""

    driver: Driver
    event: Any

    def done(self) -> bool:
        with self.driver.current():
            return bool(self.event.done)

    def synchronize(self) -> None:
        with self.driver.current():
            self.event.synchronize()


class StreamQueue:
    asynchronous = True

    def __init__(self, driver: Driver, stream: Any) -> None:
        self._driver, self._stream = driver, stream
        handle = stream.ptr or _LEGACY_STREAM
        self.key: tuple[Hashable, ...] = (driver, handle)
        self.owner: object = stream
        if handle == _PER_THREAD_STREAM:
            self.key, self.owner = (*self.key, threading.get_ident()), threading.current_thread()
        # The legacy stream cannot be captured, and asking it raises while another one is.
        self.capturing = handle != _LEGACY_STREAM and bool(stream.is_capturing())

    def allocate(self, size: int) -> View:
        array = self._driver.empty((size,), np.uint8)
        return View(array.data.ptr, 0, array)

    def record(self) -> Mark | None:
        if self.capturing:
            return None
        event = self._driver.cupy.cuda.Event(disable_timing=True)
        event.record(self._stream)
        return EventMark(self._driver, event)

    def wait(self, mark: Mark) -> None:
        if self.capturing or not isinstance(mark, EventMark):
            mark.synchronize()  # A capture cannot depend on work outside it.
        else:
            self._stream.wait_event(mark.event)

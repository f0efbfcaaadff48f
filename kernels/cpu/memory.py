"""Allocates aligned host memory, with large mappings kept for reuse.

The system zeroes every fresh page when it is first touched, which takes as long as writing it. That
is a third of a backward pass, so the mappings of large arrays that have died are used again.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import operator
import os
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_POOLED_FROM = 1 << 20
# The system may take back idle mappings of this size when it is short. For smaller ones, madvise costs too much.
_RECLAIMABLE_FROM = 16 << 20
_IDLE_MAPPINGS = 8
_IDLE_SHARE_OF_RAM = 1 / 8

_OBJECT_HEADER = object.__basicsize__
_word_at = ctypes.c_size_t.from_address
_madvise = None
if hasattr(mmap, "MADV_HUGEPAGE"):
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def allocate(size: int, keep: bool = True) -> NDArray[np.uint8]:
    """`size` bytes that start on a cache line. NumPy's arrays start 16 bytes in, so each vector straddles two.

    Without `keep`, the memory goes back to the system when the array dies.
    """
    if size < _POOLED_FROM or sys.platform != "linux":
        raw = np.empty(size + _CACHE_LINE, np.uint8)
        start = -address(raw) % _CACHE_LINE
        return raw[start : start + size]
    reused, most = _reuse(size), _IDLE_SHARE_OF_RAM * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with contextlib.suppress(IndexError):
        while sum(mapping.size for mapping in _idle.copy()) > most:
            _idle.popleft()
    return np.asarray(_Lease(reused or _Mapping(size), size, keep=keep and size <= most))


def address(array: NDArray[Any]) -> int:
    # NumPy's ABI puts the data pointer first in the object. Every public way to it is ten times slower.
    return _word_at(id(array) + _OBJECT_HEADER).value


def prefer_huge_pages(address: int, size: int) -> None:
    """For memory of another allocator's. A fault for every 4 kB takes longer than a kernel takes to fill them."""
    if size >= 2 * _HUGE_PAGE and _madvise:
        start = address + -address % mmap.PAGESIZE
        _madvise(start, (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def release() -> None:
    """Give the idle mappings back to the system."""
    _idle.clear()


class _Mapping:
    def __init__(self, size: int) -> None:
        self.size = size + -size % _HUGE_PAGE
        try:
            self.pages = mmap.mmap(-1, self.size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            release()
            raise MemoryError(f"cannot allocate {size:,} bytes") from error
        start = address(np.frombuffer(self.pages, np.uint8))
        self.address = start + -start % _HUGE_PAGE
        # A last, partly used huge page would be resident in full.
        with contextlib.suppress(OSError, AttributeError):  # Only advice: not every kernel takes it.
            self.pages.madvise(mmap.MADV_HUGEPAGE, 0, self.address - start + size - size % _HUGE_PAGE)


_idle: deque[_Mapping] = deque(maxlen=_IDLE_MAPPINGS)


def _reuse(size: int) -> _Mapping | None:
    # No lock: a lease can die in any thread at any point, and only one thread's `remove` succeeds.
    for mapping in sorted(_idle.copy(), key=lambda mapping: mapping.size):
        if size <= mapping.size <= size + size // 8 + _HUGE_PAGE:
            with contextlib.suppress(ValueError, IndexError):
                _idle.remove(mapping)
                return mapping
    return None


class _Lease:
    """An array's `base`. It dies with the array's last view, and then makes its mapping idle."""

    # A finaliser that ran any Python would swallow Ctrl-C. This one is a chain of built-in callables.
    __del__ = property(operator.attrgetter("_give_back"))

    def __init__(self, mapping: _Mapping, size: int, keep: bool) -> None:
        steps: list[Callable[[], object]] = []
        if mapping.size >= _RECLAIMABLE_FROM and _madvise and hasattr(mmap, "MADV_FREE"):
            steps.append(partial(_madvise, mapping.address, mapping.size, mmap.MADV_FREE))
        steps.append(partial(_idle.append, mapping))
        self._mapping = mapping
        self._give_back: Callable[[], object] = partial(list, map(operator.call, steps if keep else ()))
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (mapping.address, False), "version": 3}

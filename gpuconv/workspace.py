"""Inspects and frees the workspace: scratch memory that is kept between calls, for each stream or thread."""

from __future__ import annotations

from ._arguments import flag
from .kernels.cpu import memory
from .kernels.memo import CALLS
from .kernels.runtime.workspace import MANAGER, Stats

__all__ = ["release", "stats"]


def stats() -> Stats:
    """`in_use`, `peak` and `reserved` bytes, and the number of `streams` that have a block, over all devices."""
    return MANAGER.stats()


def release(*, captured: bool = False) -> None:
    """Free what is idle, after waiting for the work that last used it, and reset the peak.

    CUDA memory goes back to CuPy's pool, and host memory to the system.

    Args:
        captured: also free the memory that CUDA graphs have captured. Pass True only when none of
            them is running or will be launched again.
    """
    MANAGER.release(flag("captured", captured))
    memory.release()
    CALLS.clear()

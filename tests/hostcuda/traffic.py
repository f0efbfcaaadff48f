"""Reads the stub's model of the bytes that pass through L2. It is on if $HOSTCUDA_L1_BYTES is set as kernels load.

- Memory moves in sectors of 32 bytes. Lanes of a warp that touch one sector in one instruction count once.
- Stores, atomics and loads that allocate nothing in L1 always pass. Other loads pass where they miss in L1.
- An L1 has that many bytes, in lines of four sectors. It evicts the line used longest ago, and starts a launch empty.
- Blocks b, b + 132, b + 264 and so on share an L1. As many run at once as make 16 warps, and as one ends the next
  starts. Their warps take turns, an access each.

It knows nothing of time, of sets and ways, or of the accesses that ptxas adds or merges.
"""

import ctypes
import os
from typing import NamedTuple


class Traffic(NamedTuple):
    """In bytes, in the order of the kinds in thread.h."""

    loads: int
    uncached_loads: int
    stores: int
    atomics: int
    prefetches: int

    @property
    def total(self):
        """Prefetches end in L2, and are counted when they are loaded."""
        return sum(self) - self.prefetches


def take():
    """The traffic since the last call, by kernel name."""
    report = ctypes.CDLL(os.environ["HOSTCUDA_STUB"]).hostcuda_take_traffic
    report.restype = ctypes.c_char_p
    return {name: Traffic(*map(int, sizes)) for name, *sizes in map(str.split, report().decode().splitlines())}

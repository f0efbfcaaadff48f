"""A memory pool with the habits of CuPy's: a freed block is at once lent again to any stream with the same handle."""

from collections import defaultdict

import numpy as np

from .arrays import guarded


class Memory:
    """Arrays hold this, and queued work does not: it sees raw bytes, as a kernel does."""

    def __init__(self, pool, key, block):
        self._pool, self._key, self.block = pool, key, block

    def __del__(self):
        self._pool._used -= self.block.size
        self._pool._free[self._key].append(self.block)


class Pool:
    def __init__(self, cupy):
        self._cupy = cupy
        self._free = defaultdict(list)
        self._used = 0

    def _malloc(self, size):
        cupy = self._cupy
        with cupy._scheduler.lock:
            key = cupy._current.device, cupy.cuda.get_current_stream().ptr, size
            block = self._free[key].pop() if self._free[key] else guarded((size,), np.uint8, next(cupy._turn) % 2)
            self._used += size
            cupy._note("allocate", size)
            if cupy._queue().capture is None:
                # Whoever gets a block may write it at once, in stream order.
                cupy._queue().put(lambda: block.fill(0xFF))
            return Memory(self, key, block)

    def _is_free(self, address):
        return any(0 <= address - block.ctypes.data < block.size for blocks in self._free.values() for block in blocks)

    def total_bytes(self):
        return self._used + sum(key[-1] * len(blocks) for key, blocks in list(self._free.items()))

    def free_all_blocks(self):
        self._cupy._scheduler.drain()
        for blocks in list(self._free.values()):
            while blocks:
                blocks.pop().fill(0xFF)

"""Large host blocks are reused, but never while any view of them lives."""

import mmap
import os

import numpy as np
import pytest

from gpuconv.kernels.cpu import memory
from gpuconv.kernels.cpu.queue import ThreadQueue
from gpuconv.kernels.runtime.workspace import Manager

SIZE = 5 << 20


@pytest.mark.parametrize("size", [1, 100, SIZE + 1])
def test_blocks_are_aligned(size):
    block = memory.allocate(size)
    assert block.size == size and memory.address(block) == block.ctypes.data and block.ctypes.data % 64 == 0


def test_a_block_is_reused_only_after_its_last_view():
    memory.release()
    first = np.ndarray((SIZE // 8,), np.float64, memory.allocate(SIZE))
    first[:] = 1.0
    address, view = first.ctypes.data, memoryview(first[3:].reshape(1, -1).T)
    del first
    second = memory.allocate(SIZE)
    second[:] = 0
    assert second.ctypes.data != address and (np.asarray(view) == 1.0).all()
    del view
    assert memory.allocate(SIZE).ctypes.data == address


def test_idle_blocks_are_bounded(monkeypatch):
    memory.release()
    [memory.allocate(SIZE) for _ in range(20)]
    assert len(memory._idle) == 8
    monkeypatch.setattr(memory, "_IDLE_SHARE_OF_RAM", 0)
    memory.allocate(SIZE)
    assert not memory._idle


def test_an_outgrown_workspace_is_not_kept():
    memory.release()
    manager, queue = Manager(), ThreadQueue()
    for size in (SIZE, 2 * SIZE):
        manager.give_back(queue, manager.lease(queue, size, None))
    assert not memory._idle and 2 * SIZE <= manager.stats().reserved < 3 * SIZE


def test_too_much_is_a_memory_error():
    with pytest.raises(MemoryError, match="1,125,899,906,842,624 bytes"):
        memory.allocate(1 << 50)


def test_idle_blocks_past_their_share_go_at_the_next_allocation(monkeypatch):
    memory.release()
    [memory.allocate(SIZE) for _ in range(8)]
    monkeypatch.setattr(memory, "_IDLE_SHARE_OF_RAM", 3 * SIZE / (os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE))
    block = memory.allocate(2 * SIZE)
    assert 0 < sum(idle.size for idle in memory._idle) <= 3 * SIZE and block.size

"""The workspace manager: scratch that belongs to one call at a time, and is kept for its queue.

A block is out of the manager's hands while a call sends its launches, so two threads never hold the
same one. The next call on that queue runs after those launches, and can reuse it with no waiting.
A block goes to another queue, or back to the pool, only after the mark of its last use.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from .arena import ALIGNMENT
from .runtime import Mark, Queue, View

MOST_QUEUES = 16
"""Queues of one device that keep idle blocks. One more takes over the block that was used longest ago."""


@dataclass(frozen=True)
class Stats:
    """The workspace of all devices together, in bytes."""

    in_use: int
    """Leased to calls that have not returned yet."""
    peak: int
    """The most that has been in use at once, since the last `release`."""
    reserved: int
    """Held by the manager, in use or not. Blocks are a little larger than the call that first needed them."""
    streams: int
    """Streams, and CPU threads, for which an idle block is kept."""


class Block:
    __slots__ = ("__weakref__", "last_use", "leased", "mark", "owner", "size", "view")

    def __init__(self, view: View, size: int, owner: object) -> None:
        self.view, self.size = view, size
        self.mark: Mark | None = None
        self.owner = weakref.ref(owner)
        self.last_use = self.leased = 0


@dataclass(frozen=True)
class _Held:
    """Memory that work before `marks` may still use."""

    memory: object
    marks: Sequence[Mark]


class Manager:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: defaultdict[tuple[Hashable, ...], list[Block]] = defaultdict(list)
        # By device, so that a call asks nothing of any other. Finalisers add to it, with no lock.
        self._held: dict[Hashable, deque[_Held]] = {}
        self._captured: list[object] = []
        # Totals are taken from these, so a block that Ctrl-C loses on the way drops out of them.
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._in_use = self._peak = self._uses = 0

    def lease(self, queue: Queue, size: int, limit: int | None) -> Block:
        """A block of at least `size` bytes. One that has to be allocated is no larger than `limit`."""
        block = None
        if not queue.capturing:
            if self._held.get(queue.key[0]):
                self._collect(queue.key[0])
            with self._lock:
                own = self._idle.get(queue.key)
                block = own.pop() if own else self._take_over(queue.key)
                if block and block.size >= size:
                    block.leased = size
                    self._in_use += size
                    if self._in_use > self._peak:
                        self._peak = self._in_use
        if block and block.size >= size:
            # A key outlives its stream, whose last work may still be running.
            if block.mark and block.owner() is not queue.owner:
                queue.wait(block.mark)
            return block
        spare = 0
        if block:
            self._retire(queue.key[0], block)
            # Edge counts drift from step to step, so a block that has to grow gets room to spare.
            spare = size // 16 if limit is None else min(size // 16, limit - size)
        del block
        return self._allocate(queue, size, size + spare - spare % ALIGNMENT)

    def give_back(self, queue: Queue, block: Block) -> None:
        if queue.capturing:
            with self._lock:
                self._in_use, block.leased = self._in_use - block.leased, 0
                self._captured.append(block)
            return
        block.mark = queue.record()
        if block.owner() is not queue.owner:
            block.owner = weakref.ref(queue.owner)
        with self._lock:
            self._in_use, block.leased = self._in_use - block.leased, 0
            block.last_use = self._uses = self._uses + 1
            self._idle[queue.key].append(block)

    def _take_over(self, key: tuple[Hashable, ...]) -> Block | None:
        """A dead queue's block whose work is done; else, if the device has many idle ones, the oldest."""
        for other in [other for other, blocks in self._idle.items() if not blocks]:
            del self._idle[other]
        others = [blocks for other, blocks in self._idle.items() if other[0] == key[0]]
        spare = [blocks for blocks in others if _abandoned(blocks[0])]
        if not spare and len(others) < MOST_QUEUES:
            return None
        return min(spare or others, key=lambda blocks: blocks[0].last_use).pop(0)

    def _allocate(self, queue: Queue, size: int, room: int) -> Block:
        if not queue.capturing:
            self._collect(queue.key[0], most=MOST_QUEUES)
        try:
            view = queue.allocate(room)
        except MemoryError:
            if not queue.capturing:
                self._free_idle(queue.key[0])
            try:
                view = queue.allocate(room := size)
            except MemoryError as error:
                raise MemoryError(
                    f"cannot allocate a workspace of {size} bytes; gpuconv.Options(workspace_limit=...) lowers it"
                ) from error
        block = Block(view, room, queue.owner)
        with self._lock:
            self._blocks.add(block)
            block.leased = size
            self._peak = max(self._peak, self._recount())
        return block

    def _recount(self) -> int:
        self._in_use = sum(block.leased for block in self._blocks)
        return self._in_use

    def hold(self, queue: Queue, memory: object) -> None:
        """Keep `memory` alive until the work sent so far is done, or for as long as a capture may replay it.

        A pool would hand it to whichever stream next gets this one's handle.
        """
        if queue.capturing:
            self._captured.append(memory)
        elif mark := queue.record():
            self._collect(queue.key[0])
            self.hold_until(queue.key[0], memory, [mark])

    def hold_until(self, device: Hashable, memory: object, marks: Iterable[Mark]) -> None:
        """Safe to call from a finaliser. `device` is the first item of its queues' keys."""
        self._held.setdefault(device, deque()).append(_Held(memory, list(marks)))

    def _retire(self, device: Hashable, block: Block) -> None:
        self.hold_until(device, block, [block.mark] if block.mark else [])

    def _collect(self, device: Hashable, most: int | None = None) -> None:
        """Let go of what is no longer used. If more than `most` blocks remain, wait for the oldest."""
        waiting = self._held.setdefault(device, deque())
        with self._lock:
            pending = [waiting.popleft() for _ in range(len(waiting))]
        excess = 0 if most is None else sum(isinstance(held.memory, Block) for held in pending) - most
        for held in pending:
            if most == 0 or (isinstance(held.memory, Block) and excess > 0):
                excess -= 1
                for mark in held.marks:
                    mark.synchronize()
            elif not all(mark.done() for mark in held.marks):
                waiting.append(held)

    def _free_idle(self, device: Hashable) -> None:
        with self._lock:
            for key in [key for key in self._idle if key[0] == device]:
                while self._idle[key]:
                    self._retire(device, self._idle[key].pop())
        self._collect(device, most=0)

    def release(self, captured: bool) -> None:
        with self._lock:
            devices = {key[0] for key in self._idle} | self._held.copy().keys()
            if captured:
                self._captured.clear()
        for device in devices:
            self._free_idle(device)
        with self._lock:
            self._peak = self._recount()

    def stats(self) -> Stats:
        with self._lock:
            reserved = sum(block.size for block in self._blocks)
            return Stats(self._recount(), self._peak, reserved, sum(map(bool, self._idle.values())))


def _abandoned(block: Block) -> bool:
    return block.owner() is None and (block.mark is None or block.mark.done())


MANAGER = Manager()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=MANAGER.reset)

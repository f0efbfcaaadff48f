"""The workspace manager: scratch that belongs to one call at a time, and is kept for its queue.

A block is out of the manager's hands while a call sends its launches, so two threads never hold the
same one. The next call on that queue runs after those launches, and can reuse it with no waiting.
A block goes to another queue, or back to the pool, only after the mark of its last use.

Nothing here has a finaliser or a weak reference's callback that is written in Python, as those swallow Ctrl-C.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from .arena import ALIGNMENT
from .protocols import Mark, Queue, View

MOST_QUEUES = 16
"""Queues of one device that keep idle blocks. One more takes over the block that was used longest ago."""

_MOST_MARKS = 32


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


@dataclass(frozen=True, eq=False)
class _Held:
    """Memory that work before `marks` may still use."""

    memory: object
    marks: Collection[Mark]


class Shared:
    """Memory of ours that calls on any queue read, such as a Graph's. When this dies, it outlives their work.

    A pool would at once lend it again, to any stream with the handle of the one that allocated it.
    """

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self._last_uses: dict[weakref.ref[object], Mark] = {}
        self._most = _MOST_MARKS

    def used_on(self, queue: Queue) -> Mark | None:
        """Call it after sending work that uses the memory. It returns the mark of that work."""
        if queue.capturing:
            MANAGER.hold(queue, self.memory)
        elif mark := queue.record():
            if not self._last_uses:
                MANAGER.inherit(self, queue.key[0], _Held(self.memory, self._last_uses.values()))
            self._last_uses[weakref.ref(queue.owner)] = mark
            if len(self._last_uses) > self._most:
                self._forget_dead_queues()
            return mark
        return None

    def _forget_dead_queues(self) -> None:
        for owner, mark in self._last_uses.copy().items():
            if owner() is None and mark.done():
                self._last_uses.pop(owner, None)
        # Room for as many again, or thousands of busy queues would all be asked in every call.
        self._most = _MOST_MARKS + 2 * len(self._last_uses)


class Manager:
    def __init__(self) -> None:
        self._of_parents: list[object] = []
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._idle: defaultdict[tuple[Hashable, ...], list[Block]] = defaultdict(list)
        # An ordered set for each device, so that a call asks nothing of any other.
        self._held: defaultdict[Hashable, dict[_Held, None]] = defaultdict(dict)
        self._captured: list[object] = []
        # What each living Shared will leave to us, and the keys of those that have died since we last looked.
        self._legacies: dict[weakref.ref[Shared], tuple[Hashable, _Held]] = {}
        self._dead: deque[weakref.ref[Shared]] = deque()
        # Totals are taken from these, so a block that Ctrl-C loses on the way drops out of them.
        self._blocks: set[weakref.ref[Block]] = set()
        self._in_use = self._peak = self._uses = 0

    def after_fork(self) -> None:
        """A child starts empty. It may not call CUDA, so it never lets go of its parent's events and device memory."""
        on_devices = [block for blocks in self._idle.values() for block in blocks if block.mark]
        self._of_parents += [on_devices, self._held, self._captured, self._legacies]
        self._start()

    def lease(self, queue: Queue, size: int, limit: int | None) -> Block:
        """A block of at least `size` bytes. One that has to be allocated is no larger than `limit`."""
        block = None
        if not queue.capturing:
            if self._dead or self._held.get(queue.key[0]):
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
            self._blocks.add(weakref.ref(block, self._blocks.discard))
            block.leased = size
            self._peak = max(self._peak, self._recount())
        return block

    def _living(self) -> list[Block]:
        return [block for reference in self._blocks.copy() if (block := reference())]

    def _recount(self) -> int:
        self._in_use = sum(block.leased for block in self._living())
        return self._in_use

    def hold(self, queue: Queue, memory: object) -> None:
        """Keep `memory` alive until the work sent so far is done, or for as long as a capture may replay it.

        A pool would hand it to whichever stream next gets this one's handle.
        """
        if queue.capturing:
            self._captured.append(memory)
        elif mark := queue.record():
            self._collect(queue.key[0])
            self._held[queue.key[0]][_Held(memory, [mark])] = None

    def inherit(self, shared: Shared, device: Hashable, held: _Held) -> None:
        """Hold something from the time that `shared` dies.

        We refer to it from now on. Handed over by a finaliser, its events could be part of the same garbage, and the
        collector would destroy them too.
        """
        self._legacies[weakref.ref(shared, self._dead.append)] = device, held

    def _take_legacies(self) -> None:
        with self._lock:
            while self._dead:
                if legacy := self._legacies.get(self._dead[0]):
                    device, held = legacy
                    self._held[device][held] = None
                    del self._legacies[self._dead[0]]
                self._dead.popleft()

    def _retire(self, device: Hashable, block: Block) -> None:
        self._held[device][_Held(block, [block.mark] if block.mark else [])] = None

    def _collect(self, device: Hashable, most: int | None = None) -> None:
        """Let go of what is no longer used. If more than `most` blocks remain, wait for the oldest.

        Each stays in the set until its work is done, so Ctrl-C in a wait frees nothing early.
        """
        self._take_legacies()
        waiting = self._held[device]
        pending = waiting.copy()
        excess = 0 if most is None else sum(isinstance(held.memory, Block) for held in pending) - most
        for held in pending:
            if most == 0 or (isinstance(held.memory, Block) and excess > 0):
                excess -= 1
                for mark in held.marks:
                    mark.synchronize()
            elif not all(mark.done() for mark in held.marks):
                continue
            waiting.pop(held, None)

    def _free_idle(self, device: Hashable) -> None:
        with self._lock:
            for key in [key for key in self._idle if key[0] == device]:
                while self._idle[key]:
                    self._retire(device, self._idle[key][-1])
                    self._idle[key].pop()
        self._collect(device, most=0)

    def release(self, captured: bool) -> None:
        self._take_legacies()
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
            reserved = sum(block.size for block in self._living())
            return Stats(self._recount(), self._peak, reserved, sum(map(bool, self._idle.values())))


def _abandoned(block: Block) -> bool:
    return block.owner() is None and (block.mark is None or block.mark.done())


MANAGER = Manager()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=MANAGER.after_fork)

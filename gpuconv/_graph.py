"""Graph: edges, sorted once on their own device."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._arguments import flag, integer
from .interop import common_device, device_of
from .interop.device import Device
from .kernels.call import Call
from .kernels.form import EDGE, RECEIVER, SENDER
from .kernels.runtime import Allocator, Mark, Queue, View
from .kernels.walk import MAX_COUNT, array_lengths, lookup_name, offsets_name
from .kernels.workspace import MANAGER

_FORMAT = 1
_INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
_MOST_MARKS = 32


class Graph:
    """An immutable snapshot of some edges, for every layer and derivative that uses them.

    Arguments go by keyword, because libraries disagree on their order and a swap is silent.

    Args:
        senders: for each edge, the row of x that it reads; int32 or int64, in any order.
        receivers: for each edge, the row of the result that it adds to.
        num_nodes: the rows of the result.
        num_senders: the rows of x, if it has ghost rows; otherwise `num_nodes`.
        check: raise IndexError if an index is out of range, which on CUDA waits for the device.
            If False, such an edge is dropped: it adds nothing and has zero gradient. That is how to pad.

    >>> Graph(senders=np.array([0, 1, 1]), receivers=np.array([1, 0, 2]), num_nodes=3)
    Graph(num_nodes=3, num_senders=3, num_edges=3)
    """

    _device: Device
    _counts: dict[str, int]
    _lookups: dict[str, View]
    _key: tuple[Any, ...]
    _addresses: dict[tuple[str, ...], list[int]]
    _built: Mark | None
    _place: object
    _home: weakref.ref[object]
    _captured: bool
    _uses: dict[weakref.ref[object], Mark]

    def __init__(
        self, *, senders: Any, receivers: Any, num_nodes: int, num_senders: int | None = None, check: bool = True
    ) -> None:
        given = {"senders": senders, "receivers": receivers}
        device = common_device(given)
        for name, array in given.items():
            if array.dtype not in _INDEX_TYPES:
                raise TypeError(f"{name} has dtype {array.dtype}; expected int32 or int64")
            if array.ndim != 1 or array.size > MAX_COUNT:
                raise ValueError(f"{name} has shape {array.shape}; expected one axis of at most {MAX_COUNT} edges")
        if receivers.shape != senders.shape:
            raise ValueError(f"receivers has shape {receivers.shape}; expected {senders.shape}, as senders has")
        counts = {RECEIVER: integer("num_nodes", num_nodes, 0, MAX_COUNT)}
        counts[SENDER] = counts[RECEIVER] if num_senders is None else integer("num_senders", num_senders, 0, MAX_COUNT)
        check = flag("check", check)
        with device.active() as queue:
            if check and queue.capturing:
                raise RuntimeError(
                    "check is True during a stream capture; expected False, as checking waits for the device"
                )
            lookups = sort_edges(device, queue, {SENDER: senders, RECEIVER: receivers}, counts)
            built = None if check else queue.record()  # The check waits for the sort.
            if check and device.to_host(lookups[offsets_name(RECEIVER)].owner[-1:])[0] < senders.size:
                bound = "num_nodes" if num_senders is None else "num_senders"
                _raise_first(device, "senders", senders, bound, counts[SENDER])
                _raise_first(device, "receivers", receivers, "num_nodes", counts[RECEIVER])
        self.__dict__.update(
            _device=device,
            _counts=counts | {EDGE: senders.size},
            _key=(device.number, *counts.values(), senders.size),
            _lookups=lookups,
            _addresses={},
            _built=built,
            _place=queue.key[0],
            _home=weakref.ref(queue.owner),
            _captured=queue.capturing,
            _uses={weakref.ref(queue.owner): built} if built else {},
        )

    def _run(self, call: Call, queue: Queue, addresses: Sequence[int], allocate: Allocator | None) -> None:
        """Run a call over these edges, given the addresses of its inputs and outputs."""
        names = call.plan.lookups
        own = self._addresses.get(names)
        if own is None:
            own = self._addresses[names] = [self._lookups[name].address for name in names]
        if not queue.asynchronous:
            call.run(queue, [*addresses, *own], allocate)
            return
        self._enter(queue)
        try:
            call.run(queue, [*addresses, *own], allocate)
        finally:
            self._leave(queue)

    def _enter(self, queue: Queue) -> None:
        """Order a queue after the build."""
        if self._captured and not queue.capturing:
            raise RuntimeError("graph was built during a stream capture; expected it to be used only in that capture")
        if self._built and (queue.capturing or queue.owner is not self._home()):
            queue.wait(self._built)

    def _leave(self, queue: Queue) -> None:
        """Note each stream's last use: once we die, the pool lends our memory to any stream with our own's handle."""
        if queue.capturing:
            MANAGER.hold(queue, self._lookups)
        elif mark := queue.record():
            self._uses[weakref.ref(queue.owner)] = mark
            for owner, earlier in list(self._uses.items()) if len(self._uses) > _MOST_MARKS else ():
                if owner() is None and earlier.done():
                    self._uses.pop(owner, None)

    def __del__(self, hold: Any = MANAGER.hold_until) -> None:
        if self.__dict__.get("_uses"):
            hold(self._place, self._lookups, self._uses.values())

    @property
    def num_nodes(self) -> int:
        return self._counts[RECEIVER]

    @property
    def num_senders(self) -> int:
        return self._counts[SENDER]

    @property
    def num_edges(self) -> int:
        """Dropped edges count too: y and w have a row for each."""
        return self._counts[EDGE]

    def to(self, *, like: Any) -> Graph:
        """The same graph for arrays of the library and device of `like`."""
        device = device_of("like", like)
        if device == self._device:
            return self
        state = self._host_arguments()
        with device.active():
            moved = {name: device.from_host(state[name]) for name in ("senders", "receivers")}
        return Graph(**(state | moved), check=False)

    def _host_arguments(self) -> dict[str, Any]:
        """Constructor arguments for an equal graph, with -1 on dropped edges."""
        state: dict[str, Any] = {"num_nodes": self.num_nodes, "num_senders": self.num_senders}
        with self._device.active() as queue:
            self._enter(queue)
            for name, owner, index in (("senders", RECEIVER, SENDER), ("receivers", SENDER, RECEIVER)):
                order, rows = (self._device.to_host(self._lookups[lookup_name(owner, n)].owner) for n in (EDGE, index))
                state[name] = np.empty_like(rows)
                state[name][order] = rows
        return state

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a Graph is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete {name}: a Graph is immutable")

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_senders={self.num_senders}, num_edges={self.num_edges})"

    def __copy__(self) -> Graph:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold NumPy arrays, so that they open where there is no GPU."""
        return {"format": _FORMAT, **self._host_arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("format")) != _FORMAT:
            raise ValueError(f"the pickled Graph has format {version}; expected {_FORMAT}: upgrade gpuconv")
        Graph.__init__(self, **arguments, check=False)


def sort_edges(device: Device, queue: Queue, indices: Mapping[str, Any], counts: Mapping[str, int]) -> dict[str, View]:
    """The edges in the order of each index, as the arrays that kernels walk."""
    edges = next(iter(indices.values())).size
    lookups = {name: device.view(device.empty((n,), np.int32)) for name, n in array_lengths(counts, edges).items()}
    views = {name: (device.view(array), array.itemsize) for name, array in indices.items()}
    scratch: list[View] = []

    def allocate(size: int) -> View:
        scratch.append(queue.allocate(size))
        return scratch[-1]

    if edges:
        device.runtime.load_sort(queue.capturing)
        device.runtime.sort(views, counts, edges, lookups, allocate)
    else:
        for view in lookups.values():
            view.owner.fill(0)
    MANAGER.hold(queue, (scratch, views, lookups) if queue.capturing else scratch)
    return lookups


def _raise_first(device: Device, name: str, array: Any, bound: str, count: int) -> None:
    values = device.to_host(array)
    outside = np.flatnonzero((values < 0) | (values >= count))
    if outside.size:
        raise IndexError(f"{name}[{outside[0]}] is {values[outside[0]]}; expected 0 <= index < {bound} = {count}")

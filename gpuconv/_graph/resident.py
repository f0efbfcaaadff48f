"""A Graph's sorted edges as NumPy or CuPy arrays, with the ordering of the streams that use them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop.device import Device
from ..kernels.form.csr import array_lengths, offsets_name
from ..kernels.form.form import EDGE, RECEIVER, SENDER
from ..kernels.form.terms import TYPES
from ..kernels.runtime.call import Call
from ..kernels.runtime.protocols import Queue, View
from ..kernels.runtime.workspace import MANAGER, Shared


class Resident:
    def __init__(self, device: Device, senders: Any, receivers: Any, counts: Mapping[str, int], check: bool) -> None:
        with device.active() as queue:
            if check and queue.capturing:
                raise RuntimeError(
                    "check is True during a stream capture; expected False, as checking waits for the device"
                )
            self.lookups = sort_edges(device, queue, {SENDER: senders, RECEIVER: receivers}, counts)
            self._shared = Shared(self.lookups)
            self._built = None if check else self._shared.used_on(queue)  # The check waits for the sort.
            self._captured = device.capture_point() if queue.capturing else None
            offsets = self.lookups[offsets_name(RECEIVER)].owner
            self.refused = check and device.to_host(offsets[-1:])[0] < senders.size
            """Whether the check found an index out of range."""
        self.device = device
        self.counts = {**counts, EDGE: senders.size}
        self.key = (device.number, *self.counts.values())
        self._addresses: dict[tuple[str, ...], list[int]] = {}
        self._home = weakref.ref(queue.owner)

    def run(self, call: Call, queue: Queue, addresses: Sequence[int]) -> None:
        """Run a call over these edges, given the addresses of its Plan's `arrays`."""
        names = call.plan.lookups
        own = self._addresses.get(names)
        if own is None:
            own = self._addresses[names] = [self.lookups[name].address for name in names if name != TYPES]
        if not queue.asynchronous:
            call.run(queue, [*addresses, *own])
            return
        self._enter(queue)
        try:
            call.run(queue, [*addresses, *own])
        finally:
            self._shared.used_on(queue)

    def to_host(self) -> dict[str, NDArray[Any]]:
        with self.device.active() as queue:
            self._enter(queue)
            return {name: self.device.to_host(view.owner) for name, view in self.lookups.items()}

    def _enter(self, queue: Queue) -> None:
        """Order a queue after the build."""
        if self._captured and not self._captured.follow():
            raise RuntimeError("graph was built during a stream capture; expected it to be used only in that capture")
        if self._built and (queue.capturing or queue.owner is not self._home()):
            queue.wait(self._built)


def sort_edges(device: Device, queue: Queue, indices: Mapping[str, Any], counts: Mapping[str, int]) -> dict[str, View]:
    """The edges in the order of each index, as the arrays that kernels walk."""
    edges = next(iter(indices.values())).size
    lookups = {name: device.view(device.empty((n,), np.int32)) for name, n in array_lengths(counts, edges).items()}
    views = {name: (device.view(array), array.itemsize) for name, array in indices.items()}
    scratch = None
    if edges:
        device.runtime.load_sort(queue.capturing)
        scratch = queue.allocate(size) if (size := device.runtime.sort_bytes(edges, len(indices))) else None
        device.runtime.sort(views, counts, edges, lookups, scratch.address if scratch else 0)
    else:
        for view in lookups.values():
            view.owner.fill(0)
    MANAGER.hold(queue, (scratch, views, lookups) if queue.capturing else scratch)
    return lookups

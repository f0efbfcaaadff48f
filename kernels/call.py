"""A Form made ready for one set of sizes: only addresses remain to be supplied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from . import cache
from .arena import LimitError
from .form import EDGE
from .lazy import lazy
from .runtime import Queue, Runtime
from .settings import Settings
from .tiles import OVERHANG
from .walk import offsets_name
from .workspace import MANAGER


class Call:
    """There has to be at least one edge. `strides` are those of the Plan's inputs and outputs, in elements."""

    def __init__(
        self,
        runtime: Runtime,
        problem: cache.Problem,
        counts: Mapping[str, int],
        strides: Mapping[str, int],
        settings: Settings,
        capturing: bool = False,
    ) -> None:
        assert counts[EDGE] > 0
        problem, arena = cache.lay_out(problem, runtime.tuning, counts, settings, runtime.workers(settings.threads))
        self.plan, self.size = arena.plan, arena.size
        self._limit = settings.workspace_limit and max(settings.workspace_limit, arena.size)
        fixed = {f"{name}_stride": stride for name, stride in strides.items()}
        fixed |= {block.name: block.offset for block in arena.blocks}
        rounds = ((launches, fixed | arguments) for launches, arguments in arena.rounds())
        self._launch = cache.program(runtime, problem, arena.lean, capturing=capturing).bind(rounds, arena.workers)
        self._runtime = runtime
        self._arguments = replace(problem, scatters=False), counts, strides, settings
        watched = self.plan.scattered if counts[EDGE] > OVERHANG and problem.dtype != "float64" else ()
        self._watched = [(self.plan.addresses.index(offsets_name(index)), counts[index]) for index in watched]

    @lazy
    def _unscattered(self) -> Call:
        try:
            return Call(self._runtime, *self._arguments)
        except LimitError:
            return self

    def run(self, queue: Queue, addresses: Sequence[int], scratch: int | None = None) -> None:
        """Takes addresses: of the Plan's inputs, outputs and lookups, and of `size` bytes unless it leases them."""
        call = self
        # Only its owner can cut a long row. Scattered to edge by edge, it would lose digits in float32.
        if self._watched and any(self._runtime.longest_row(addresses[at], n) > OVERHANG for at, n in self._watched):
            call = self._unscattered
        if not call.size or (scratch is not None and call.size <= self.size):
            call._launch([*addresses, scratch or 0])
            return
        lease = MANAGER.lease(queue, call.size, call._limit)
        try:
            call._launch([*addresses, lease.view.address])
        finally:
            MANAGER.give_back(queue, lease)

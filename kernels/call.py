"""A Form made ready for one set of sizes: only addresses remain to be supplied."""

from __future__ import annotations

from collections.abc import Mapping

from . import cache
from .form import EDGE
from .runtime import Queue, Runtime
from .settings import Settings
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
        self.launch = cache.program(runtime, problem, arena.lean, capturing=capturing).bind(rounds, arena.workers)
        """Takes the addresses of the Plan's inputs, outputs and lookups, and then that of `size` bytes of scratch."""

    def run(self, queue: Queue, addresses: list[int]) -> None:
        """Launch with scratch from the workspace manager."""
        if not self.size:
            self.launch([*addresses, 0])
            return
        lease = MANAGER.lease(queue, self.size, self._limit)
        try:
            self.launch([*addresses, lease.view.address])
        finally:
            MANAGER.give_back(queue, lease)

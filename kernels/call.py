"""A Form made ready for one set of sizes: only addresses remain to be supplied."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from . import cache
from .arena import fit
from .form import EDGE
from .runtime import Allocator, Queue, Runtime
from .workspace import MANAGER


class Call:
    """There has to be at least one edge. `strides` are those of the Plan's inputs and outputs, in elements."""

    def __init__(
        self,
        runtime: Runtime,
        problem: cache.Problem,
        counts: Mapping[str, int],
        strides: Mapping[str, int],
        *,
        limit: int | None,
        threads: int | None,
        capturing: bool = False,
    ) -> None:
        assert counts[EDGE] > 0
        arena = fit(partial(cache.plan, problem, runtime.tuning), counts, limit, runtime.workers(threads))
        self.plan, self.size = arena.plan, arena.size
        self._limit = limit
        fixed = {f"{name}_stride": stride for name, stride in strides.items()}
        fixed |= {block.name: block.offset for block in arena.blocks}
        rounds = ((launches, fixed | arguments) for launches, arguments in arena.rounds())
        self._launch = cache.program(runtime, problem, arena.lean, capturing=capturing).bind(rounds, arena.workers)

    def run(self, queue: Queue, addresses: list[int], allocate: Allocator | None = None) -> None:
        """`addresses` are those of the Plan's inputs, outputs and lookups.

        Scratch is leased from the workspace manager, unless the caller has an allocator of its own.
        """
        if allocate or not self.size:
            scratch = allocate(self.size) if allocate else None
            self._launch([*addresses, scratch.address if scratch else 0])
            return
        lease = MANAGER.lease(queue, self.size, self._limit)
        try:
            self._launch([*addresses, lease.view.address])
        finally:
            MANAGER.give_back(queue, lease)

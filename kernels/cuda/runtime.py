"""A CUDA device as a Runtime: compiles kernels, and launches them on the current stream."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.kernel import Kernel
from ..ir.plan import MOVING, WORKSPACE, Launch, Plan, Round
from ..ir.script import Script
from ..ir.tiles import TILE_LENGTH
from ..runtime import disk
from ..runtime.protocols import Indices, Launcher, LoadedCode, NotCompiledError, Views
from ..tuning import Tuning
from . import nvrtc, sort
from .driver import Driver, Function
from .emit import emit
from .geometry import geometry


@dataclass(frozen=True)
class CudaRuntime:
    driver: Driver
    tuning: Tuning
    _sort: dict[str, Function] = field(default_factory=dict, compare=False, repr=False)

    def workers(self, threads: int | None) -> int:
        return 1

    def compiler(self) -> str:
        return f"sm_{self.driver.architecture()} {nvrtc.version(self.driver.cupy)}"

    def _build(self, source: str) -> bytes:
        return nvrtc.build(self.driver.cupy, source, nvrtc.target(self.driver.cupy, self.driver.architecture()))[0]

    def compile(self, plan: Plan, kernels: Sequence[Kernel]) -> bytes:
        return self._build(emit(plan, kernels, self.tuning)) if kernels else b""

    def load(self, plan: Plan, code: bytes) -> LoadedCode:
        functions = self.driver.load(code, [launch.name for launch in plan.launches]) if code else {}
        return _LoadedCode(plan, functions, self.tuning)

    def replay(self, script: Script, workers: int) -> Launcher:
        return _Replay(self.driver, script)

    def expect_writes(self, address: int, size: int) -> None:
        """Device memory takes no page faults."""

    def longest_row(self, offsets: int, rows: int) -> int:
        raise AssertionError("reading the offsets would wait for the device")

    def sort_bytes(self, edges: int, indices: int) -> int:
        return sort.scratch_offsets(edges, indices)[-1]

    def load_sort(self, capturing: bool = False) -> Mapping[str, Function]:
        if not self._sort:
            if capturing:
                raise NotCompiledError
            code = disk.cached(f"sort {self.compiler()}", lambda: self._build(sort.source()))
            self._sort.update(self.driver.load(code, sort.kernel_names()))
        return self._sort

    def sort(self, indices: Indices, counts: Mapping[str, int], edges: int, results: Views, scratch: int) -> None:
        sort.sort(self.load_sort(), indices, counts, edges, results, scratch)


@dataclass(frozen=True)
class _LoadedCode:
    plan: Plan
    functions: Mapping[str, Function]
    tuning: Tuning

    def bind(self, rounds: Iterable[Round], workers: int) -> Launcher:
        tables = []
        for one in rounds:
            launches = [self._bound(self.plan.launches[number], one.arguments) for number in one.launches]
            tables.append(([launch for launch in launches if launch], one.shifts))

        def run(addresses: Sequence[int]) -> None:
            for table, shifts in tables:
                for shift in shifts:
                    for function, grid, threads, pointers, integers in table:
                        where = [addresses[at] + offset for at, offset in pointers]
                        function(grid, threads, where, [value + shift * moves for value, moves in integers])

        return run

    def _bound(self, launch: Launch, arguments: Mapping[str, int]) -> _BoundLaunch | None:
        if not (shape := geometry(launch, arguments, self.tuning, self.plan.dtype)):
            return None
        addresses, names, scalars = self.plan.addresses, launch.parameters.names, launch.parameters.scalars
        pointers = [
            (addresses.index(name), 0) if name in addresses else (addresses.index(WORKSPACE), arguments[name])
            for name in names[: len(names) - len(scalars)]
        ]
        integers = [(arguments[name], name in MOVING) for name in scalars]
        return _BoundLaunch(self.functions[launch.name], *shape, pointers, integers)


class _Replay:
    """A Script as one captured graph, which is captured again only if an address changes."""

    def __init__(self, driver: Driver, script: Script) -> None:
        self._driver, self._script = driver, script
        self._addresses: Sequence[int] | None = None

    def __call__(self, addresses: Sequence[int]) -> None:
        if addresses != self._addresses:
            self._graph, self._addresses = self._driver.captured(lambda: self._launch(addresses)), addresses
        self._graph()

    def _launch(self, addresses: Sequence[int]) -> None:
        for run, arguments in self._script.in_order(addresses):
            plan = run.code.plan
            whole = Round(range(len(plan.launches)), {TILE_LENGTH.text: 1} | arguments, 1)
            run.code.bind([whole], 1)([arguments.get(name, 0) for name in plan.addresses])


class _BoundLaunch(NamedTuple):
    function: Function
    grid: tuple[int, int]
    threads: int
    pointers: list[tuple[int, int]]
    """Each is one of the call's addresses, plus an offset if it is a workspace buffer."""
    integers: list[tuple[int, bool]]
    """Each with whether it moves on from tile to tile."""

"""Launches a Plan's kernels, and the sort's, on a CUDA device's current stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..ir import count_of
from ..plan import Plan
from ..runtime import Allocate, Launch, View
from ..tuning import Tuning
from . import sort
from .driver import Driver
from .emit import emit, geometry


@dataclass(frozen=True)
class CudaRuntime:
    driver: Driver
    tuning: Tuning

    def workers(self, threads: int | None) -> int:
        return 1

    def compile(self, plan: Plan) -> Launch:
        module = self.driver.module(emit(plan.kernels, plan.itemsize, self.tuning))
        functions = [self.driver.function(module, kernel.name) for kernel in plan.kernels]

        def launch(arguments: Mapping[str, int], workers: int) -> None:
            for kernel, function in zip(plan.kernels, functions, strict=True):
                if rows := arguments[count_of(kernel.index).text]:
                    values = [arguments[name] for name in kernel.parameters.names]
                    addresses = len(values) - len(kernel.parameters.scalars)
                    grid, threads = geometry(kernel, rows, self.tuning)
                    self.driver.launch(function, grid, threads, values[:addresses], values[addresses:])

        return launch

    def sort(
        self,
        indices: Mapping[str, tuple[View, int]],
        counts: Mapping[str, int],
        edges: int,
        results: Mapping[str, View],
        allocate: Allocate,
    ) -> None:
        def launch(name: str, blocks: int, threads: int, addresses: Sequence[int], integers: Sequence[int]) -> None:
            self.driver.launch(_sort_function(self.driver, name), (blocks,), threads, addresses, integers)

        sort.sort(launch, indices, counts, edges, results, allocate)


@cache
def _sort_module(driver: Driver) -> Any:
    return driver.module(sort.source())


@cache
def _sort_function(driver: Driver, name: str) -> Any:
    return driver.function(_sort_module(driver), name)

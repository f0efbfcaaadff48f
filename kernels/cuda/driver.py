"""Every call into CuPy that allocates, compiles, launches or orders work."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

OPTIONS = ("--std=c++17",)


@dataclass(frozen=True)
class Driver:
    """One device of a module that behaves as `cupy` does."""

    cupy: Any
    index: int

    def current(self) -> AbstractContextManager[Any]:
        """Make this device current. Every other method has to be called within that."""
        return self.cupy.cuda.Device(self.index)  # type: ignore[no-any-return]

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.cupy.empty(shape, dtype=dtype)

    def module(self, source: str) -> Any:
        return self.cupy.RawModule(code=source, options=OPTIONS)

    def function(self, module: Any, name: str) -> Any:
        return module.get_function(name)

    def launch(
        self, function: Any, grid: tuple[int, ...], threads: int, addresses: Sequence[int], integers: Sequence[int]
    ) -> None:
        """On the current stream. CuPy checks no argument against the signature, so each gets its exact type."""
        function(grid, (threads,), (*map(np.uint64, addresses), *map(np.int64, integers)))

    def record(self) -> Any:
        """An event after all that the current stream has been given."""
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record(self.cupy.cuda.get_current_stream())
        return event

    def wait(self, event: Any) -> None:
        self.cupy.cuda.get_current_stream().wait_event(event)

    def synchronize(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def name(self) -> str:
        return str(self.cupy.cuda.runtime.getDeviceProperties(self.index)["name"].decode())


@dataclass(frozen=True)
class Resources:
    """What ptxas reports of one kernel."""

    registers: int
    spill_bytes: int
    stack_bytes: int


def resources(source: str, architecture: str) -> dict[str, Resources]:
    """Compile to a cubin with the options that `RawModule` uses. Needs NVRTC, but no GPU or driver."""
    nvrtc = importlib.import_module("cupy.cuda").nvrtc
    program = nvrtc.createProgram(source, "gpuconv.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"])
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"NVRTC cannot compile for {architecture}: {nvrtc.getProgramLog(program)}") from error
        log = nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)
    pattern = r"properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    return {
        name: Resources(int(registers), int(spill), int(stack))
        for name, stack, spill, registers in re.findall(pattern, log, re.DOTALL)
    }

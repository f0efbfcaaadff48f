"""Shares out a Plan's rows among threads, and sorts edges, on the CPU."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..form import EDGE
from ..ir import PARTS, count_of
from ..plan import Plan
from ..runtime import Allocate, Launch, View
from ..tuning import Tuning
from ..walk import lookup_name, offsets_name
from . import pool
from .emit import emit, table_names
from .jit import Library, Processor

# A thread takes some 100 microseconds to wake: it has to get this many elements to earn that back.
_WORK_PER_THREAD = 1 << 19
_TASKS_PER_THREAD = 16


@dataclass(frozen=True)
class CpuRuntime:
    processor: Processor
    tuning: Tuning

    def workers(self, threads: int | None) -> int:
        return threads or pool.available_cores()

    def compile(self, plan: Plan) -> Launch:
        library = Library(emit(plan.kernels, plan.itemsize), self.processor)
        names = table_names(plan.kernels)
        loads = [(k.work, count_of(EDGE if k.walks else k.index).text) for k in plan.kernels]

        def launch(arguments: Mapping[str, int], workers: int) -> None:
            work = sum([size * arguments[count] for size, count in loads])
            threads = max(1, min(workers, work // _WORK_PER_THREAD))
            table = array("q", [arguments[name] for name in names])
            for kernel in plan.kernels:
                runs, spans = 1 if threads == 1 else threads * _TASKS_PER_THREAD, 1
                if kernel.scatters:
                    # Columns write apart, so giving them to different threads changes no bits. It does
                    # read memory in a worse order, and is done only where threads would stand idle.
                    runs = arguments[PARTS.text]
                    spans = kernel.columns if threads >= 2 * runs else 1
                table.extend((runs, spans, 0, 0))
            pool.run(library, table, threads)

        return launch

    def sort(
        self,
        indices: Mapping[str, tuple[View, int]],
        counts: Mapping[str, int],
        edges: int,
        results: Mapping[str, View],
        allocate: Allocate,
    ) -> None:
        given = {name: _array(view.address, edges, itemsize) for name, (view, itemsize) in indices.items()}
        kept = np.logical_and.reduce([(given[name] >= 0) & (given[name] < counts[name]) for name in given])
        rows = {name: np.where(kept, index, -1).astype(np.int32) for name, index in given.items()}
        for owner, count in counts.items():
            keys = np.where(kept, rows[owner], count)
            # NumPy's stable sort of 16-bit keys is a radix sort, so this takes linear time.
            order = np.argsort(keys.astype(np.uint16), kind="stable")
            if count >= 1 << 16:
                order = order[np.argsort((keys[order] >> 16).astype(np.uint16), kind="stable")]
            offsets = _array(results[offsets_name(owner)].address, count + 1)
            offsets[0] = 0
            offsets[1:] = np.cumsum(np.bincount(keys, minlength=count + 1)[:count])
            _array(results[lookup_name(owner, EDGE)].address, edges)[:] = order
            for name in rows.keys() - {owner}:
                _array(results[lookup_name(owner, name)].address, edges)[:] = rows[name][order]


def _array(address: int, length: int, itemsize: int = 4) -> NDArray[Any]:
    return np.frombuffer(memoryview((ctypes.c_char * (length * itemsize)).from_address(address)), f"i{itemsize}")

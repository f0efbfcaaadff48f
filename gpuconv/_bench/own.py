"""Measures gpuconv itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._conv import conv, conv_vjp
from .._graph import Graph
from .._lowering import backward_form, forward_form
from .._options import Options
from .._reference import TOLERANCES
from ..interop.device import Device
from ..kernels.costs import operand_bytes
from ..kernels.cpu.pool import available_cores
from . import meters
from .case import Case
from .floor import Floor

_MATRIX_SIZES = {"cpu": 768, "cuda": 4096}


class Calls:
    """The calls that a user would make on one case, each waited for. They allocate their outputs."""

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        self.case, self.device, self.threads = case, device, threads
        self.x, self.y, self.w, self.dz = map(device.from_host, case.inputs.values())
        self.senders, self.receivers = map(device.from_host, (case.neighbours.senders, case.neighbours.receivers))
        self.graph = self.sort()

    def sort(self) -> Graph:
        return Graph(senders=self.senders, receivers=self.receivers, num_nodes=self.case.nodes)

    def forward(self, threads: int | None = None) -> Any:
        z = conv(self.case.tp, self.x, self.y, self.w, self.graph, options=Options(threads=threads or self.threads))
        self.device.synchronize()
        return z

    def backward(self, threads: int | None = None) -> tuple[Any, ...]:
        options = Options(threads=threads or self.threads)
        gradients = conv_vjp(self.case.tp, self.x, self.y, self.w, self.graph, self.dz, options=options)
        self.device.synchronize()
        return gradients

    def both(self, threads: int | None = None) -> tuple[Any, ...]:
        return self.forward(threads), *self.backward(threads)

    def error(self) -> float:
        rows = self.case.reference.rows
        results = zip("zxyw", self.both(), strict=True)
        return self.case.reference.error(
            {n: self.device.to_host(r[self.device.from_host(rows[n])]) for n, r in results}
        )

    def peak(self) -> int | None:
        xp = self.device.namespace
        return meters.host_peak(self.both) if xp is np else meters.cupy_peak(xp, self.both)


def measure(case: Case, device: Device, threads: int, budget: float, larger: Case | None = None) -> dict[str, Any]:
    """Times are in seconds. `larger` is the same problem on more atoms."""
    on_cpu = device.namespace is np
    calls = Calls(case, device, threads)
    first = {"forward": meters.seconds(calls.forward), "backward": meters.seconds(calls.backward)}
    error, peak = calls.error(), calls.peak()
    floor = Floor(device, calls.w, threads, _MATRIX_SIZES["cpu" if on_cpu else "cuda"])
    jobs = {"forward": calls.forward, "backward": calls.backward, "both": calls.both, "graph": calls.sort, **floor.jobs}
    more_threads = min(2 * threads, available_cores()) if on_cpu else threads
    if more_threads > threads:
        jobs["threaded forward"] = lambda: calls.forward(more_threads)
        jobs["threaded backward"] = lambda: calls.backward(more_threads)
    times = meters.medians(jobs, budget)

    forms = {"forward": forward_form(case.tp._product), "backward": backward_form(case.tp._product, ("x", "y", "w"))}
    counts, itemsize = calls.graph._counts, calls.w.itemsize
    outputs = sum(operand_bytes(form, form.wanted, counts, itemsize) for form in forms.values())
    result = {
        "status": "ok" if error <= TOLERANCES[case.dtype] else "wrong",
        "device": device.name,
        "error": error,
        **{name: times[name] for name in ("forward", "backward", "both", "graph")},
        "first_call": first,
        "peak_bytes": peak,
        "extra_over_w": None if peak is None else max(0, peak - outputs) / (calls.w.size * itemsize),
        "floor": {name: floor.seconds(times, form, counts, itemsize) for name, form in forms.items()},
    }
    if more_threads > threads:
        result["threading"] = {
            "threads": more_threads,
            **{name: times[name] / times[f"threaded {name}"] for name in forms},
        }
    if larger:
        big = Calls(larger, device, threads)
        pair = meters.medians({"small": calls.both, "large": big.both}, budget)
        big_peak = big.peak()
        result["scaling"] = {
            "atoms": larger.nodes,
            "time": pair["large"] / pair["small"],
            "memory": big_peak / peak if big_peak and peak else None,
        }
    return result

"""The floor: the least time that any kernel could take on this device.

It is the larger of two times: reading each input and writing each output once, and the necessary
multiply-adds at the rate of a large matrix product.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..interop.device import Device
from ..kernels.costs import multiply_adds, operand_bytes
from ..kernels.form import Form
from .meters import Job


class Floor:
    """Jobs that measure the device's rates on an array like `w`, to be timed beside the kernels."""

    def __init__(self, device: Device, w: Any, threads: int, matrix_size: int) -> None:
        xp = device.namespace
        self._size, self._matrix_size = w.size * w.itemsize, matrix_size
        target = device.empty(w.shape, w.dtype)
        left = device.from_host(np.random.default_rng(0).standard_normal((matrix_size,) * 2).astype(w.dtype))
        right, product = left.copy(), left.copy()

        def finished(job: Job) -> Job:
            return lambda: (job(), device.synchronize())

        def on_threads(work: Callable[[slice], Any]) -> Job:
            if threads == 1:
                return lambda: work(slice(None))
            pool = ThreadPoolExecutor(threads)
            shares = [slice(len(w) * n // threads, len(w) * (n + 1) // threads) for n in range(threads)]
            return lambda: list(pool.map(work, shares))

        self.jobs: dict[str, Job] = {"matrix product": finished(lambda: xp.matmul(left, right, out=product))}
        if xp is np:
            # NumPy's max and memset run at the speed of memory; its sum does not.
            self.jobs["read"] = on_threads(lambda rows: w[rows].max(initial=0))
            self.jobs["write"] = on_threads(lambda rows: target[rows].view(np.uint8).fill(0))
        else:
            self.jobs["copy"] = finished(lambda: xp.copyto(target, w))

    def seconds(
        self, times: Mapping[str, float], form: Form, counts: Mapping[str, int], itemsize: int
    ) -> dict[str, float]:
        """The two bounds for a Form, given the `times` of `jobs`."""
        read, write = (times["copy"] / 2,) * 2 if "copy" in times else (times["read"], times["write"])
        inputs, outputs = (operand_bytes(form, names, counts, itemsize) for names in (form.inputs, form.wanted))
        return {
            "memory": (inputs * read + outputs * write) / self._size,
            "arithmetic": multiply_adds(form, counts) * times["matrix product"] / self._matrix_size**3,
        }

"""Measures one contender in a process of its own: `python -m gpuconv._bench.worker TASK RESULT`.

That gives each one cold caches, its own thread pools and its own memory, and contains a crash.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..interop import named_device
from . import frameworks, own
from .case import Case
from .peers import ADAPTERS, PEERS
from .studies import STUDIES

OWN = "gpuconv"
OWN_AGAIN = "gpuconv, with a warm disk cache"


@dataclass(frozen=True)
class Task:
    contender: str
    case: Case
    larger: Case | None
    device: str
    threads: int
    budget: float
    training: bool = False


def measure(task: Task) -> dict[str, Any]:
    if task.contender in STUDIES:
        with (device := named_device(task.device)).active():
            return {"status": "ok", "rows": STUDIES[task.contender](task.case, device, task.threads, task.budget)}
    if task.contender in (OWN, OWN_AGAIN):
        device = named_device(task.device)
        with device.active():
            if task.contender == OWN_AGAIN:
                return own.first_result(task.case, device, task.threads)
            return own.measure(task.case, device, task.threads, task.budget, task.larger)
    if task.device == "cpu" and hasattr(os, "sched_setaffinity"):
        # XLA takes its thread count from nothing else.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: task.threads])
    return frameworks.measure(
        (PEERS | ADAPTERS)[task.contender], task.case, task.device, task.threads, task.budget, task.training
    )


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(pickle.loads(Path(sys.argv[1]).read_bytes()))))

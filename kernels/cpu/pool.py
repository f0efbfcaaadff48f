"""Runs GIL-free tasks on several threads.

OpenMP is avoided: it kills forked children and changes other libraries' thread counts.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

MAX_THREADS = 1024


def _reset() -> None:
    global _executor
    _executor = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="gpuconv")


_executor: ThreadPoolExecutor
_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def run(function: Callable[..., object], tasks: Sequence[tuple[int, ...]], workers: int) -> None:
    """Call `function(*task, worker)` for every task. No two calls at once have the same `worker`."""
    pending = deque(tasks)

    def work(worker: int) -> None:
        while True:
            try:
                task = pending.popleft()
            except IndexError:
                return
            function(*task, worker)

    helpers: list[Future[None]] = []
    try:
        for worker in range(1, min(workers, len(tasks))):
            try:
                helpers.append(_executor.submit(work, worker))
            except RuntimeError:
                if not threading.main_thread().is_alive():
                    break  # Python starts no threads once it is exiting.
                raise
        work(0)
    finally:
        pending.clear()
        _join(helpers)


def _join(helpers: Sequence[Future[None]]) -> None:
    """Wait even through Ctrl-C: the caller is about to free memory that the helpers write."""
    interrupt = None
    for helper in helpers:
        while not (helper.cancel() or helper.done()):
            try:
                helper.exception()
            except BaseException as error:
                interrupt = error
    if interrupt:
        raise interrupt
    for helper in helpers:
        if not helper.cancelled():
            helper.result()

"""What a device has to offer, and the way of a Form through it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from .form import EDGE, Form
from .ir import PARTS, count_of
from .plan import Plan, make_plan
from .storage import partial_name
from .tuning import Tuning


class View(NamedTuple):
    """An array with contiguous rows, `stride` elements apart. `owner` keeps its memory alive."""

    address: int
    stride: int
    owner: Any


Allocate = Callable[[int], View]
"""Returns that many bytes of aligned device memory."""

Launch = Callable[[Mapping[str, int], int], None]
"""Runs a Plan's kernels, given their arguments by name and a number of workers."""


class Runtime(Protocol):
    """One device. Hashable, and equal to another only if their compiled code is the same."""

    def __hash__(self) -> int: ...

    @property
    def tuning(self) -> Tuning: ...

    def compile(self, plan: Plan) -> Launch: ...

    def workers(self, threads: int | None) -> int: ...

    def sort(
        self,
        indices: Mapping[str, tuple[View, int]],
        counts: Mapping[str, int],
        edges: int,
        results: Mapping[str, View],
        allocate: Allocate,
    ) -> None:
        """Fill the arrays of `walk.array_lengths` from contiguous indices, each given with its item size."""


@lru_cache(maxsize=256)
def _compiled(runtime: Runtime, form: Form, owners: tuple[str, ...], itemsize: int) -> tuple[Plan, Launch]:
    plan = make_plan(form, owners, runtime.tuning, itemsize)
    return plan, runtime.compile(plan)


def execute(
    runtime: Runtime,
    form: Form,
    itemsize: int,
    *,
    inputs: Mapping[str, View],
    outputs: Mapping[str, View],
    owners: tuple[str, ...],
    lookups: Mapping[str, View],
    counts: Mapping[str, int],
    allocate: Allocate,
    threads: int | None = None,
) -> None:
    """Write every wanted partial into `outputs`. There has to be at least one edge."""
    assert counts[EDGE] > 0
    plan, launch = _compiled(runtime, form, owners, itemsize)
    workers = runtime.workers(threads)
    workspace = plan.workspace(counts, workers)
    scratch = allocate(workspace.size)
    arguments = {name: scratch.address + offset for name, (offset, _) in workspace.buffers.items()}
    arguments[PARTS.text] = workspace.parts
    for index, count in counts.items():
        arguments[count_of(index).text] = count
    for name, view in (*inputs.items(), *lookups.items(), *((partial_name(n), v) for n, v in outputs.items())):
        arguments[name] = view.address
        arguments[f"{name}_stride"] = view.stride
    launch(arguments, workers)

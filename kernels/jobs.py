"""Kernels that work on rows one by one, and so need no owner: a list of jobs over runs of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .block import Block
from .definitions import Span
from .form import EDGE, SHARED
from .ir import COLUMN, COLUMN_END, TASK, Expr, For, If, Kernel, Let, Lookup, Name, Statement, Store, count_of, op
from .moves import runs_of
from .storage import Storage
from .tiles import OWN_BEGIN, OWN_END, REACH, own_positions
from .tuning import Tuning
from .walk import lookup_name

JOB = Name("job")
LOW, HIGH = Name("low"), Name("high")
"""The task's rows. Edges go by position."""


@dataclass(frozen=True)
class Job:
    """A body that runs for each JOB below `count`, in any order. `work` is roughly the time per row of all of them."""

    count: int
    body: Sequence[Statement]
    work: int


class Array(NamedTuple):
    """A span, and the buffer that holds it."""

    storage: Storage
    span: Span


def add_to_slice(block: Block, target: Array, at: Expr, values: Sequence[tuple[int, Expr]], width: int) -> None:
    """Adds to the task's slice of a shared partial: `width` sums, and then what rounding has taken from each."""
    pointer = block.pointer(target.storage.name, TASK * (2 * width) + at + target.span.offset)
    for offset, value in values:
        total, lost = block.load(pointer, 1, [offset, width + offset])
        term = block.compute("add", value, lost)
        new = block.compute("add", total, term)
        block.statements.append(Store(pointer, 1, ((offset, new), (width + offset, term - (new - total)))))


class Split(NamedTuple):
    """How rows are shared among tasks: in runs of `rows`, or in `slices` runs however many there are."""

    rows: int = 0
    slices: int = 0


@dataclass(frozen=True)
class Domain:
    """The rows of an index. Those of EDGE are the positions of one tile of the owner's order."""

    index: str
    owner: str
    tuning: Tuning
    itemsize: int

    def lanes(self, channels: int) -> int:
        return self.tuning.lanes(channels, self.itemsize)

    def index_at(self, index: str, row: Expr) -> Expr:
        """The row of some index that goes with one of the domain's."""
        if self.index != EDGE or index == self.owner == EDGE:
            return row
        return Lookup(lookup_name(self.owner, index), row)

    def start(self, array: Array, row: Expr) -> Expr:
        """The element at which a span starts. Storages that do not go by their index never evaluate the look-up."""
        storage = array.storage
        return op("add", storage.row(self.index_at(storage.index, row), position=row), array.span.offset)

    def kernel(self, name: str, split: Split, jobs: Sequence[Job], writes: frozenset[str]) -> Kernel:
        index = REACH if self.index == EDGE else self.index
        body: list[Statement] = own_positions(self.owner) if self.index == EDGE else []
        begin, end = (OWN_BEGIN, OWN_END) if self.index == EDGE else (0, count_of(index))
        if split.slices:
            low, high = (op("div", (end - begin) * task, split.slices) + begin for task in (TASK, TASK + 1))
        else:
            low, high = TASK * split.rows + begin, op("min", LOW + split.rows, end)
        loops: list[Statement] = []
        columns = 0
        for job in jobs:
            loops.append(For(JOB, op("max", COLUMN - columns, 0), op("min", COLUMN_END - columns, job.count), job.body))
            columns += job.count
        body += [Let(LOW, low), Let(HIGH, high), If(op("lt", LOW, HIGH), loops)]
        tasks = split.slices or runs_of(count_of(index), split.rows)
        return Kernel(name, index, columns, body, writes, sum(job.work for job in jobs), own_tasks=tasks)

    @property
    def shared(self) -> Domain:
        return Domain(SHARED, self.owner, self.tuning, self.itemsize)


@dataclass(frozen=True)
class Strip:
    """`count` runs of `vectors` steps each, from channel `first` on. A last, partly filled step is a Strip alone."""

    first: int
    vectors: int
    count: int
    active: int | None


def strips(channels: int, lanes: int, most: int) -> list[Strip]:
    steps, tail = divmod(channels, lanes)
    count, rest = divmod(steps, most)
    found = Strip(0, most, count, None), Strip(count * most * lanes, rest, 1, None), Strip(steps * lanes, 1, 1, tail)
    return [strip for strip, present in zip(found, (count, rest, tail), strict=True) if present]

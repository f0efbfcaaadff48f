"""Kernels that work on rows one by one, and so need no owner: a list of jobs over runs of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...form.csr import lookup_name
from ...form.form import EDGE
from ...form.terms import Span
from ...ir.builder import Block
from ...ir.kernel import (
    COLUMN,
    COLUMN_END,
    TASK,
    WARP,
    Afresh,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Lookup,
    Name,
    Statement,
    Store,
    Team,
    count_of,
    op,
    slots_for,
)
from ...ir.tiles import CUT, OWN_BEGIN, OWN_END, REACH, own_positions
from ...schedule.storage import Storage
from ...tuning import Tuning
from ..paths.packing import in_columns, runs_of

JOB = Name("job")
LOW, HIGH = Name("low"), Name("high")
"""The task's rows. Edges go by position."""


@dataclass(frozen=True)
class Job:
    """A body that runs for each JOB below `count`, in any order. `work` is roughly the time per row of all of them."""

    count: int
    body: Sequence[Statement]
    work: int
    writes: tuple[str, ...] = ()
    """Buffers that it writes beside its target."""


class Array(NamedTuple):
    """A span, and the buffer that holds it."""

    storage: Storage
    span: Span


def add_to_slice(block: Block, target: Array, at: Expr, values: Sequence[tuple[int, Expr]], width: int) -> None:
    """Adds to the task's slice of a shared partial: `width` sums, and then what rounding has taken from each."""
    pointer = block.pointer(target.storage.name, TASK * (2 * width) + at + target.span.offset)
    add_compensated(block, pointer, 1, values, width)


def add_compensated(block: Block, pointer: str, stride: int, values: Sequence[tuple[int, Expr]], width: int) -> None:
    for offset, value in values:
        total, lost = block.load(pointer, stride, [offset, width + offset])
        term = block.compute("add", value, lost)
        new = block.compute("add", total, term)
        block.statements.append(Store(pointer, stride, ((offset, new), (width + offset, term - (new - total)))))


class Split(NamedTuple):
    """How rows are shared among tasks: in runs of `rows`, or in at most `slices` runs however many there are."""

    rows: int = 0
    slices: int = 0
    team: Team = WARP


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
        loops: list[Statement] = []
        columns = 0
        for job in jobs:
            if self.tuning.warps:
                loops.append(in_columns(columns, job.count, [Let(JOB, op("int32", COLUMN - columns)), *job.body]))
            else:
                own = op("max", COLUMN - columns, 0), op("min", COLUMN_END - columns, job.count)
                loops.append(For(JOB, *own, job.body))
            columns += job.count
        slots = self.index == EDGE and self.tuning.warps
        tasks = split.slices or runs_of(slots_for(index) if slots else count_of(index), split.rows)
        high = Let(HIGH, op("int32", op("min", LOW + split.rows, end)))
        if split.slices:
            tasks = op("min", runs_of(slots_for(index), CUT), tasks) if slots else tasks
            bounds = (op("int32", op("div", (end - begin) * task, tasks) + begin) for task in (TASK, TASK + 1))
            body += [*map(Let, (LOW, HIGH), bounds), If(op("lt", LOW, HIGH), loops)]
        elif slots:
            first = Name("first")
            inside = [Afresh(), Let(LOW, op("int32", first)), high, *loops]
            body.append(For(first, TASK * split.rows + begin, end, inside, op("mul", tasks, split.rows)))
        else:
            body += [Let(LOW, op("int32", TASK * split.rows + begin)), high, If(op("lt", LOW, HIGH), loops)]
        work = sum(job.work for job in jobs)
        return Kernel(name, index, columns, body, writes, work, own_tasks=tasks, team=split.team)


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

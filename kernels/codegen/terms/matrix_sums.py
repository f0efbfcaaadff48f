"""Where a task adds its rows' share of the partial by a shared matrix, and keeps that addition's rounding error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir.builder import Builder
from ...ir.expressions import Expr, op
from ...ir.kernel import TASK
from ...ir.statements import If, Statement, Store
from ...ir.tiles import OVERHANG
from ...schedule.storage import Storage
from ..buckets import BUCKET, BUCKET_BEGIN, BUCKET_END, SLICE
from ..compensated import add_compensated


class Sums(NamedTuple):
    """The sums are in `buffer` from `start` on. It applies only to tasks for which `test` holds, if there is one."""

    buffer: str
    start: Expr
    width: int = 0
    """If not 0, their errors are this much further on."""
    errors: tuple[str, Expr] | None = None
    """Or they are in a buffer of their own, from some element on. With neither, none are kept."""
    test: Expr | None = None

    def pointers(self, code: Builder, at: Expr) -> tuple[str, str | None]:
        errors = code.pointer(self.errors[0], op("add", self.errors[1], at)) if self.errors else None
        return code.pointer(self.buffer, op("add", self.start, at)), errors

    def add(
        self, code: Builder, pointers: tuple[str, str | None], stride: int, values: Sequence[tuple[int, Expr]]
    ) -> None:
        pointer, errors = pointers
        if errors or self.width:
            add_compensated(code, pointer, stride, values, self.width, errors)
        else:
            code.statements.append(Store(pointer, stride, tuple(values), add=True))

    def guarded(self, statements: Sequence[Statement]) -> list[Statement]:
        return [If(self.test, statements)] if self.test else [*statements]


def in_slices(buffer: str, width: int, types: int) -> list[Sums]:
    """The task's slice is `width` sums, for all types, and then their errors."""
    return [Sums(buffer, SLICE * (2 * width) + BUCKET * (width // types) if types else TASK * (2 * width), width)]


def in_place(buffer: str, errors: Storage) -> list[Sums]:
    """For types whose matrices are too many for slices. `errors` has a row, of one type's size, for each piece.

    A short bucket adds once or twice, and keeps no errors. Of those longer than OVERHANG, no two start in one
    stretch of that length, and none in the overhang itself, so each has a row of its own.
    """
    start, rows = BUCKET * errors.width, BUCKET_END - BUCKET_BEGIN
    own = errors.name, errors.row(op("div", BUCKET_BEGIN, OVERHANG))
    return [Sums(buffer, start, test=op("le", rows, OVERHANG)), Sums(buffer, start, 0, own, op("lt", OVERHANG, rows))]

"""Products with a shared matrix on a GPU, tiled through shared memory.

All three partials of a Mix are C[m, n] = the sum over k of A[m, k] * B[k, n], for some choice of axes. A block of 128
threads makes 64 x 128 or 128 x 64 numbers of C, each thread 8 x 8 in registers. It goes along k in steps of 8, copying
a panel of A and one of B to shared memory and multiplying them there. Four blocks fit a multiprocessor and hide each
other's loads; loading a step ahead would take more than 128 registers.

A thread's own m and n lie 8 or 16 apart, so that neighbouring threads load and store neighbouring numbers. In a panel
they are put side by side, so that a thread reads four with one instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...form.form import EDGE
from ...ir.builder import Block
from ...ir.kernel import (
    SHARED_MEMORY,
    TASK,
    THREAD,
    VECTOR,
    Afresh,
    Barrier,
    Expr,
    For,
    If,
    Lanes,
    Let,
    Load,
    Name,
    Set,
    Statement,
    Store,
    Symbolic,
    Team,
    op,
)
from .matmul import Product
from .rowwise import HIGH, JOB, LOW, Array, Domain, Job, add_compensated

ROWS = 128
"""Of one task."""

_THREADS, _OWN, _DEPTH = 128, 8, 8
_APART = _THREADS // _DEPTH
"""How many threads load one k of a panel."""
# With this much after each k, threads that store different ones meet different banks.
_PADDING = VECTOR
_STEP_REALS = _DEPTH * (128 + 64 + 2 * _PADDING)
# A sum over rows stays in registers for this many, which bounds its rounding error.
_ROWS_PER_SUM = 256

TEAM = Team(_THREADS, 2 * _STEP_REALS)


class _Axis(NamedTuple):
    """One of a matrix's two."""

    length: Expr
    element: Callable[[Expr], Expr]
    """What a place along it adds to the address."""
    stride: int | None = None
    """Between all neighbouring places, if there is one."""
    rows: bool = False


class _Matrix(NamedTuple):
    buffer: str
    first: _Axis
    second: _Axis

    @property
    def turned(self) -> _Matrix:
        return _Matrix(self.buffer, self.second, self.first)


class _Side(NamedTuple):
    """The `length` places along m or n that a block has, from `start` on, and where their panel is."""

    name: str
    start: Expr
    length: int
    offset: int
    thread: Name
    """Which of the `length // 8` threads along this side."""

    def own(self, number: int) -> int:
        """How far one of a thread's places is from its first."""
        vector, within = divmod(number, VECTOR)
        return _APART * number if self.length == 128 else 8 * vector + _APART * within


def jobs(domain: Domain, products: Sequence[Product], at: int, add: bool, width: int) -> Iterator[Job]:
    """The partial by span `at`. That by the matrix is added to the task's slice, whose sums are `width` long."""
    first_row, last_row = (Name("first_row"), Name("last_row")) if at == 1 else (LOW, HIGH)
    triples = []
    for product in products:
        left, right = (_by_rows(domain, a, product.components, first_row, last_row) for a in product[:3:2])
        span = product.matrix.span
        rows, columns = _plain(span.channels, span.channel_stride, span.offset), _plain(product.right.span.channels, 1)
        matrix = _Matrix(product.matrix.storage.name, rows, columns)
        # C by (m, n), A by (m, k) and B by (n, k).
        triples.append([(left, right, matrix), (matrix, left.turned, right.turned), (right, left, matrix.turned)][at])
    result, components = triples[0][0], products[0].components
    height = products[0].left.span.channels if at == 1 else ROWS * components
    breadth = products[0][0 if at == 0 else 2].span.channels  # type: ignore[union-attr]
    tall, wide = min((64, 128), (128, 64), key=lambda shape: -(-height // shape[0]) * -(-breadth // shape[1]))
    across = -(-breadth // wide)

    head = Block("o")
    (band, strip), (down, along) = _divided(head, JOB, across), _divided(head, THREAD, wide // _OWN)
    m = _Side("a", head.integer(op("int32", band * tall)), tall, 0, down)
    n = _Side("b", head.integer(op("int32", strip * wide)), wide, _DEPTH * (tall + _PADDING), along)
    sums = [[Name(f"sum{i}_{j}", real=True) for j in range(_OWN)] for i in range(_OWN)]
    body: list[Statement] = [Let(total, 0.0, mutable=True) for line in sums for total in line]
    body += [Lanes(1, None, [Afresh(), *_multiply(a, b, m, n, sums)]) for _, a, b in triples]
    for i, line in enumerate(sums):
        body.append(_store(result, m, n, i, line, add, width if at == 1 else 0))
    body = [*head.statements, If(op("lt", m.start, result.first.length), body)]
    if at == 1:
        start = Name("sum_start")
        bounds = [
            Let(first_row, op("int32", start)),
            Let(last_row, op("int32", op("min", start + _ROWS_PER_SUM, HIGH))),
        ]
        body = [For(start, LOW, HIGH, [Afresh(), *bounds, *body], _ROWS_PER_SUM)]
    yield Job(-(-height // tall) * across, body, sum(product.work for product in products))


def _plain(length: int, stride: int, offset: int = 0) -> _Axis:
    return _Axis(length, lambda at: op("mul", at, stride) + offset, stride)


def _by_rows(domain: Domain, array: Array, components: int, low: Name, high: Name) -> _Matrix:
    """The first axis has each component of each row, and the second the channels."""
    span = array.span

    def element(at: Expr) -> Expr:
        row = op("div", at, components) if components > 1 else at
        start = domain.start(array, op("int32", low + row))
        return op("add", start, op("sub", at, op("mul", row, components)) * span.component_stride if row != at else 0)

    in_order = components == 1 and array.storage.scratch == ("tile" if domain.index == EDGE else "index")
    rows = _Axis(op("int32", (high - low) * components), element, array.storage.width if in_order else None, True)
    return _Matrix(array.storage.name, rows, _plain(span.channels, span.channel_stride))


def _divided(block: Block, number: Name, by: int) -> tuple[Name, Name]:
    quotient = block.integer(op("div", op("int32", number), by))
    return quotient, block.integer(op("int32", number - quotient * by))


def _whole(axis: _Axis, run: int) -> bool:
    return isinstance(axis.length, int) and axis.length % run == 0


def _clamped(axis: _Axis, at: Expr) -> Symbolic:
    """Past its end, an axis is read at its last place."""
    return op("min", op("int32", at), op("int32", op("sub", axis.length, 1)))


class _Panel:
    """Brings one side's numbers from global to shared memory."""

    def __init__(self, head: Block, matrix: _Matrix, side: _Side) -> None:
        self._matrix, self._side = matrix, side
        # Neighbouring threads go along the axis that is contiguous.
        if matrix.second.stride == 1 or matrix.first.rows:
            self._place, self._k = _divided(head, THREAD, _DEPTH)
        else:
            self._k, self._place = _divided(head, THREAD, _APART)
        axis, first = matrix.first, self._place + side.start
        distances = range(0, side.length, _APART)
        self._loads: list[tuple[Name, int, Expr | None]]
        """Each has a start, an offset, and a test if it may lie past the end. Nothing is stored of such places."""
        if axis.stride:
            start, left = head.integer(axis.element(first)), head.integer(op("int32", op("sub", axis.length, first)))
            whole = _whole(axis, side.length)
            self._loads = [(start, d * axis.stride, None if whole else op("lt", d, left)) for d in distances]
        else:
            self._loads = [(head.integer(axis.element(_clamped(axis, first + d))), 0, None) for d in distances]

    def load(self, block: Block, step: Name) -> list[Expr]:
        """Past the end of k, zeros."""
        depth, k = self._matrix.second, block.integer(op("int32", step * _DEPTH + self._k))
        whole = _whole(depth, _DEPTH)
        at = block.integer(depth.element(k if whole else block.integer(_clamped(depth, k))))
        values: list[Expr] = []
        for number, (start, offset, test) in enumerate(self._loads):
            pointer, value = block.pointer(self._matrix.buffer, start + at), Name(f"{self._side.name}{number}", True)
            loaded = Name(f"{value.text}_loaded", real=True)
            body: list[Statement] = [Load(pointer, 0, ((offset, loaded),)), Set(value, loaded)]
            block.statements += [Let(value, 0.0, mutable=True), *([If(test, body)] if test else body)]
            values.append(value if whole else op("select", op("lt", k, depth.length), value, 0.0))
        return values

    def store(self, block: Block, values: Sequence[Expr], half: Name) -> None:
        side = self._side
        at = op("int32", half + self._k * (side.length + _PADDING) + self._place * VECTOR + side.offset)
        offsets = (j // VECTOR * _APART * VECTOR + j % VECTOR for j in range(len(values)))
        block.statements.append(Store(block.pointer(SHARED_MEMORY, at), 0, tuple(zip(offsets, values, strict=True))))

    def own(self, block: Block, half: Name, k: int) -> list[Name]:
        """The thread's eight numbers."""
        side = self._side
        pointer = block.pointer(SHARED_MEMORY, op("int32", half + side.thread * VECTOR + side.offset))
        start = k * (side.length + _PADDING)
        return block.load(pointer, 0, [start + j // VECTOR * side.length // 2 + j % VECTOR for j in range(_OWN)])


def _multiply(a: _Matrix, b: _Matrix, m: _Side, n: _Side, sums: Sequence[Sequence[Name]]) -> list[Statement]:
    head, each, step = Block("h"), Block("t"), Name("k_step")
    panels = _Panel(head, a, m), _Panel(head, b, n)
    # Steps use two halves of shared memory in turn, and so need only one barrier each.
    half = each.integer(op("int32", (step - op("div", step, 2) * 2) * _STEP_REALS))
    for panel, values in [(panel, panel.load(each, step)) for panel in panels]:
        panel.store(each, values, half)
    each.statements.append(Barrier())
    for k in range(_DEPTH):
        firsts, seconds = (panel.own(each, half, k) for panel in panels)
        for first, line in zip(firsts, sums, strict=True):
            for second, total in zip(seconds, line, strict=True):
                each.increase(total, [first, second])
    steps = op("int32", op("div", op("add", a.second.length, _DEPTH - 1), _DEPTH))
    return [*head.statements, For(step, 0, steps, each.statements), Barrier()]


def _store(result: _Matrix, m: _Side, n: _Side, i: int, sums: Sequence[Name], add: bool, slice_width: int) -> Statement:
    """One line of a thread's sums."""
    row, column, stride = op("int32", m.thread + m.start + m.own(i)), n.thread + n.start, result.second.stride or 0
    block = Block(f"s{i}_")
    at = op("add", result.first.element(row), result.second.element(column))
    pointer = block.pointer(result.buffer, TASK * (2 * slice_width) + at if slice_width else at)
    left = block.integer(op("int32", op("sub", result.second.length, column)))
    for j, total in enumerate(sums):
        own, values = Block(f"s{i}_{j}_"), ((n.own(j) * stride, total),)
        if slice_width:
            add_compensated(own, pointer, 0, values, slice_width)
        else:
            own.statements.append(Store(pointer, 0, values, add))
        whole = _whole(result.second, n.length)
        block.statements += own.statements if whole else [If(op("lt", n.own(j), left), own.statements)]
    return If(op("lt", row, result.first.length), block.statements)

"""Matrix products with a shared operand on a GPU, tiled through shared memory.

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
from ...form.terms.mix import LEFT, MATRIX
from ...ir.builder import Builder
from ...ir.expressions import Expr, Name, Symbolic, op
from ...ir.kernel import SHARED_MEMORY, THREAD, Team
from ...ir.statements import VECTOR, Barrier, For, If, Lanes, Let, Load, Rematerialize, Set, Statement, Store
from ..buckets import BUCKET
from ..rowwise import HIGH, LOCAL_COLUMN, LOW, Domain, StoredSpan, Subkernel
from .matmul import Matmul
from .matrix_sums import Sums

ROWS = 128
"""The rows of one task."""

_THREADS, _PER_THREAD, _DEPTH = 128, 8, 8
_APART = _THREADS // _DEPTH
"""How many threads load one k of a panel."""
# Padding after each k of a panel, so that threads that store different k do not collide in a bank.
_PADDING = VECTOR
_STEP_REALS = _DEPTH * (128 + 64 + 2 * _PADDING)
# A sum stays in registers over this many rows, which bounds its rounding error.
_ROWS_PER_SUM = 256

TEAM = Team(_THREADS, 2 * _STEP_REALS)


class _Axis(NamedTuple):
    """One axis of a matrix in global memory."""

    length: Expr
    element: Callable[[Expr], Expr]
    """What a place along it adds to the address, in elements."""
    stride: int | None = None
    """Between all neighbouring places, if there is one."""
    rows: bool = False
    """Whether it runs over the task's rows."""


class _Matrix(NamedTuple):
    buffer: str
    first: _Axis
    second: _Axis

    @property
    def transposed(self) -> _Matrix:
        return _Matrix(self.buffer, self.second, self.first)


class _Side(NamedTuple):
    """The `length` places along m or n that a block has, from `start` on, and where their panel is."""

    name: str
    start: Expr
    length: int
    offset: int
    thread: Name
    """Which of the `length // 8` threads along this side."""

    def distance(self, number: int) -> int:
        """How far one of a thread's places is from its first."""
        vector, within = divmod(number, VECTOR)
        return _APART * number if self.length == 128 else 8 * vector + _APART * within


def partial(
    domain: Domain, matmuls: Sequence[Matmul], at: int, add: bool, targets: Sequence[Sums] = ()
) -> Iterator[Subkernel]:
    """The partial by span `at`. The matrix's is added to `targets`."""
    first_row, last_row = (Name("first_row"), Name("last_row")) if at == MATRIX else (LOW, HIGH)
    triples = []
    for matmul in matmuls:
        left, right = (_by_rows(domain, a, matmul.components, first_row, last_row) for a in (matmul.left, matmul.right))
        span = matmul.matrix.span
        start = BUCKET * matmul.type_stride + span.offset if matmul.types and at != MATRIX else span.offset
        rows, columns = _plain(span.channels, span.channel_stride, start), _plain(matmul.right.span.channels, 1)
        matrix = _Matrix(matmul.matrix.storage.name, rows, columns)
        # C by (m, n), A by (m, k) and B by (n, k).
        by_matrix = matrix, left.transposed, right.transposed
        triples.append([(left, right, matrix), by_matrix, (right, left, matrix.transposed)][at])
    result, components = triples[0][0], matmuls[0].components
    height = matmuls[0].left.span.channels if at == MATRIX else ROWS * components
    breadth = (matmuls[0].left if at == LEFT else matmuls[0].right).span.channels
    tall, wide = min((64, 128), (128, 64), key=lambda shape: -(-height // shape[0]) * -(-breadth // shape[1]))
    across = -(-breadth // wide)

    head = Builder("o")
    (band, strip), (down, along) = _divided(head, LOCAL_COLUMN, across), _divided(head, THREAD, wide // _PER_THREAD)
    m = _Side("a", head.integer(op("int32", band * tall)), tall, 0, down)
    n = _Side("b", head.integer(op("int32", strip * wide)), wide, _DEPTH * (tall + _PADDING), along)
    sums = [[Name(f"sum{i}_{j}", real=True) for j in range(_PER_THREAD)] for i in range(_PER_THREAD)]
    body: list[Statement] = [Let(total, 0.0, mutable=True) for line in sums for total in line]
    for matmul, (_, a, b) in zip(matmuls, triples, strict=True):
        product = Lanes(1, None, [Rematerialize(), *_multiply(a, b, m, n, sums)])
        body.append(product if at == MATRIX else matmul.if_known(product))
    for target in targets:
        body += target.guarded([_store(result, m, n, i, line, add, target) for i, line in enumerate(sums)])
    if not targets:
        body += [_store(result, m, n, i, line, add, None) for i, line in enumerate(sums)]
    body = [*head.statements, If(op("lt", m.start, result.first.length), body)]
    if at == MATRIX:
        start = Name("sum_start")
        stop = op("min", start + _ROWS_PER_SUM, HIGH)
        bounds = Let(first_row, op("int32", start)), Let(last_row, op("int32", stop))
        body = [For(start, LOW, HIGH, [Rematerialize(), *bounds, *body], _ROWS_PER_SUM)]
    yield Subkernel(-(-height // tall) * across, body, sum(matmul.work for matmul in matmuls))


def _plain(length: int, stride: int, offset: Expr = 0) -> _Axis:
    return _Axis(length, lambda at: op("mul", at, stride) + offset, stride)


def _by_rows(domain: Domain, array: StoredSpan, components: int, low: Name, high: Name) -> _Matrix:
    """The first axis has each component of each row, and the second the channels."""
    span = array.span

    def element(at: Expr) -> Expr:
        row = op("div", at, components) if components > 1 else at
        start = domain.start(array, op("int32", low + row))
        return op("add", start, op("sub", at, op("mul", row, components)) * span.component_stride if row != at else 0)

    in_order = (
        domain.in_order and components == 1 and array.storage.scratch == ("tile" if domain.index == EDGE else "index")
    )
    rows = _Axis(op("int32", (high - low) * components), element, array.storage.width if in_order else None, True)
    return _Matrix(array.storage.name, rows, _plain(span.channels, span.channel_stride))


def _divided(code: Builder, number: Name, by: int) -> tuple[Name, Name]:
    quotient = code.integer(op("div", op("int32", number), by))
    return quotient, code.integer(op("int32", number - quotient * by))


def _whole(axis: _Axis, run: int) -> bool:
    return isinstance(axis.length, int) and axis.length % run == 0


def _clamped(axis: _Axis, at: Expr) -> Symbolic:
    """Keeps a read within the axis."""
    return op("min", op("int32", at), op("int32", op("sub", axis.length, 1)))


class _Panel:
    """Brings one side's numbers from global to shared memory."""

    def __init__(self, head: Builder, matrix: _Matrix, side: _Side) -> None:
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

    def load(self, code: Builder, step: Name) -> list[Expr]:
        """The thread's share of one step of k, from global memory. Past the end of k, zeros."""
        depth, k = self._matrix.second, code.integer(op("int32", step * _DEPTH + self._k))
        whole = _whole(depth, _DEPTH)
        at = code.integer(depth.element(k if whole else code.integer(_clamped(depth, k))))
        values: list[Expr] = []
        for number, (start, offset, test) in enumerate(self._loads):
            pointer, value = code.pointer(self._matrix.buffer, start + at), Name(f"{self._side.name}{number}", True)
            loaded = Name(f"{value.text}_loaded", real=True)
            body: list[Statement] = [Load(pointer, 0, ((offset, loaded),)), Set(value, loaded)]
            code.statements += [Let(value, 0.0, mutable=True), *([If(test, body)] if test else body)]
            values.append(value if whole else op("select", op("lt", k, depth.length), value, 0.0))
        return values

    def store(self, code: Builder, values: Sequence[Expr], half: Name) -> None:
        side = self._side
        at = op("int32", half + self._k * (side.length + _PADDING) + self._place * VECTOR + side.offset)
        offsets = (j // VECTOR * _APART * VECTOR + j % VECTOR for j in range(len(values)))
        code.statements.append(Store(code.pointer(SHARED_MEMORY, at), 0, tuple(zip(offsets, values, strict=True))))

    def read(self, code: Builder, half: Name, k: int) -> list[Name]:
        """The thread's eight numbers for one k, from shared memory."""
        side = self._side
        pointer = code.pointer(SHARED_MEMORY, op("int32", half + side.thread * VECTOR + side.offset))
        start = k * (side.length + _PADDING)
        return code.load(pointer, 0, [start + j // VECTOR * side.length // 2 + j % VECTOR for j in range(_PER_THREAD)])


def _multiply(a: _Matrix, b: _Matrix, m: _Side, n: _Side, sums: Sequence[Sequence[Name]]) -> list[Statement]:
    head, each, step = Builder("h"), Builder("t"), Name("k_step")
    panels = _Panel(head, a, m), _Panel(head, b, n)
    # Steps use two halves of shared memory in turn, and so need only one barrier each.
    half = each.integer(op("int32", (step - op("div", step, 2) * 2) * _STEP_REALS))
    for panel, values in [(panel, panel.load(each, step)) for panel in panels]:
        panel.store(each, values, half)
    each.statements.append(Barrier())
    for k in range(_DEPTH):
        firsts, seconds = (panel.read(each, half, k) for panel in panels)
        for first, line in zip(firsts, sums, strict=True):
            for second, total in zip(seconds, line, strict=True):
                each.increase(total, [first, second])
    steps = op("int32", op("div", op("add", a.second.length, _DEPTH - 1), _DEPTH))
    return [*head.statements, For(step, 0, steps, each.statements), Barrier()]


def _store(
    result: _Matrix, m: _Side, n: _Side, i: int, sums: Sequence[Name], add: bool, target: Sums | None
) -> Statement:
    """Stores line `i` of a thread's sums, or adds it to the `target` if there is one."""
    row, column, stride = op("int32", m.thread + m.start + m.distance(i)), n.thread + n.start, result.second.stride or 0
    code = Builder(f"s{i}_")
    at = op("add", result.first.element(row), result.second.element(column))
    pointers = target.pointers(code, at) if target else (code.pointer(result.buffer, at), None)
    left = code.integer(op("int32", op("sub", result.second.length, column)))
    for j, total in enumerate(sums):
        one, values = Builder(f"s{i}_{j}_"), ((n.distance(j) * stride, total),)
        if target:
            target.add(one, pointers, 0, values)
        else:
            one.statements.append(Store(pointers[0], 0, values, add))
        whole = _whole(result.second, n.length)
        code.statements += one.statements if whole else [If(op("lt", n.distance(j), left), one.statements)]
    return If(op("lt", row, result.first.length), code.statements)

"""The code of Mixes: chooses among the matrix products of `matmul` and `shared_matmul`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ...form.form import EDGE, SHARED, Operand, Segment
from ...form.terms import Definition, Mix, Span
from ...form.terms.mix import LEFT, MATRIX, RIGHT
from ...ir.kernel import Kernel
from ...ir.statements import For, Pointer, Statement, Stream
from ...schedule.storage import in_workspace
from ..buffers import Buffers
from ..rowwise import LOCAL_COLUMN, LOW, Domain, StoredSpan, Subkernel, Tasks
from . import matmul, shared_matmul
from .base import Assignment, Assignments, Code, Generator, Rewritten, Scope, kernel_name
from .matmul import Matmul

# On a GPU, shared memory pays for a matrix with at least this many rows and columns.
_LEAST_SIDE = 16
# A CPU core builds a row of this size in its cache, and then writes it with non-temporal stores.
_STREAMED_BYTES = range(4 << 10, 256 << 10)


class MixGenerator(Generator[Mix]):
    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self._transposes: dict[StoredSpan, StoredSpan] = {}

    def group_key(self, scope: Scope, assignment: Assignment[Mix]) -> Hashable:
        term, at, _ = assignment
        return at, term.components_of(at), term.types, _uses_shared_memory(scope.domain, _matmul(scope, assignment))

    def subkernels(self, scope: Scope, group: Sequence[Assignment[Mix]], add: bool) -> Code:
        domain, at, (storage, span) = scope.domain, group[0].at, group[0].target
        matmuls, width = [_matmul(scope, one) for one in group], scope.form[span.operand].width
        first, slices = matmuls[0], Tasks(slices=self.buffers.slices.get(storage.name, 1))
        if _uses_shared_memory(domain, first):
            tasks = slices if at == MATRIX else Tasks(shared_matmul.ROWS)
            return tasks._replace(team=shared_matmul.TEAM), shared_matmul.partial(domain, matmuls, at, add, width)
        reuses_matrix = first.shared or (first.types and not domain.tuning.warps)
        rows = Tasks(domain.tuning.task_rows if reuses_matrix else 1)
        if at != MATRIX:
            return rows, (matmul.to_right if at == RIGHT else matmul.to_left)(domain, matmuls, add)
        if first.shared:
            return slices, matmul.to_shared_matrix(domain, matmuls, width)
        return Tasks(slices=1) if first.types else rows, matmul.to_row_matrix(domain, matmuls, add)

    def rewrite(self, scope: Scope, definition: Definition, backward: bool, assignments: Assignments) -> Rewritten:
        assignments = self._with_transposes(scope, assignments)
        by_matrix = [one for one in assignments if isinstance(one.term, Mix) and one.at == MATRIX]
        if not self._can_stream(scope.domain, by_matrix):
            return [], assignments
        kernel = self._streamed(kernel_name(definition, backward), scope, by_matrix)
        return [kernel], [one for one in assignments if one not in by_matrix]

    def _with_transposes(self, scope: Scope, assignments: Assignments) -> Assignments:
        """`to_left` sums over lanes, which is slow. With a shared matrix transposed once, it becomes `to_right`."""
        domain, known = self.buffers.shared_domain, len(self._transposes)
        result = [self._transposed(one) if _is_better_transposed(scope, one) else one for one in assignments]
        if new := list(self._transposes.items())[known:]:
            subkernels = [matmul.transposition(domain, source, target) for source, target in new]
            scope.setup.append(domain.kernel("transpose", Tasks(1), subkernels))
        return result

    def _transposed(self, assignment: Assignment[Mix]) -> Assignment[Mix]:
        term, _, storages = assignment
        (left, _, right), matrix = term.spans, StoredSpan(storages[MATRIX], term.spans[MATRIX])
        if matrix not in self._transposes:
            name = f"{matrix.storage.name}_transposed{len(self._transposes)}"
            operand = Operand(name, SHARED, (Segment(right.channels * left.channels, 1),))
            span = Span(matrix.span.operand, 0, right.channels, left.channels)
            self._transposes[matrix] = StoredSpan(self.buffers.scratch(name, operand, EDGE), span)
        storage, span = self._transposes[matrix]
        return Assignment(replace(term, spans=(right, span, left)), RIGHT, (storages[RIGHT], storage, storages[LEFT]))

    def _can_stream(self, domain: Domain, by_matrix: Assignments) -> bool:
        """Whether these alone fill the caller's per-edge rows. Such rows are most of a call's traffic."""
        storages, sizes = {one.target.storage for one in by_matrix}, {one.target.span: one.size for one in by_matrix}
        if domain.tuning.warps or len(storages) != 1:
            return False
        (storage,) = storages
        fills = storage.index == EDGE and not storage.scratch and sum(sizes.values()) == storage.width
        return (
            fills
            and storage.width * domain.tuning.itemsize in _STREAMED_BYTES
            and storage.name not in self.buffers.written
        )

    def _streamed(self, name: str, scope: Scope, by_matrix: Assignments) -> Kernel:
        """Builds each row in a buffer of the thread's, and streams it out: the caller's row is then never read."""
        domain, result = scope.domain, by_matrix[0].target.storage
        row = in_workspace(result, domain.owner, domain.tuning)
        row = replace(row, name=f"{result.name}_local", scratch="worker")
        self.buffers.note([row])
        self.buffers.written.add(result.name)
        groups: dict[Span, list[Matmul]] = {}
        for one in by_matrix:
            span = one.target.span
            groups.setdefault(span, []).append(_matmul(scope, one)._replace(matrix=StoredSpan(row, span)))
        subkernels = [one for matmuls in groups.values() for one in matmul.to_row_matrix(domain, matmuls, False)]
        body: list[Statement] = [For(LOCAL_COLUMN, 0, one.columns, one.body) for one in subkernels]
        body += [
            Pointer("target", result.name, domain.start(StoredSpan.whole(result), LOW)),
            Pointer("source", row.name, row.row(0)),
            Stream("target", "source", result.width),
        ]
        return domain.kernel(name, Tasks(1), [Subkernel(1, body, sum(one.work for one in subkernels))])


def _matmul(scope: Scope, assignment: Assignment[Mix]) -> Matmul:
    term, _, storages = assignment
    left, matrix, right = map(StoredSpan, storages, term.spans)
    stride = scope.form[matrix.span.operand].width // term.types if term.types else 0
    return Matmul(left, matrix, right, term.components, term.types, stride)


def _uses_shared_memory(domain: Domain, one: Matmul) -> bool:
    return one.shared and domain.tuning.warps and min(one.left.span.channels, one.right.span.channels) >= _LEAST_SIDE


def _is_better_transposed(scope: Scope, assignment: Assignment[Any]) -> bool:
    if not isinstance(assignment.term, Mix) or assignment.at != LEFT:
        return False
    one = _matmul(scope, assignment)
    fills_lanes = 4 * one.left.span.channels >= scope.domain.tuning.lanes(one.right.span.channels)
    return one.shared and fills_lanes and not _uses_shared_memory(scope.domain, one)

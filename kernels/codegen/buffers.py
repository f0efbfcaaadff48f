"""Where a Plan keeps each operand's value and partial between kernels, and how results reach the caller.

Sums are never carried in a 16-bit array: such a partial is made in the workspace, and rounded once as it is delivered.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..dtypes import computing_size, is_half
from ..form.form import EDGE, SHARED, Form, Operand, Segment
from ..form.terms import Mix, Span, Spline
from ..ir.kernel import Kernel
from ..ir.plan import Allocate
from ..schedule.storage import Storage, given, in_vectors, in_workspace, partial_name
from ..schedule.sweeps import Sweep, tabulated
from ..tuning import Tuning
from .terms import copies, matmul, stages
from .terms.rowwise import Array, Domain, Job, Split
from .terms.stages import Assignment
from .terms.tables import Table


class Buffers:
    """`values` and `partials` leave out the operands that are defined at edges: each sweep has its own."""

    def __init__(self, form: Form, tuning: Tuning, dtype: str) -> None:
        self._form, self._tuning, self._itemsize, self._half = form, tuning, computing_size(dtype), is_half(dtype)
        self._domain = Domain(SHARED, EDGE, tuning, self._itemsize)
        self._scratch: dict[str, Storage] = {}
        self._transposes: dict[Array, Array] = {}
        self._copies: dict[str, int] = {}
        self.written: set[str] = set()
        self.slices: dict[str, int] = {}
        self.values: dict[str, Storage] = {}
        self.partials: dict[str, Storage] = {}
        self._results = {name: self._given(partial_name(name), form[name]) for name in form.wanted}
        for operand in form.operands:
            name = operand.name
            if name not in form.defined:
                self.values[name] = self._given(name, operand)
            elif operand.index != EDGE:
                self.values[name] = self.scratch(name, operand, EDGE)
                self.partials[name] = self.scratch(partial_name(name), operand, EDGE)
        typed = {t.spans[1].operand for d in form.definitions for t in d.terms if isinstance(t, Mix) and t.types}
        for name, result in self._results.items():
            operand, slices = form[name], 1
            # Each slice has two rows: see `jobs.add_to_slice`. Typed matrices are too large for that.
            self._copies[name] = 1
            if operand.index == SHARED and name not in typed:
                affordable = tuning.slices_bytes // (2 * self._itemsize * max(operand.width, 1))
                slices = 1 if tuning.unpacked else max(1, min(tuning.slices, affordable))
                self._copies[name] = 2 * slices
            self.partials[name] = result
            if operand.index != EDGE and operand.width and (self._half or self._copies[name] > 1):
                wider = replace(operand, segments=operand.segments * self._copies[name])
                self.partials[name] = self.scratch(f"{result.name}_sums", wider, EDGE)
            self.slices[self.partials[name].name] = slices

    def _given(self, name: str, operand: Operand) -> Storage:
        return given(name, operand, self._tuning, self._itemsize)

    def scratch(self, name: str, operand: Operand, owner: str) -> Storage:
        storage = in_workspace(self._given(name, operand), owner, self._tuning, self._itemsize)
        self.note([storage])
        return storage

    def note(self, storages: Iterable[Storage]) -> None:
        self._scratch |= {storage.name: storage for storage in storages if storage.scratch}

    def allocations(self) -> list[Allocate]:
        return [
            Allocate(s.name, s.scratch, s.index, s.width * self._itemsize) for s in self._scratch.values() if s.scratch
        ]

    def in_sweep(
        self, sweep: Sweep, tag: str, stored_once: Container[str]
    ) -> tuple[dict[str, Storage], dict[str, Storage], dict[str, Table]]:
        """All values and partials as one sweep has them, and its Tables."""
        owner, form = sweep
        values, partials, tables = dict(self.values), dict(self.partials), {}
        for name, definition in form.defined.items():
            operand = form[name]
            if isinstance(first := definition.terms[0], Spline):
                scalars = tuple(dict.fromkeys(term.spans[at].operand for term, at in form.active_sources(definition)))
                width = 1 + (first.knots.degree + 1) * (1 + len(scalars))
                basis = in_vectors(f"{name}_basis{tag}", width, owner)
                self.note([basis])
                tables[name] = Table(definition, scalars, self._given(name, operand).places, basis)
            values[name] = self.scratch(f"{name}_tile{tag}", operand, owner)
            operand = tables[name].slopes if name in tabulated(form) else operand
            partials[name] = self.scratch(f"{partial_name(name)}_tile{tag}", operand, owner)
        for name in form.wanted:
            if self._half and form[name].index == EDGE and name not in stored_once:
                partials[name] = self.scratch(f"{partial_name(name)}_tile{tag}", form[name], owner)
        return values, partials, tables

    def transposed(self, assignments: Sequence[Assignment]) -> tuple[list[Assignment], Kernel | None]:
        """Turns products with a shared matrix so that they need no sum over lanes. The kernel has to run first."""
        turned, writes = [], set()
        jobs: list[Job] = []
        for assignment in assignments:
            term, at, storages = assignment
            shared = isinstance(term, Mix) and not term.types and storages[1].index == SHARED
            if (
                shared
                and at == 0
                and not stages.in_blocks(self._domain, assignment)
                and 4 * term.spans[0].channels >= self._domain.lanes(term.spans[2].channels)
            ):
                (left, _, right), matrix = term.spans, Array(storages[1], term.spans[1])
                if matrix not in self._transposes:
                    name = f"{matrix.storage.name}_turned{len(self._transposes)}"
                    operand = Operand(name, SHARED, (Segment(right.channels * left.channels, 1),))
                    span = Span(matrix.span.operand, 0, right.channels, left.channels)
                    self._transposes[matrix] = Array(self.scratch(name, operand, EDGE), span)
                    jobs += matmul.transposition(self._domain, matrix, self._transposes[matrix])
                    writes.add(name)
                storage, span = self._transposes[matrix]
                assignment = Assignment(
                    replace(term, spans=(right, span, left)), 2, (storages[2], storage, storages[0])
                )
            turned.append(assignment)
        return turned, self._domain.kernel("transpose", Split(1), jobs, frozenset(writes)) if jobs else None

    def clear_sums(self) -> Iterator[Kernel]:
        """The partials by shared operands are only ever added to."""
        sums = [(self.partials[name], self._copies[name] * self._form[name].width) for name in self._results]
        if shared := [(storage, width) for storage, width in sums if storage.index == SHARED and width]:
            self.written.update(storage.name for storage, _ in shared)
            yield stages.clear(self._domain, shared)

    def edge_results(self, form: Form) -> list[Storage]:
        return [self._results[name] for name in form.wanted if form[name].index == EDGE]

    def deliver_tile(self, domain: Domain, form: Form, partials: Mapping[str, Storage]) -> Kernel | None:
        names = [name for name in form.wanted if form[name].index == EDGE and partials[name].scratch]
        moves = [(self._results[name], partials[name], form[name].width) for name in names if form[name].width]
        return stages.copy("deliver_edge", domain, moves) if moves else None

    def deliver(self) -> Iterator[Kernel]:
        for name, result in self._results.items():
            sums, width = self.partials[name], self._form[name].width
            if sums != result and result.index == SHARED:
                target, source = (Array(storage, Span(name, 0, width)) for storage in (result, sums))
                jobs = copies.add_slices(self._domain, target, source, self._copies[name], width)
                yield self._domain.kernel(f"deliver_{name}", Split(1), list(jobs), frozenset([result.name]))
            elif sums != result:
                yield stages.copy(f"deliver_{name}", replace(self._domain, index=result.index), [(result, sums, width)])

"""Gathers the jobs of a Definition into kernels: one way for its value, and the other for its sources' partials."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from ...form.form import EDGE, SHARED, Form
from ...form.terms import Mix, Span, Spread
from ...ir.kernel import WARP, For, Kernel, Pointer, Statement, Stream, Team
from ...schedule.storage import Storage, in_workspace
from . import copies, matmul, shared_matmul
from .rowwise import JOB, LOW, Array, Domain, Job, Split

_COPIED_ROWS = 16
_LEAST_SIDE = 16
# A core makes rows of these sizes in its cache, and streams them out.
_STREAMED_BYTES = range(4 << 10, 256 << 10)


class Assignment(NamedTuple):
    """The partial of a term by span `at` is to be added to its target. `storages` has one for each span."""

    term: Mix | Spread
    at: int
    storages: tuple[Storage, ...]

    @property
    def target(self) -> Array:
        return Array(self.storages[self.at], self.term.spans[self.at])

    @property
    def size(self) -> int:
        return self.term.spans[self.at].channels * self.term.length(self.at)

    def overlaps(self, other: Assignment) -> bool:
        (storage, span), (other_storage, other_span) = self.target, other.target
        end, other_end = span.end(self.term.length(self.at)), other_span.end(other.term.length(other.at))
        return storage.name == other_storage.name and span.offset < other_end and other_span.offset < end


@dataclass
class Stages:
    form: Form
    written: set[str]
    """The buffers that hold something already, and so are added to."""
    slices: Mapping[str, int]
    """How many each buffer of a shared operand's partial has."""
    note: Callable[[Iterable[Storage]], None]
    """Adds buffers to the workspace."""
    _numbers: Iterator[int] = field(default_factory=count)

    def kernels(self, name: str, domain: Domain, assignments: Sequence[Assignment]) -> Iterator[Kernel]:
        """No two jobs of a kernel write the same number, so a span that several terms reach may take several."""
        streamed = self._streamed(domain, assignments)
        if streamed:
            yield self._through_a_row(name, domain, streamed)
            assignments = [
                assignment for assignment in assignments if assignment.at != 1 or not isinstance(assignment.term, Mix)
            ]
        groups: dict[object, list[Assignment]] = {}
        for number, assignment in enumerate(assignments):
            term, at, _ = assignment
            summable: object = (assignment.target, at, term.length(at), term.types) if isinstance(term, Mix) else number
            summable = summable, in_blocks(domain, assignment)
            groups.setdefault(summable, []).append(assignment)
        # A buffer that the spans fill is written once. Any other starts as zeros.
        sizes: dict[Storage, dict[Span, int]] = {}
        for assignment in assignments:
            sizes.setdefault(assignment.target.storage, {})[assignment.target.span] = assignment.size
        fresh: set[Array] = set()
        gaps = []
        for storage, spans in sizes.items():
            if storage.name not in self.written:
                if sum(spans.values()) == (width := self.form[next(iter(spans)).operand].width):
                    fresh.update(Array(storage, span) for span in spans)
                else:
                    gaps.append((storage, width))
            self.written.add(storage.name)
        if gaps:
            yield clear(domain, gaps)
        rounds: list[tuple[Split, list[Assignment], list[Job]]] = []
        for group in groups.values():
            first = group[0]
            split, jobs = self._jobs(domain, group, first.target not in fresh)
            fresh.discard(first.target)
            after = max((n + 1 for n, (_, taken, _) in enumerate(rounds) if any(map(first.overlaps, taken))), default=0)
            chosen = next((found for found in rounds[after:] if found[0] == split), None)
            if chosen is None:
                rounds.append(chosen := (split, [], []))
            chosen[1].append(first)
            chosen[2].extend(jobs)
        for split, taken, jobs_of_round in rounds:
            writes = frozenset(one.target.storage.name for one in taken).union(*(job.writes for job in jobs_of_round))
            yield domain.kernel(name, split, jobs_of_round, writes)

    def _streamed(self, domain: Domain, assignments: Sequence[Assignment]) -> list[Assignment]:
        """Those by matrices, if they fill the caller's rows, once each. Such rows are most of a call's traffic."""
        own = [one for one in assignments if one.at == 1 and isinstance(one.term, Mix)]
        storages, sizes = {one.target.storage for one in own}, {one.target.span: one.size for one in own}
        if domain.tuning.warps or len(storages) != 1:
            return []
        (storage,) = storages
        fills = storage.index == EDGE and not storage.scratch and sum(sizes.values()) == storage.width
        fits = storage.width * domain.itemsize in _STREAMED_BYTES
        return own if fills and fits and storage.name not in self.written else []

    def _through_a_row(self, name: str, domain: Domain, assignments: Sequence[Assignment]) -> Kernel:
        result = assignments[0].target.storage
        row = replace(
            in_workspace(result, domain.owner, domain.tuning, domain.itemsize),
            name=f"{result.name}_staged",
            scratch="worker",
        )
        self.note([row])
        self.written.add(result.name)
        groups: dict[Span, list[matmul.Product]] = {}
        for one in assignments:
            groups.setdefault(one.target.span, []).append(
                self._product(one)._replace(matrix=Array(row, one.target.span))
            )
        jobs = [job for products in groups.values() for job in matmul.to_own_matrix(domain, products, False)]
        body: list[Statement] = [For(JOB, 0, job.count, job.body) for job in jobs]
        body += [
            Pointer("target", result.name, domain.start(Array(result, Span(result.name)), LOW)),
            Pointer("source", row.name, row.row(0)),
            Stream("target", "source", result.width),
        ]
        return domain.kernel(
            name, Split(1), [Job(1, body, sum(job.work for job in jobs))], frozenset([result.name, row.name])
        )

    def _jobs(self, domain: Domain, group: Sequence[Assignment], add: bool) -> tuple[Split, Iterator[Job]]:
        (term, at, storages), target = group[0], group[0].target
        width = self.form[target.span.operand].width
        gathers = domain.index == EDGE and target.storage.index == domain.owner != EDGE
        if self.form[target.span.operand].index not in (domain.index, SHARED) and not (gathers and _is_copy(term)):
            raise ValueError(f"the partial by {target.span.operand} sums over edges; expected a plain copy to do that")
        sliced = Split(slices=self.slices.get(target.storage.name, 1))
        if isinstance(term, Spread):
            wide, narrow = map(Array, storages, term.spans)
            if term.pattern != "same":
                return copied_rows(domain), (copies.from_pairs if at else copies.to_pairs)(
                    domain, term, wide, narrow, add
                )
            source = wide if at else narrow
            if target.storage.index == SHARED:
                return sliced, copies.add_up(domain, target, source, width)
            if gathers:
                size, name = group[0].size, f"{target.storage.name}_carry{next(self._numbers)}"
                self.note([carry := Storage(name, EDGE, size, (), "carry")])
                return copied_rows(domain), copies.add_by_owner(domain, target, source, term.components, carry)
            return copied_rows(domain), copies.copy(domain, target, source, term.components, add)
        products = [self._product(assignment) for assignment in group]
        if in_blocks(domain, group[0]):
            split = sliced if at == 1 else Split(shared_matmul.ROWS)
            return split._replace(team=shared_matmul.TEAM), shared_matmul.jobs(domain, products, at, add, width)
        blocked = products[0].shared or (term.types and not domain.tuning.warps)
        rows = Split(domain.tuning.task_rows if blocked else 1)
        if at != 1:
            return rows, (matmul.to_right if at else matmul.to_left)(domain, products, add)
        if products[0].shared:
            return sliced, matmul.to_shared_matrix(domain, products, width)
        return Split(slices=1) if term.types else rows, matmul.to_own_matrix(domain, products, add)

    def _product(self, assignment: Assignment) -> matmul.Product:
        term, _, storages = assignment
        assert isinstance(term, Mix)
        left, matrix, right = map(Array, storages, term.spans)
        stride = self.form[matrix.span.operand].width // term.types if term.types else 0
        return matmul.Product(left, matrix, right, term.components, term.types, stride)


def _is_copy(term: Mix | Spread) -> bool:
    return isinstance(term, Spread) and term.pattern == "same"


def in_blocks(domain: Domain, assignment: Assignment) -> bool:
    """Whether it is a product with a shared matrix that is large enough for a GPU's shared memory to pay."""
    term, _, storages = assignment
    shared = isinstance(term, Mix) and not term.types and storages[1].index == SHARED
    return shared and domain.tuning.warps and min(term.spans[0].channels, term.spans[2].channels) >= _LEAST_SIDE


def copied_rows(domain: Domain, team: Team = WARP) -> Split:
    return Split(1 if domain.tuning.warps else _COPIED_ROWS, team=team)


def short_rows(name: str, domain: Domain, moves: Sequence[tuple[Storage, Storage, int]]) -> Kernel:
    """As `copy`, with a GPU thread for each row."""
    jobs = [copies.copy_row(domain, *move) for move in moves]
    return domain.kernel(name, copied_rows(domain, Team(1)), jobs, frozenset(target.name for target, _, _ in moves))


def clear(domain: Domain, buffers: Sequence[tuple[Storage, int]]) -> Kernel:
    """Zeros the start of each row of some buffers."""
    return copy("clear", domain, [(storage, None, width) for storage, width in buffers])


def copy(name: str, domain: Domain, moves: Sequence[tuple[Storage, Storage | None, int]]) -> Kernel:
    """Takes (target, source, width)."""
    jobs: list[Job] = []
    for target, source, width in moves:
        span = Span(target.name, 0, width)
        jobs += copies.copy(domain, Array(target, span), Array(source, span) if source else None, 1, False)
    return domain.kernel(name, copied_rows(domain), jobs, frozenset(target.name for target, _, _ in moves))

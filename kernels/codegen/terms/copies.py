"""The jobs that compute the partials of Spreads: copies in one direction, and sums in the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...form.csr import offsets_name
from ...form.terms import Span, Spread
from ...ir.builder import Block
from ...ir.kernel import STEP, Expr, For, If, Lanes, Let, Lookup, Name, Set, Statement, Store, StoreSums, op
from ...ir.tiles import OWN_BEGIN, OWN_END, carry_rows
from ...schedule.storage import Storage
from ..paths.long_rows import add_with_carry
from .rowwise import HIGH, JOB, LOW, Array, Domain, Job, add_to_slice

_STEPS_PER_JOB = 8

_ROW, _A, _OTHER = Name("spread_row"), Name("a"), Name("other_row")


def copy(domain: Domain, target: Array, source: Array | None, components: int, add: bool) -> Iterator[Job]:
    """With no source, zeros."""

    def step(lanes: int) -> list[Statement]:
        block = Block("t")
        values = _load(domain, block, source, _ROW, STEP * lanes, components) if source else [0.0] * components
        _store(domain, block, target, _ROW, STEP * lanes, values, add)
        return block.statements

    yield _in_steps(domain, target, components, step, lambda body: For(_ROW, LOW, HIGH, body))


def add_up(domain: Domain, target: Array, source: Array, width: int) -> Iterator[Job]:
    """Adds the task's rows of a contiguous `source` to its slice of a shared `target`."""

    def step(lanes: int) -> list[Statement]:
        block, (total,) = _summed(domain, source, 1, lanes, (LOW, HIGH))
        add_to_slice(block, target, STEP * lanes, [(0, total)], width)
        return block.statements

    yield _in_steps(domain, target, 1, step, lambda body: If(op("lt", LOW, HIGH), body))


def add_by_owner(domain: Domain, target: Array, source: Array, components: int, carry: Storage) -> Iterator[Job]:
    """Adds edges' rows to their owner's. Of one owner's positions in the tile, the first does it for all."""
    owner = domain.index_at(domain.owner, _ROW)
    offsets = offsets_name(domain.owner)
    bounds = _ROW, op("min", Lookup(offsets, op("add", owner, 1)), OWN_END)
    leads = op("le", _ROW, op("max", Lookup(offsets, owner), OWN_BEGIN))

    def step(lanes: int) -> list[Statement]:
        block, totals = _wide_sums(domain, source, components, lanes, bounds)
        span, pointer = target.span, _pointer(domain, block, target, _ROW, STEP * lanes, 0)
        sums = [(c * span.component_stride, c * span.channels, total) for c, total in enumerate(totals)]
        places = [(test, STEP * lanes + carry.row(row)) for test, row in carry_rows(domain.owner, owner, *bounds)]
        return [*block.statements, *add_with_carry(pointer, span.channel_stride, sums, carry.name, places)]

    job = _in_steps(domain, target, components, step, lambda body: For(_ROW, LOW, HIGH, [If(leads, body)]))
    yield replace(job, writes=(carry.name,))


def copy_row(domain: Domain, target: Storage, source: Storage, width: int) -> Job:
    """With one lane."""
    block, span = Block("t"), Span(source.name)
    values = _load(domain, block, Array(source, span), _ROW, 0, width)
    _store(domain, block, Array(target, span), _ROW, 0, values, False)
    return Job(1, [For(_ROW, LOW, HIGH, [Lanes(1, None, block.statements)])], width)


def add_slices(domain: Domain, target: Array, source: Array, slices: int, slice_stride: int) -> Iterator[Job]:
    def step(lanes: int) -> list[Statement]:
        block, totals = _summed(domain, source, 1, lanes, (0, slices), _OTHER * slice_stride)
        _store(domain, block, target, _ROW, STEP * lanes, totals, False)
        return block.statements

    yield _in_steps(domain, target, 1, step, lambda body: For(_ROW, LOW, HIGH, body))


def to_pairs(domain: Domain, term: Spread, wide: Array, narrow: Array, add: bool) -> Iterator[Job]:
    lanes, b = domain.lanes(term.sides[1]), Name("b")
    block = Block("t")
    if term.pattern == "first":
        values = _load(domain, block, narrow, _ROW, JOB, term.components, broadcast=True)
    else:
        values = _load(domain, block, narrow, _ROW, b, term.components)
    _store(domain, block, wide, _ROW, _pair(term, JOB, b), values, add)
    body = For(_ROW, LOW, HIGH, [_along_seconds(term, JOB, b, lanes, block.statements)])
    yield Job(term.sides[0], [body], wide.span.channels * term.components)


def from_pairs(domain: Domain, term: Spread, wide: Array, narrow: Array, add: bool) -> Iterator[Job]:
    (firsts, seconds), lanes, b = term.sides, domain.lanes(term.sides[1]), Name("b")
    outer, block = Block("o"), Block("t")
    totals = [Name(f"total{c}", real=True) for c in range(term.components)]
    outer.statements += [Let(total, 0.0, mutable=True) for total in totals]
    a, channel = (JOB, b) if term.pattern == "first" else (_A, JOB * lanes)
    for total, value in zip(
        totals, _load(domain, block, wide, _ROW, _pair(term, a, channel), len(totals)), strict=True
    ):
        block.increase(total, [value])
    if term.pattern == "first":
        outer.statements.append(_along_seconds(term, JOB, b, lanes, block.statements))
        pointer = outer.pointer(narrow.storage.name, JOB * narrow.span.channel_stride + domain.start(narrow, _ROW))
        stride = narrow.span.component_stride
        outer.statements += [StoreSums(pointer, c * stride, (total,), int(add)) for c, total in enumerate(totals)]
        count, active = firsts, None
    else:
        count, active = -(-seconds // lanes), op("sub", seconds, channel)
        idle = _A + 1 - channel if term.triangular else None
        outer.statements.append(For(_A, 0, firsts, [Lanes(lanes, active, block.statements, idle)]))
        _store(domain, outer, narrow, _ROW, channel, totals, add)
    body = For(_ROW, LOW, HIGH, [Lanes(lanes, active, outer.statements)])
    yield Job(count, [body], wide.span.channels * term.components)


def _pair(term: Spread, a: Name, b: Expr) -> Expr:
    seconds = term.sides[1]
    if not term.triangular:
        return a * seconds + b
    return op("div", a * op("sub", 2 * seconds - 1, a), 2) + b - a - 1


def _along_seconds(term: Spread, a: Name, b: Name, lanes: int, body: Sequence[Statement]) -> Statement:
    seconds = term.sides[1]
    active = op("sub", seconds, b) if term.triangular or seconds % lanes else None
    return For(b, a + 1 if term.triangular else 0, seconds, [Lanes(lanes, active, body)], step=lanes)


def _in_steps(
    domain: Domain,
    target: Array,
    components: int,
    step: Callable[[int], list[Statement]],
    around: Callable[[Sequence[Statement]], Statement],
) -> Job:
    channels = target.span.channels
    lanes, run = domain.lanes(channels), _STEPS_PER_JOB
    steps = -(-channels // lanes)
    body = Lanes(lanes, op("sub", channels, STEP * lanes) if channels % lanes else None, step(lanes))
    loop = For(STEP, JOB * run, op("min", JOB * run + run, steps), [body])
    return Job(-(-steps // run), [around([loop])], channels * components)


def _summed(
    domain: Domain, source: Array, components: int, lanes: int, bounds: tuple[Expr, Expr], source_at: Expr = 0
) -> tuple[Block, list[Expr]]:
    block, totals = _wide_sums(domain, source, components, lanes, bounds, source_at)
    return block, [op("narrow", total) for total in totals]


def _wide_sums(
    domain: Domain, source: Array, components: int, lanes: int, bounds: tuple[Expr, Expr], source_at: Expr = 0
) -> tuple[Block, list[Name]]:
    """One step of a sum over rows, in order and in float64."""
    outer, block = Block("o"), Block("t")
    totals = [Name(f"total{c}", real=True, wide=True) for c in range(components)]
    values = _load(domain, block, source, _OTHER, STEP * lanes, components, source_at)
    block.statements += [Set(total, total + op("widen", value)) for total, value in zip(totals, values, strict=True)]
    outer.statements += [Let(total, op("widen", 0.0), mutable=True) for total in totals]
    outer.statements.append(For(_OTHER, *bounds, block.statements))
    return outer, totals


def _pointer(domain: Domain, block: Block, array: Array, row: Expr, channel: Expr, at: Expr) -> str:
    return block.pointer(
        array.storage.name, op("mul", channel, array.span.channel_stride) + domain.start(array, row) + at
    )


def _load(
    domain: Domain,
    block: Block,
    array: Array,
    row: Expr,
    channel: Expr,
    components: int,
    at: Expr = 0,
    broadcast: bool = False,
) -> Sequence[Expr]:
    offsets = [c * array.span.component_stride for c in range(components)]
    return block.load(
        _pointer(domain, block, array, row, channel, at), 0 if broadcast else array.span.channel_stride, offsets
    )


def _store(
    domain: Domain, block: Block, array: Array, row: Expr, channel: Expr, values: Sequence[Expr], add: bool
) -> None:
    placed = tuple((c * array.span.component_stride, value) for c, value in enumerate(values))
    block.statements.append(
        Store(_pointer(domain, block, array, row, channel, 0), array.span.channel_stride, placed, add)
    )

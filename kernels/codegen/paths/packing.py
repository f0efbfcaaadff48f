"""Loops that only move numbers: changes of layout, sums of copies, and zeros."""

from __future__ import annotations

from collections.abc import Sequence

from ...form.csr import lookup_name
from ...form.form import EDGE, Segment
from ...ir.kernel import (
    COLUMN,
    COLUMN_END,
    PARTS,
    ROW,
    STEP,
    TASK,
    Expr,
    For,
    If,
    Kernel,
    Lanes,
    Let,
    Load,
    Lookup,
    Name,
    Pointer,
    Set,
    Statement,
    Store,
    count_of,
    op,
    slots_for,
)
from ...ir.tiles import OWN_BEGIN, OWN_END, POSITION, REACH, TILE_BEGIN, TILE_END, kept_edges, own_positions
from ...schedule.passes import Schedule
from ...schedule.storage import Place, Storage, spans
from .placement import Placed

_POSITIONS_PER_TASK = 32


def in_columns(first: int, count: int, body: Sequence[Statement]) -> Statement:
    """Run `body` if any of these columns is the caller's."""
    return If(op("and", op("lt", first, COLUMN_END), op("lt", COLUMN, first + count)), body)


def on_lanes(channels: int, lanes: int, body: Sequence[Statement]) -> Statement:
    """Run `body` on the channels of STEP."""
    return Lanes(lanes, op("sub", channels, STEP * lanes) if channels % lanes else None, body)


def each_step(
    plan: Schedule, channels: int, bodies: Sequence[Sequence[Statement]], last_bodies: Sequence[Sequence[Statement]]
) -> list[Statement]:
    """Run `bodies` for each STEP. On a core, a partly filled one after others runs `last_bodies`, on fewer lanes."""
    lanes = plan.tuning.lanes(channels, plan.itemsize)
    full, tail = divmod(channels, lanes)
    if plan.tuning.warps or not (full and tail):
        return [For(STEP, 0, full + bool(tail), [on_lanes(channels, lanes, body) for body in bodies])]
    fewer = plan.tuning.lanes(tail, plan.itemsize)
    last = (Lanes(fewer, tail if tail < fewer else None, body) for body in last_bodies)
    return [For(STEP, 0, full, [Lanes(lanes, None, body) for body in bodies]), Let(STEP, full), *last]


def move(
    plan: Schedule, segment: Segment, target: tuple[Storage, Place], source: Storage, copies: Sequence[Place], row: Expr
) -> Statement:
    """Set one segment of a row to the sum of its `copies`, in order: zero if there are none."""
    channels, components = segment
    storage, place = target
    lanes = plan.tuning.lanes(channels, plan.itemsize)
    totals: list[Expr] = [0.0] * components

    def summed(part: Expr) -> tuple[list[Statement], list[Expr]]:
        body: list[Statement] = [Pointer("source", source.name, STEP * copies[0].step + source.row(row, part))]
        terms = [[Name(f"copy{n}_{c}", real=True) for c in range(components)] for n in range(len(copies))]
        sums: list[Expr] = list(terms[0])
        for copy, names in zip(copies, terms, strict=True):
            body.append(
                Load("source", copy.lane, tuple((copy.at(c), name) for c, name in enumerate(names)), len(copies) == 1)
            )
        for names in terms[1:]:
            sums = [op("add", total, name) for total, name in zip(sums, names, strict=True)]
        return body, sums

    body: list[Statement] = []
    if copies and source.scratch == "part":
        variables = [Name(f"total{c}", real=True) for c in range(components)]
        loads, sums = summed(Name("from_part"))
        adds = [Set(total, total + value) for total, value in zip(variables, sums, strict=True)]
        body = [*(Let(total, 0.0, mutable=True) for total in variables), For(Name("from_part"), 0, PARTS, loads + adds)]
        totals = list(variables)
    elif copies:
        body, totals = summed(0)
    body.append(Pointer("target", storage.name, STEP * place.step + storage.row(row)))
    for stride, run in place.moves(components):
        body.append(Store("target", stride, tuple((place.at(c), totals[c]) for c in run), callable=True))
    return Lanes(lanes, None, each_step(plan, channels, [body], [body]))


def move_in(plan: Schedule, placed: Placed, number: int) -> Statement:
    """Bring one segment of ROW to where the arithmetic reads it."""
    target = placed.direct, placed.direct.places[number][0]
    return move(plan, spans(placed.operand)[number], target, placed.array, placed.array.places[number], ROW)


def move_out(plan: Schedule, placed: Placed, number: int, *, zero: bool = False) -> Statement:
    """Bring one segment of a partial to the caller's array."""
    storage = placed.target if placed.staged and not zero else placed.array
    copies = () if zero else placed.direct.places[number]
    return move(plan, spans(placed.operand)[number], (storage, storage.places[number][0]), placed.direct, copies, ROW)


def clear(plan: Schedule, storage: Storage, row: Expr, part: Expr = 0) -> Statement:
    """Zero a whole row."""
    lanes = plan.tuning.lanes(storage.width, plan.itemsize)
    pointer = Pointer("target", storage.name, STEP * lanes + storage.row(row, part))
    body: list[Statement] = [pointer, Store("target", 1, ((0, 0.0),))]
    return For(STEP, 0, -(-storage.width // lanes), [on_lanes(storage.width, lanes, body)])


def prepare(plan: Schedule, index: str, inputs: Sequence[Placed], partials: Sequence[Placed]) -> Kernel | None:
    """The kernel that packs inputs and zeros sums, over the rows of `index`, before the arithmetic."""
    packs = [p for p in inputs if p.copied]
    zeros = [p for p in partials if p.zeroed and not p.staged]
    columns = [move_in(plan, p, n) for p in packs for n, copies in enumerate(p.direct.places) if copies]
    for placed in zeros:
        part, parts = Name("to_part"), PARTS if placed.direct.scratch == "part" else 1
        columns.append(For(part, 0, parts, [clear(plan, placed.direct, ROW, part)]))
    return _over_rows(f"prepare_{index}", index, columns, [p.direct for p in packs + zeros])


def finish(plan: Schedule, index: str, partials: Sequence[Placed]) -> Kernel | None:
    """The kernel that sums copies, and zeros all that the arithmetic left out, over the rows of `index`."""
    return _over_rows(f"finish_{index}", index, _finishing(plan, partials), [placed.array for placed in partials])


def finish_edges(plan: Schedule, partials: Sequence[Placed], arrays: Sequence[Storage]) -> Kernel | None:
    """The same over a tile's positions. It also zeros the rows of dropped edges in the caller's `arrays`."""
    body = _finishing(plan, partials)
    row: Expr = POSITION
    if plan.owner != EDGE:
        row = Lookup(lookup_name(plan.owner, EDGE), POSITION)
        own = op("and", op("le", OWN_BEGIN, POSITION), op("lt", POSITION, OWN_END))
        dropped = op("and", op("le", kept_edges(plan.owner), POSITION), op("lt", POSITION, TILE_END))
        zeros = [clear(plan, array, ROW) for array in arrays]
        body = [If(test, statements) for test, statements in ((own, body), (dropped, zeros)) if statements]
    if not body:
        return None
    tasks: Expr
    first, end, body = Name("first"), TILE_BEGIN + count_of(REACH), [Let(ROW, row), *body]
    if plan.tuning.warps:
        run, tasks = 1, slots_for(REACH)
        loop = For(POSITION, first, end, body, step=tasks)
    else:
        run, tasks = _POSITIONS_PER_TASK, runs_of(count_of(REACH), _POSITIONS_PER_TASK)
        loop = For(POSITION, first, op("min", first + run, end), body)
    statements = [*own_positions(plan.owner), Let(first, TASK * run + TILE_BEGIN), loop]
    work = sum(placed.direct.width for placed in partials if placed.copied)
    writes = frozenset(storage.name for storage in (*arrays, *(placed.array for placed in partials)))
    return Kernel("finish_edge", REACH, 1, statements, writes, work, own_tasks=tasks)


def runs_of(rows: Name, length: int) -> Expr:
    return rows if length == 1 else op("div", rows + (length - 1), length)


def _finishing(plan: Schedule, partials: Sequence[Placed]) -> list[Statement]:
    used = {slot for group in plan.groups for slot in group.slots}
    return [
        move_out(plan, placed, number, zero=not placed.copied)
        for placed in partials
        for number, (channels, components) in enumerate(spans(placed.operand))
        if channels * components and (placed.copied or (placed.operand.name, number) not in used)
    ]


def _over_rows(name: str, index: str, columns: Sequence[Statement], writes: Sequence[Storage]) -> Kernel | None:
    body = [Let(ROW, TASK), *(in_columns(n, 1, [statement]) for n, statement in enumerate(columns))]
    work = 4 * sum(storage.width for storage in writes)
    return Kernel(name, index, len(columns), body, frozenset(s.name for s in writes), work) if columns else None

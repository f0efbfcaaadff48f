"""The loop nest around the arithmetic: rows, chunks of edges, groups, steps, passes, edges."""

from __future__ import annotations

from collections.abc import Sequence

from ...form.csr import lookup_name
from ...form.form import EDGE
from ...ir.kernel import (
    COLUMN,
    COLUMN_END,
    ROW,
    STEP,
    TASK,
    Afresh,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Lookup,
    Name,
    Set,
    Statement,
    Team,
    op,
)
from ...ir.tiles import BEGIN, END, POSITION, TILE, TILE_BEGIN, on_piece, pieces_of_slot, tile_slots
from ...schedule.passes import Group, Pass, Schedule, slots_of
from . import prefetch
from .access import GroupMemory, memories
from .arithmetic import PassBuilder
from .long_rows import choose_targets
from .packing import each_step, in_columns, move, move_in, move_out, on_lanes
from .placement import Placement

FIRST, LAST = Name("first"), Name("last")


def contraction(plan: Schedule, placement: Placement) -> Kernel:
    """The kernel that does a Schedule's arithmetic."""
    walks = plan.owner != EDGE
    partials = list(placement.partials.values())
    body = _on_warps(plan, placement) if plan.tuning.warps else _on_cores(plan, placement)
    if walks:
        body = on_piece(plan.owner, [*choose_targets(plan, partials), *body])
        body = pieces_of_slot(plan.owner, body) if plan.tuning.warps else body
    else:
        body = [Let(ROW, TILE_BEGIN + TASK), Let(BEGIN, ROW), Let(END, ROW + 1), *body]
    placed = [*placement.inputs.values(), *partials]
    writes = {p.direct.name for p in placed if p.staged}
    writes |= {storage.name for p in partials for storage in (p.sink, p.target, p.cuts) if storage}
    varying = [p.operand for p in placed if not plan.stationary(p.operand.name)]
    streamed = sum(operand.width for operand in varying if operand.index == EDGE)
    gathered = sum(operand.width for operand in varying if operand.index != EDGE)
    tabulated = sum(2 * plan.form[name].width for name in placement.tables)
    return Kernel(
        f"partials_{'_'.join(plan.form.wanted)}",
        plan.owner if walks else TILE,
        plan.total_columns,
        body,
        frozenset(writes),
        work=streamed + gathered + tabulated,
        walks=walks,
        scatters=placement.scatters,
        own_tasks=tile_slots(plan.owner) if walks and plan.tuning.warps else None,
        team=Team(gathers=gathered + tabulated > streamed, crowded=len(placed) + len(placement.tables) > 7),
    )


def _varying(plan: Schedule, pieces: Pass) -> list[str]:
    """The indices whose rows change from edge to edge."""
    return sorted({plan.form[slot.operand].index for slot in slots_of(pieces)} - {plan.owner})


def _on_warps(plan: Schedule, placement: Placement) -> list[Statement]:
    """A warp owns one step of one group, and hides latency by loading early."""
    body = []
    column = 0
    for group, memory in zip(plan.groups, memories(plan, placement), strict=True):
        passes = [_warp_pass(plan, placement, group, memory, pieces) for pieces in group.passes]
        body.append(in_columns(column, group.steps, [Let(STEP, COLUMN - column), *passes]))
        column += group.steps
    return body


def _warp_pass(plan: Schedule, placement: Placement, group: Group, memory: GroupMemory, pieces: Pass) -> Statement:
    builder = PassBuilder(plan, memory)
    before, each = builder.before.statements, builder.each.statements
    for index in _varying(plan, pieces):
        upcoming = Name(f"next_{index}")
        before.append(Let(upcoming, op("int32", prefetch.row_at(plan, index, BEGIN)), mutable=True))
        each += [Let(Name(index), upcoming), Set(upcoming, prefetch.row_at(plan, index, POSITION, 1))]
    ahead: Sequence[Statement] = []
    if plan.owner != EDGE:
        # Each edge's own numbers come from DRAM, so their loads lead the loop.
        for piece in pieces:
            for at, slot in enumerate(piece.path.slots):
                operand = plan.form[slot.operand]
                streamed = operand.index == EDGE and not operand.broadcast and operand.name not in placement.tables
                if streamed and slot in plan.form.read_slots(piece.path):
                    for components, _ in piece.path.coefficients:
                        memory.load(builder.each, slot, components[at])
        if plan.tuning.prefetch:
            ahead = prefetch.same_columns(plan, placement, memory, pieces, POSITION).statements
    each += ahead[:1]
    builder.build(pieces)
    loop = For(POSITION, BEGIN, END, [*each, *ahead[1:]])
    return on_lanes(group.channels, group.lanes, [Afresh(), *before, loop, *builder.after.statements])


def _on_cores(plan: Schedule, placement: Placement) -> list[Statement]:
    """A thread owns whole groups, and takes all of them through one chunk of edges at a time."""
    members = list(zip(plan.groups, memories(plan, placement), strict=True))
    builders = [[PassBuilder(plan, memory).build(pieces) for pieces in group.passes] for group, memory in members]
    # A partly filled step after others prefetches nothing.
    steps = [max(1, group.channels // group.lanes) for group in plan.groups]
    work = sum(count * len(b.each.statements) for count, own in zip(steps, builders, strict=True) for b in own)

    # Only a kernel that scatters has too few tasks for many threads, and is given out by column.
    some_columns = op("lt", COLUMN_END - COLUMN, plan.total_columns)
    rows = prefetch.WholeRows(plan, placement, Name("all_columns") if placement.scatters else 1)
    chunk: list[Statement] = [Let(LAST, op("min", FIRST + Name("chunk"), END)), *rows.start(FIRST)]
    for column, (group, memory) in enumerate(members):
        passes, plain_passes = [], []
        for pieces, builder in zip(group.passes, builders[column], strict=True):
            pointers, prefetches, moves = rows.advance(len(builder.each.statements) / work)
            # Branches come first: LLVM would sink arithmetic past one, and run out of registers.
            each = [*pointers, *moves]
            if placement.scatters:
                each.append(
                    If(some_columns, prefetch.same_columns(plan, placement, memory, pieces, POSITION).statements)
                )
            rows_here = [Let(Name(i), Lookup(lookup_name(plan.owner, i), POSITION)) for i in _varying(plan, pieces)]
            if placement.scatters:
                prefetches = prefetch.spread(prefetches, prefetch.next_step(plan, placement, memory, pieces).statements)
            passes.append(_pass(builder, [*each, *rows_here, *prefetch.spread(builder.each.statements, prefetches)]))
            plain_passes.append(_pass(builder, [*rows_here, *builder.each.statements]))
        chunk.append(in_columns(column, 1, each_step(plan, group.channels, passes, plain_passes)))

    stages = [_staging(plan, placement, group) for group in plan.groups]
    return [
        *(in_columns(column, 1, stage_in) for column, (stage_in, _) in enumerate(stages)),
        Let(Name("all_columns"), op("select", some_columns, 0, 1)),
        Let(Name("chunk"), _even_chunk(END - BEGIN, plan.tuning.chunk if rows.streams else plan.tuning.long_chunk)),
        For(FIRST, BEGIN, END, chunk, step=Name("chunk")),
        *(in_columns(column, 1, stage_out) for column, (_, stage_out) in enumerate(stages)),
    ]


def _pass(builder: PassBuilder, each: Sequence[Statement]) -> list[Statement]:
    return [*builder.before.statements, For(POSITION, FIRST, LAST, each, nonempty=True), *builder.after.statements]


def _even_chunk(edges: Expr, most: int) -> Expr:
    chunks = op("max", op("div", op("add", edges, most - 1), most), 1)
    return op("div", op("sub", op("add", edges, chunks), 1), chunks)


def _staging(plan: Schedule, placement: Placement, group: Group) -> tuple[list[Statement], list[Statement]]:
    """Moves between the caller's layout and the thread's own copy of a row, before and after its edges."""
    stage_in, stage_out = [], []
    for slot in group.slots:
        if (placed := placement.inputs.get(slot.operand)) and placed.staged:
            stage_in.append(move_in(plan, placed, slot.segment))
        if (placed := placement.partials.get(slot.operand)) and placed.staged:
            if placed.zeroed:
                target = placed.direct, placed.direct.places[slot.segment][0]
                stage_in.append(move(plan, plan.form.segment(slot), target, placed.direct, (), ROW))
            stage_out.append(move_out(plan, placed, slot.segment))
    return stage_in, stage_out

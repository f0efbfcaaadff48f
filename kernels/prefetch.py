"""Asks for the rows of later edges while the present ones are computed."""

from __future__ import annotations

from collections.abc import Sequence

from .access import GroupMemory
from .arithmetic import Block
from .form import EDGE
from .ir import COLUMN, COLUMN_END, Expr, If, Let, Lookup, Name, Pointer, Prefetch, Set, Statement, count_of, op
from .placement import Placement
from .schedule import Pass, Schedule, slots_of
from .storage import Storage
from .walk import lookup_name

_LINE_BYTES = 64


def row_at(plan: Schedule, index: str, position: Expr) -> Expr:
    """The row of `index` at a position that may lie past the last edge."""
    position = op("min", position, count_of(EDGE) - 1)
    return position if index == plan.owner else Lookup(lookup_name(plan.owner, index), position)


def same_columns(plan: Schedule, placement: Placement, memory: GroupMemory, pieces: Pass, position: Name) -> Block:
    """Prefetch what this pass will itself use a few edges on."""
    block = Block("ahead")
    row = Name("edge_ahead")
    block.statements.append(Let(row, row_at(plan, EDGE, position + plan.tuning.prefetch)))
    # A warp's stores cover whole sectors and fetch nothing; a CPU's fetch their line first.
    sides = [placement.inputs] if plan.tuning.warps else [placement.inputs, placement.partials]
    for slot in slots_of(pieces):
        for placed in (side[slot.operand] for side in sides if slot.operand in side):
            if placed.operand.index == EDGE and not placed.operand.broadcast:
                place = placed.array.places[slot.segment][0]
                pointer = memory.pointer(block, placed.array, place.step, row)
                block.statements.append(Prefetch(pointer, place.offset, place.lane))
    return block


class WholeRows:
    """Prefetches whole rows in address order, a share of them in each iteration of each pass.

    A core reads memory half as fast again in this order as in the order in which passes use it.
    """

    def __init__(self, plan: Schedule, placement: Placement) -> None:
        self._plan = plan
        self._streams: dict[tuple[str, int], list[Storage]] = {}
        for placed in (*placement.inputs.values(), *placement.partials.values()):
            if placed.operand.index == EDGE and not placed.operand.broadcast:
                self._streams.setdefault((EDGE, placed.array.width), []).append(placed.array)
        self.applies = op("le", plan.total_columns, COLUMN_END - COLUMN)

    def start(self, position: Expr) -> list[Statement]:
        ahead = op("add", position, self._plan.tuning.prefetch)
        return [
            Let(cursor, value, mutable=True)
            for number in range(len(self._streams))
            for cursor, value in zip(self._cursor(number), (ahead, 0), strict=True)
        ]

    def advance(self, share: float) -> tuple[list[Statement], list[Statement]]:
        """Statements that move on by `share` of a row, and the prefetches to issue after them."""
        moves: list[Statement] = []
        prefetches: list[Statement] = []
        for number, ((index, width), storages) in enumerate(self._streams.items()):
            position, offset = self._cursor(number)
            amount = min(width, int(width * share) + 1)
            row, moved = Name(f"stream{number}_row"), Name(f"stream{number}_moved")
            within = op("lt", moved, width)
            moves.append(Let(row, row_at(self._plan, index, position)))
            moves += [Pointer(f"{s.name}_stream", s.name, offset + s.row(row)) for s in storages]
            moves += [
                Let(moved, offset + amount),
                Set(offset, op("select", within, moved, moved - width)),
                Set(position, op("select", within, position, position + 1)),
            ]
            lines = range(0, amount, _LINE_BYTES // self._plan.itemsize)
            prefetches += [Prefetch(f"{s.name}_stream", line, 0) for line in lines for s in storages]
        return moves, prefetches

    def otherwise(self, body: Sequence[Statement]) -> Statement:
        """Run `body` in a thread that has only some of the columns, and so no use for whole rows."""
        return If(op("lt", COLUMN_END - COLUMN, self._plan.total_columns), body)

    @staticmethod
    def _cursor(number: int) -> tuple[Name, Name]:
        return Name(f"stream{number}_position"), Name(f"stream{number}_offset")


def spread(body: Sequence[Statement], extras: Sequence[Statement]) -> list[Statement]:
    """`body` with `extras` evenly among it: a burst of prefetches would stall on the fill buffers."""
    result = list(body)
    for number in reversed(range(len(extras))):
        result.insert(number * len(body) // len(extras), extras[number])
    return result

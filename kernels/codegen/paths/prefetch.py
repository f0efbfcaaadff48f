"""Asks for the rows of later edges while the present ones are computed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...form.csr import lookup_name
from ...form.form import EDGE
from ...ir.builder import Block
from ...ir.kernel import Expr, If, Let, Lookup, Name, Pointer, Prefetch, Set, Statement, count_of, op
from ...schedule.passes import Pass, Schedule, slots_of
from ...schedule.storage import Storage
from .access import GroupMemory
from .placement import Placed, Placement

_LINE_BYTES = 64


def row_at(plan: Schedule, index: str, position: Expr, ahead: int = 0) -> Expr:
    """The row of `index` so many edges after a position, or that of the last edge."""
    position = op("int32", op("min", position, op("int32", count_of(EDGE) - (1 + ahead))) + ahead)
    return position if index == plan.owner else Lookup(lookup_name(plan.owner, index), position)


def _vectors(placement: Placement, pieces: Pass, *, partials: bool) -> Iterator[tuple[Placed, int]]:
    """The segments with channels that a pass reads, and those that it writes if `partials`."""
    for slot in slots_of(pieces):
        for side in (placement.inputs, placement.partials) if partials else (placement.inputs,):
            if slot.operand in side and not side[slot.operand].operand.broadcast:
                yield side[slot.operand], slot.segment


def same_columns(plan: Schedule, placement: Placement, memory: GroupMemory, pieces: Pass, position: Name) -> Block:
    """Prefetch the per-edge numbers that this pass will itself use a few edges on."""
    block = Block("ahead")
    row = Name("edge_ahead")
    block.statements.append(Let(row, row_at(plan, EDGE, position, plan.tuning.prefetch)))
    # A warp's stores cover whole sectors and fetch nothing; a core's fetch their line first.
    for placed, segment in _vectors(placement, pieces, partials=not plan.tuning.warps):
        if placed.operand.index == EDGE:
            place = placed.array.places[segment][0]
            pointer = memory.pointer(block, placed.array, place.step, row, position + plan.tuning.prefetch)
            block.statements.append(Prefetch(pointer, place.offset, place.lane))
    return block


def next_step(plan: Schedule, placement: Placement, memory: GroupMemory, pieces: Pass) -> Block:
    """Prefetch what the next step will gather and scatter for this edge: the streamed rows push it out of L2."""
    block = Block("next")
    for placed, segment in _vectors(placement, pieces, partials=True):
        if placed.operand.index not in (EDGE, plan.owner):
            place = placed.direct.places[segment][0]
            pointer = memory.pointer(block, placed.direct, place.step)
            channels, count = placed.operand.segments[segment]
            components = range(count)
            lanes = place.component if place.lane == 1 else plan.tuning.lanes(channels, plan.itemsize)
            block.statements += [
                Prefetch(pointer, place.offset + place.step + c * lanes, 0, near=True) for c in components
            ]
    return block


class WholeRows:
    """Prefetches whole per-edge rows in address order, a share of them in each iteration of each pass.

    A core reads memory half as fast again in this order as in the order in which passes use it.
    The cursor stands still unless `enabled` is 1.
    """

    def __init__(self, plan: Schedule, placement: Placement, enabled: Expr) -> None:
        self._plan = plan
        self._enabled = enabled
        self.streams: dict[int, list[Storage]] = {}
        for placed in (*placement.inputs.values(), *placement.partials.values()):
            if placed.operand.index == EDGE and not placed.operand.broadcast:
                self.streams.setdefault(placed.array.width, []).append(placed.array)

    def start(self, first: Expr) -> list[Statement]:
        statements: list[Statement] = []
        for width in self.streams:
            position, offset = self._cursor(width)
            statements += [Let(position, op("add", first, self._plan.tuning.prefetch), True), Let(offset, 0, True)]
            statements += [Let(name, value, mutable=True) for name, value in self._row_starts(width)]
        return statements

    def advance(self, share: float) -> tuple[list[Statement], list[Statement], list[Statement]]:
        """For `share` of a row: pointers to it, the prefetches, and statements that move on past it."""
        pointers: list[Statement] = []
        prefetches: list[Statement] = []
        moves: list[Statement] = []
        for width, storages in self.streams.items():
            position, offset = self._cursor(width)
            amount = min(width, int(width * share) + 1)
            starts = self._row_starts(width)
            for storage, (start, _) in zip(storages, starts, strict=True):
                pointers.append(Pointer(f"{storage.name}_stream", storage.name, start + offset))
            lines = range(0, amount, _LINE_BYTES // self._plan.itemsize)
            prefetches += [Prefetch(f"{s.name}_stream", line, 0) for line in lines for s in storages]
            next_row = [Set(offset, offset - width), Set(position, position + 1), *(Set(*pair) for pair in starts)]
            moves += [Set(offset, offset + op("mul", amount, self._enabled)), If(op("le", width, offset), next_row)]
        return pointers, prefetches, moves

    def _row_starts(self, width: int) -> list[tuple[Name, Expr]]:
        position = self._cursor(width)[0]
        row = row_at(self._plan, EDGE, position)
        return [(Name(f"{s.name}_start"), s.row(row, position=position)) for s in self.streams[width]]

    @staticmethod
    def _cursor(width: int) -> tuple[Name, Name]:
        return Name(f"stream{width}_position"), Name(f"stream{width}_offset")


def spread(body: Sequence[Statement], extras: Sequence[Statement]) -> list[Statement]:
    """`body` with `extras` evenly among it: a burst of prefetches would stall on the fill buffers."""
    result = list(body)
    for number in reversed(range(len(extras))):
        result.insert(number * len(body) // len(extras), extras[number])
    return result

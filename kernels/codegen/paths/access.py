"""The loads and stores of one group of passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import product

from ...form.form import EDGE, Slot
from ...ir.builder import Block
from ...ir.kernel import INTERLEAVED_AT_ONCE, ROW, STEP, VECTOR, Expr, Load, Name, Store, StoreSums, op
from ...ir.tiles import POSITION
from ...schedule.passes import Group, Schedule
from ...schedule.storage import Storage
from .arithmetic import Sums
from .placement import Placed, Placement

# Sums over lanes are taken this many at a time, for little more than one shuffle each.
_SUMS_AT_ONCE = 16


class GroupMemory:
    """The first store to a segment writes all of it and later ones add, so outputs need no zero-fill."""

    def __init__(self, plan: Schedule, placement: Placement, group: Group, copies: Mapping[Slot | str, int]) -> None:
        self._plan = plan
        self._placement = placement
        self._group = group
        self._copies = copies
        self._written: set[Slot | str] = set()
        self._slopes: dict[str, Sums] = {}

    def pointer(
        self, block: Block, storage: Storage, step: int, row: Expr | None = None, position: Expr = POSITION
    ) -> str:
        """The address of this edge's row, plus `step` elements for each STEP."""
        if row is None:
            row = ROW if storage.index == self._plan.owner else Name(storage.index)
        at = storage.row(row, position=position)
        if step:
            at = STEP * step + at
        return block.pointer(storage.name, at)

    def load(self, block: Block, slot: Slot, component: int) -> Name:
        if slot.operand in self._placement.tables:
            return self._tabulated(block, slot, component, 0)
        placed, warps = self._placement.inputs[slot.operand], self._plan.tuning.warps
        if placed.operand.broadcast:
            return self._broadcast(block, placed, placed.operand.offsets[slot.segment] + component)
        if (slot, component) not in block.values:
            place = placed.direct.places[slot.segment][0]
            together = place.run(component)
            lane = len(together) if place.vectors else place.lane
            # Interleaved components are loaded together where that takes fewer shuffles than gathering one.
            if 1 < lane <= INTERLEAVED_AT_ONCE and not warps:
                together = range(lane)
            for at in together:
                block.values[slot, at] = Name(f"{slot.operand}{slot.segment}_{at}", real=True)
            values = tuple((place.at(at), block.values[slot, at]) for at in together)
            once = placed.operand.index == EDGE and lane == 1
            block.statements.append(Load(self.pointer(block, placed.direct, place.step), lane, values, once=once))
        return block.values[slot, component]

    def _broadcast(self, block: Block, placed: Placed, offset: int) -> Name:
        name, length = placed.operand.name, VECTOR if self._plan.tuning.warps and placed.direct.scratch else 1
        if (name, offset) not in block.values:
            first = offset - offset % length
            together = range(first, min(first + length, placed.operand.width))
            block.values |= {(name, at): Name(f"{name}_at{at}", real=True) for at in together}
            values = tuple((at, block.values[name, at]) for at in together)
            block.statements.append(Load(self.pointer(block, placed.direct, 0), 0, values))
        return block.values[name, offset]

    def _tabulated(self, block: Block, slot: Slot, component: int, number: int) -> Name:
        table = self._placement.tables[slot.operand]
        place = table.places[slot.segment][0]
        row = ROW if self._plan.owner == EDGE else POSITION
        return table.combination(block, number, row, place.step, place.at(component), place.lane)

    def store(self, block: Block, slot: Slot, sums: Sums) -> None:
        if table := self._placement.tables.get(slot.operand):
            slopes = self._slopes.setdefault(slot.operand, {})
            for (component, value), at in product(sums.items(), range(table.slopes.width)):
                slopes[at] = block.add_product(slopes.get(at), [self._tabulated(block, slot, component, 1 + at), value])
            return
        placed = self._placement.partials[slot.operand]
        atomic = placed.scattered and self._plan.tuning.atomics
        place = placed.direct.places[slot.segment][0 if atomic else self._copies[slot]]
        add = placed.zeroed or slot in self._written
        self._written.add(slot)
        components = sorted(sums) if add else range(self._plan.form.segment(slot).components)
        values = tuple((place.at(component), sums.get(component, 0.0)) for component in components)
        pointer = self.pointer(block, _written(placed), place.step)
        block.statements.append(Store(pointer, place.lane, values, add, atomic))

    def flush(self, block: Block) -> None:
        while self._slopes:
            self.store_broadcast(block, *self._slopes.popitem())

    def store_broadcast(self, block: Block, operand: str, sums: Sums) -> None:
        placed = self._placement.partials[operand]
        width = placed.operand.width
        start = placed.direct.places[0][self._copies[operand]].offset
        steps_share_a_copy = self._plan.columns(self._group) < self._group.steps
        pointer = self.pointer(block, _written(placed), 0 if steps_share_a_copy else width)
        first = not placed.zeroed and operand not in self._written
        self._written.add(operand)
        add = op("lt", 0, STEP) if first and steps_share_a_copy else int(not first)
        window = min(self._group.lanes, _SUMS_AT_ONCE)
        for offset in range(0, width, window) if first else range(min(sums), max(sums) + 1, window):
            columns = range(offset, min(offset + window, width if first else max(sums) + 1))
            if first or any(column in sums for column in columns):
                values = tuple(sums.get(column, 0.0) for column in columns)
                block.statements.append(StoreSums(pointer, start + offset, values, add))


def _written(placed: Placed) -> Storage:
    return placed.direct if placed.staged else placed.target


def memories(plan: Schedule, placement: Placement) -> list[GroupMemory]:
    """One for each group, each with its own copy of every output that groups share."""
    taken: Counter[Slot | str] = Counter()
    result = []
    for group in plan.groups:
        result.append(GroupMemory(plan, placement, group, taken.copy()))
        taken.update(group.slots)
        taken.update({slot.operand: plan.columns(group) for slot in group.slots})
    return result

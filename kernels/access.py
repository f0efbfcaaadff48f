"""The loads and stores of one group of passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from .arithmetic import Block, Sums
from .form import Slot
from .ir import INTERLEAVED_AT_ONCE, ROW, Expr, Load, Name, Pointer, Store, StoreSums, op
from .moves import STEP
from .placement import Placed, Placement
from .schedule import Group, Schedule
from .storage import Storage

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

    def pointer(self, block: Block, storage: Storage, step: int, row: Expr | None = None) -> str:
        """The address of this edge's row, plus `step` elements for each STEP."""
        if row is None:
            row = ROW if storage.index == self._plan.owner else Name(storage.index)
        at = storage.row(row)
        if step:
            at = STEP * step + at
        if (storage.name, at) not in block.pointers:
            name = block.pointers[storage.name, at] = f"{storage.name}_{block.prefix}{len(block.pointers)}"
            block.statements.append(Pointer(name, storage.name, at))
        return block.pointers[storage.name, at]

    def load(self, block: Block, slot: Slot, component: int) -> Name:
        if (slot, component) not in block.values:
            placed = self._placement.inputs[slot.operand]
            if placed.operand.broadcast:
                step, lane, offset = 0, 0, placed.operand.offsets[slot.segment] + component
            else:
                place = placed.direct.places[slot.segment][0]
                step, lane, offset = place.step, place.lane, place.at(component)
            # Interleaved components are loaded together where that takes fewer shuffles than gathering one.
            together = range(lane) if 1 < lane <= INTERLEAVED_AT_ONCE and not self._plan.tuning.warps else [component]
            for at in together:
                block.values[slot, at] = Name(f"{slot.operand}{slot.segment}_{at}", real=True)
            values = tuple((offset + at - component, block.values[slot, at]) for at in together)
            block.statements.append(Load(self.pointer(block, placed.direct, step), lane, values))
        return block.values[slot, component]

    def store(self, block: Block, slot: Slot, sums: Sums) -> None:
        placed = self._placement.partials[slot.operand]
        place = placed.direct.places[slot.segment][self._copies[slot]]
        add = placed.zeroed or slot in self._written
        self._written.add(slot)
        components = sorted(sums) if add else range(self._plan.form.segment(slot).components)
        values = tuple((place.at(component), sums.get(component, 0.0)) for component in components)
        block.statements.append(Store(self.pointer(block, _written(placed), place.step), place.lane, values, add))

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

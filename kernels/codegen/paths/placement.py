"""Decides which operands a kernel uses where they are, and which through the workspace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...form.form import EDGE, Operand
from ...ir.plan import Rows
from ...schedule.passes import Schedule
from ...schedule.storage import Storage, in_tile, in_vectors, packed, partial_name
from ..terms.tables import Table

# One thread copies a whole row.
_COPIED_WIDTHS = range(3, 65)


@dataclass(frozen=True)
class Placed:
    """An input or a partial: `array` is where the rest of the Plan has it, and the arithmetic uses `direct`."""

    operand: Operand
    array: Storage
    direct: Storage
    zeroed: bool = False
    """Whether `direct` starts as zeros and is only added to."""
    scattered: bool = False
    cuts: Storage | None = None
    """Where the later pieces of long rows put what the first piece puts in `sink`."""

    @property
    def staged(self) -> bool:
        """Whether the kernel itself moves each row between `array` and `direct`."""
        return self.direct.scratch == "worker"

    @property
    def copied(self) -> bool:
        """Whether another kernel moves all rows between them."""
        return self.direct != self.array and not self.staged

    @property
    def sink(self) -> Storage:
        """Where the kernel leaves a partial."""
        return self.array if self.staged else self.direct

    @property
    def target(self) -> Storage:
        """`sink`, as one task sees it."""
        return replace(self.sink, name=f"{self.sink.name}_row", alias=True) if self.cuts else self.sink


@dataclass(frozen=True)
class Placement:
    inputs: dict[str, Placed]
    partials: dict[str, Placed]
    tables: Mapping[str, Table]
    """The operands that the arithmetic makes from a table as it goes."""

    @property
    def scatters(self) -> bool:
        return any(placed.scattered for placed in self.partials.values())


def place(
    plan: Schedule,
    values: Mapping[str, Storage],
    partials: Mapping[str, Storage],
    tables: Mapping[str, Table],
    tag: str,
) -> Placement:
    """`values` and `partials` are where the operands are to be found and left. `tag` tells Schedules apart."""
    form = plan.form
    inputs = {name: _input(plan, form[name], values[name], tag) for name in form.inputs if name not in tables}
    operands = {name: tables[name].slopes if name in tables else form[name] for name in form.wanted}
    outputs = {
        name: _with_cuts(plan, _partial(plan, operand, partials[name], tag), tag) for name, operand in operands.items()
    }
    return Placement(inputs, outputs, tables)


def _users(plan: Schedule, operand: Operand) -> list[int]:
    """How many groups use each segment."""
    users = Counter(slot.segment for group in plan.groups for slot in group.slots if slot.operand == operand.name)
    return [users[segment] for segment in range(len(operand.segments))]


def _input(plan: Schedule, operand: Operand, array: Storage, tag: str) -> Placed:
    copies = [min(users, 1) for users in _users(plan, operand)]
    direct, may_copy = array, plan.tuning.warps and not plan.tuning.unpacked and not array.scratch
    if operand.strided and operand.index == plan.owner:
        if not plan.tuning.warps:
            direct = packed(f"{operand.name}_stage{tag}", operand, copies, plan.tuning, plan.itemsize, "worker")
    elif operand.strided and operand.index != EDGE and not plan.tuning.unpacked:
        # Each row is read once for every edge that uses it, so it pays to rearrange it first.
        name = f"{operand.name}_packed{tag}"
        direct = packed(name, operand, copies, plan.tuning, plan.itemsize, "index", runs=plan.tuning.warps)
    elif operand.broadcast and operand.index == EDGE != plan.owner and operand.width in _COPIED_WIDTHS and may_copy:
        # Every warp of a node reads these rows. The caller's need not be aligned, and would take a load a number.
        direct = in_vectors(f"{operand.name}_packed{tag}", operand.width, plan.owner)
    return Placed(operand, array, direct)


def _partial(plan: Schedule, operand: Operand, array: Storage, tag: str) -> Placed:
    scattered = operand.index not in (EDGE, plan.owner)
    stationary = plan.stationary(operand.name)
    rows: Rows = "part" if scattered else "index"

    def through(suffix: str, copies: list[int], rows: Rows, zeroed: bool) -> Placed:
        direct = packed(
            f"{partial_name(operand.name)}_{suffix}{tag}", operand, copies, plan.tuning, plan.itemsize, rows
        )
        if operand.index == EDGE and rows != "worker":
            direct = in_tile(direct, plan.owner)
        return Placed(operand, array, direct, zeroed, scattered)

    if operand.broadcast:
        writers = (group for group in plan.groups if any(slot.operand == operand.name for slot in group.slots))
        return through("copies", [sum(map(plan.columns, writers))], rows, operand.index != EDGE)
    users = _users(plan, operand)
    if scattered and plan.tuning.atomics:
        if plan.tuning.unpacked or not operand.strided:
            return Placed(operand, array, array, True, True)
        return through("sums", [min(count, 1) for count in users], "index", True)
    if (scattered and not plan.tuning.unpacked) or max(users, default=0) > 1:
        return through("copies", users, rows, scattered)
    if not plan.tuning.warps and (stationary or (operand.strided and operand.index == plan.owner)):
        return through("stage", users, "worker", stationary)
    return Placed(operand, array, array, scattered, scattered)


def _with_cuts(plan: Schedule, placed: Placed, tag: str) -> Placed:
    if not plan.stationary(placed.operand.name):
        return placed
    return replace(
        placed, cuts=replace(placed.sink, name=f"{partial_name(placed.operand.name)}_cuts{tag}", scratch="cut")
    )

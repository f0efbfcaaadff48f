"""Decides which operands a kernel uses where they are, and which through the workspace."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from .form import EDGE, Operand
from .schedule import Schedule
from .storage import Private, Storage, given, packed, partial_name


@dataclass(frozen=True)
class Placed:
    """An input or a partial: `array` is the caller's, and the arithmetic uses `direct`."""

    operand: Operand
    array: Storage
    direct: Storage
    zeroed: bool = False
    """Whether `direct` starts as zeros and is only added to."""

    @property
    def staged(self) -> bool:
        """Whether the kernel itself moves each row between `array` and `direct`."""
        return self.direct.private == "worker"


@dataclass(frozen=True)
class Placement:
    inputs: dict[str, Placed]
    partials: dict[str, Placed]

    @property
    def scatters(self) -> bool:
        return any(placed.direct.private == "part" for placed in self.partials.values())


def place(plan: Schedule) -> Placement:
    return Placement(
        {name: _input(plan, plan.form[name]) for name in plan.form.inputs},
        {name: _partial(plan, plan.form[name]) for name in plan.form.wanted},
    )


def _users(plan: Schedule, operand: Operand) -> list[int]:
    """How many groups use each segment."""
    users = Counter(slot.segment for group in plan.groups for slot in group.slots if slot.operand == operand.name)
    return [users[segment] for segment in range(len(operand.segments))]


def _input(plan: Schedule, operand: Operand) -> Placed:
    array = given(operand.name, operand, plan.tuning, plan.itemsize)
    copies = [min(users, 1) for users in _users(plan, operand)]
    direct = array
    if operand.strided and operand.index == plan.owner:
        if not plan.tuning.warps:
            direct = packed(f"{operand.name}_stage", operand, copies, plan.tuning, plan.itemsize, "worker")
    elif operand.strided and operand.index != EDGE:
        # Each row is read once for every edge that uses it, so it pays to rearrange it first.
        direct = packed(f"{operand.name}_packed", operand, copies, plan.tuning, plan.itemsize)
    return Placed(operand, array, direct)


def _partial(plan: Schedule, operand: Operand) -> Placed:
    array = given(partial_name(operand.name), operand, plan.tuning, plan.itemsize)
    scattered = operand.index not in (EDGE, plan.owner)
    stationary = plan.stationary(operand.name)
    private: Private = "part" if scattered else None

    def through(suffix: str, copies: list[int], private: Private, zeroed: bool) -> Placed:
        direct = packed(f"{array.name}_{suffix}", operand, copies, plan.tuning, plan.itemsize, private)
        return Placed(operand, array, direct, zeroed)

    if operand.broadcast:
        writers = (group for group in plan.groups if any(slot.operand == operand.name for slot in group.slots))
        return through("copies", [sum(map(plan.columns, writers))], private, operand.index != EDGE)
    users = _users(plan, operand)
    if scattered or max(users, default=0) > 1:
        return through("copies", users, private, scattered)
    if not plan.tuning.warps and (stationary or (operand.strided and operand.index == plan.owner)):
        return through("stage", users, "worker", stationary)
    return Placed(operand, array, array)

"""The Plan: the kernels that compute a Form, in order, and the scratch that they need.

A Plan holds no sizes. `Plan.workspace` assigns offsets once a call has supplied them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .form import EDGE, Form, partials
from .ir import Kernel
from .loops import contraction
from .moves import finish, prepare
from .placement import place
from .schedule import Schedule, schedule
from .storage import Storage
from .tuning import Tuning

ALIGNMENT = 256

# Private copies of scattered outputs may take this share of the per-edge operands' memory,
_PARTS_SHARE = 1 / 8
# and each copy has to serve this many edges to be worth zeroing and summing.
_EDGES_PER_PART = 256


@dataclass(frozen=True)
class Workspace:
    """One call's scratch: each buffer's offset and size within `size` bytes."""

    buffers: dict[str, tuple[int, int]]
    size: int
    parts: int


@dataclass(frozen=True)
class Plan:
    form: Form
    kernels: tuple[Kernel, ...]
    scratch: tuple[Storage, ...]
    schedules: tuple[Schedule, ...]
    tuning: Tuning
    itemsize: int

    def parts(self, counts: Mapping[str, int]) -> int:
        """How many private copies scattered outputs get. It decides the bits, so it depends on sizes alone."""
        copy = sum(s.width * counts[s.index] for s in self.scratch if s.private == "part")
        if not copy:
            return 1
        per_edge = max((o.width for o in self.form.operands if o.index == EDGE), default=0)
        affordable = int(_PARTS_SHARE * per_edge * counts[EDGE]) // copy
        parts = max(1, min(self.tuning.parts, affordable, counts[EDGE] // _EDGES_PER_PART))
        return 1 << (parts.bit_length() - 1)

    def workspace(self, counts: Mapping[str, int], workers: int) -> Workspace:
        parts = self.parts(counts)
        buffers = {}
        end = 0
        for storage in self.scratch:
            rows = {None: counts[storage.index], "part": counts[storage.index] * parts, "worker": workers}
            size = rows[storage.private] * storage.width * self.itemsize
            buffers[storage.name] = (end, size)
            end += size + -size % ALIGNMENT
        return Workspace(buffers, end, parts)

    def __str__(self) -> str:
        lines = [f"scratch {s.name}[{s.private or s.index}], {s.width} wide" for s in self.scratch]
        lines += [f"launch {k.name} over {k.index} rows x {k.columns} columns" for k in self.kernels]
        return "\n".join(lines)


def make_plan(form: Form, owners: Sequence[str], tuning: Tuning, itemsize: int) -> Plan:
    """`owners` are the indices by which the edges have been sorted; with none, each edge stands alone."""
    kernels: list[Kernel | None] = []
    scratch: list[Storage] = []
    schedules = []
    for owner, wanted in _ownership(form, owners, tuning).items():
        plan = schedule(partials(form, wanted), owner, tuning, itemsize)
        placement = place(plan)
        by_index = {
            index: [
                [p for p in side.values() if p.operand.index == index]
                for side in (placement.inputs, placement.partials)
            ]
            for index in dict.fromkeys(operand.index for operand in form.operands)
        }
        kernels += [prepare(plan, index, *sides) for index, sides in by_index.items()]
        kernels += [contraction(plan, placement)] if plan.groups else []
        kernels += [finish(plan, index, sides[1]) for index, sides in by_index.items()]
        scratch += [p.direct for sides in by_index.values() for side in sides for p in side if p.direct.scratch]
        schedules.append(plan)
    # Launches run one after another, so buffers of one name can share the widest one's room.
    widest = {storage.name: storage for storage in sorted(scratch, key=lambda storage: storage.width)}
    named = tuple(replace(k, name=f"{k.name}_{n}") for n, k in enumerate(filter(None, kernels)))
    return Plan(form, named, tuple(widest.values()), tuple(schedules), tuning, itemsize)


def _ownership(form: Form, owners: Sequence[str], tuning: Tuning) -> dict[str, list[str]]:
    """Which index owns the kernel that computes each partial."""
    written = list(dict.fromkeys(form[name].index for name in form.wanted if form[name].index != EDGE))
    if unsorted := [index for index in written if index not in owners]:
        raise ValueError(f"partials are summed by {unsorted}; expected the edges to be sorted by those, not {owners}")
    if tuning.parts or not written:
        # The owner's rows are moved once, and the others once for each edge: a partial both ways.
        def saved(index: str) -> int:
            return sum(form[name].width for name in form.inputs + 2 * form.wanted if form[name].index == index)

        return {max(owners, key=saved, default=EDGE): list(form.wanted)}
    shares = {index: [name for name in form.wanted if form[name].index == index] for index in written}
    shares[written[0]] += [name for name in form.wanted if form[name].index == EDGE]
    return shares

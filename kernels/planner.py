"""From a Form to its Plan and Kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .cuts import add_cuts, clear_cuts
from .form import EDGE, Form, partials
from .ir import Kernel
from .loops import contraction
from .moves import finish, finish_edges, prepare
from .placement import Placed, place
from .plan import Allocate, EachTile, Launch, Plan, with_lifetimes
from .schedule import schedule
from .storage import partial_name
from .tuning import Tuning


def make_plan(form: Form, owners: Sequence[str], tuning: Tuning, itemsize: int) -> tuple[Plan, list[Kernel]]:
    """`owners` are the indices by which the edges have been sorted; with none, each edge stands alone."""
    kernels: list[Kernel] = []
    work: list[Launch | EachTile] = []
    buffers: list[Allocate] = []

    def launches(candidates: Sequence[Kernel | None]) -> tuple[Launch, ...]:
        new = [replace(k, name=f"{k.name}_{n}") for n, k in enumerate(filter(None, candidates), len(kernels))]
        kernels.extend(new)
        return tuple(Launch(k.name, k.index, k.columns, k.parameters, k.work, k.walks, k.scatters) for k in new)

    indices = [index for index in dict.fromkeys(operand.index for operand in form.operands) if index != EDGE]
    for number, (owner, wanted) in enumerate(_ownership(form, owners, tuning).items()):
        plan = schedule(partials(form, wanted), owner, tuning, itemsize)
        placement = place(plan, str(number or ""))
        inputs, outputs = list(placement.inputs.values()), list(placement.partials.values())
        work += launches([prepare(plan, index, _by(index, inputs), _by(index, outputs)) for index in indices])
        arithmetic = (
            [clear_cuts(plan, outputs), contraction(plan, placement), add_cuts(plan, outputs)] if plan.groups else []
        )
        work.append(EachTile(launches([*arithmetic, finish_edges(plan, _by(EDGE, outputs))])))
        work += launches([finish(plan, index, _by(index, outputs)) for index in indices])
        storages = [storage for placed in inputs + outputs for storage in (placed.direct, placed.cuts) if storage]
        buffers += [Allocate(s.name, s.scratch, s.index, s.width * itemsize) for s in storages if s.scratch]
    edge_bytes = itemsize * max((operand.width for operand in form.operands if operand.index == EDGE), default=0)
    steps = tuple(with_lifetimes(work, buffers))
    return Plan(
        steps, form.inputs, tuple(map(partial_name, form.wanted)), 1 if tuning.lean else tuning.parts, edge_bytes
    ), kernels


def _by(index: str, operands: Sequence[Placed]) -> list[Placed]:
    return [placed for placed in operands if placed.operand.index == index]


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

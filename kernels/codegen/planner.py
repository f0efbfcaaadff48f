"""From a Form to its Plan and Kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..dtypes import computing_size
from ..form.form import EDGE, SHARED, Form
from ..form.problem import Groups
from ..form.terms import Definition, Span, Spline, Spread
from ..ir.kernel import Kernel, Team
from ..ir.plan import EachTile, Launch, Plan, with_lifetimes
from ..schedule.passes import Schedule, schedule, slots_of
from ..schedule.storage import Storage, partial_name
from ..schedule.sweeps import Sweep, over_edges, sweeps, tabulated, tile_width
from ..tuning import Tuning
from .buffers import Buffers
from .paths.long_rows import add_cuts, clear_cuts
from .paths.loops import contraction
from .paths.packing import finish, finish_edges, prepare
from .paths.placement import Placed, place
from .terms import spline, stages
from .terms.rowwise import Domain
from .terms.stages import Assignment, Stages
from .terms.tables import Table


def make_plan(
    form: Form, owners: Sequence[str], tuning: Tuning, dtype: str, groups: Groups | None = None
) -> tuple[Plan, list[Kernel]]:
    """`owners` are the indices by which the edges have been sorted; with none, each edge stands alone."""
    planner, itemsize = _Planner(form, tuning, dtype), computing_size(dtype)
    found = list(sweeps(over_edges(form), groups, owners, tuning))
    planner.add(planner.buffers.clear_sums())
    for number, sweep in enumerate(found):
        planner.sweep(sweep, str(number or ""))
    for definition in reversed(form.definitions):
        if form[definition.operand].index != EDGE:
            planner.at_nodes(definition, back=True)
    planner.add(planner.buffers.deliver())

    widest = max(tile_width(sweep.form) for sweep in found)
    plan = Plan(
        tuple(with_lifetimes(planner.work, planner.buffers.allocations())),
        form.inputs,
        tuple(map(partial_name, form.wanted)),
        # Private copies are only for threads, and would outweigh all that splitting a sweep saves.
        most_copies=1 if tuning.unpacked or groups else max(tuning.copies, 1),
        edge_bytes=itemsize * max((operand.width for operand in form.operands if operand.index == EDGE), default=0),
        dtype=dtype,
        longest_tile=max(tuning.task_rows, tuning.tile_bytes // (itemsize * widest)) if widest else None,
        owners=tuple(owners),
        scattered=() if tuning.warps else tuple(sorted(planner.scattered)),
    )
    return plan, planner.kernels


class _Planner:
    def __init__(self, form: Form, tuning: Tuning, dtype: str) -> None:
        self.form, self.tuning, self.itemsize = form, tuning, computing_size(dtype)
        self.buffers = Buffers(form, tuning, dtype)
        self.stages = Stages(form, self.buffers.written, self.buffers.slices, self.buffers.note)
        self.kernels: list[Kernel] = []
        self.scattered: set[str] = set()
        self.work: list[Launch | EachTile] = []

    def add(self, kernels: Iterable[Kernel | None]) -> None:
        self.work += self._launches(kernels)

    def _launches(self, kernels: Iterable[Kernel | None]) -> tuple[Launch, ...]:
        new = [replace(k, name=f"{k.name}_{n}") for n, k in enumerate(filter(None, kernels), len(self.kernels))]
        self.kernels += new
        return tuple(
            Launch(k.name, k.index, k.columns, k.parameters, k.work, k.walks, k.scatters, k.tasks, k.team) for k in new
        )

    def _compute(self, names: Iterable[str]) -> None:
        """The values of those that are defined at nodes, unless they have been."""
        for name in names:
            if name in self.form.defined and self.buffers.values[name].name not in self.buffers.written:
                self.at_nodes(self.form.defined[name], back=False)

    def at_nodes(self, definition: Definition, back: bool) -> None:
        form, domain = self.form, Domain(self.form[definition.operand].index, EDGE, self.tuning, self.itemsize)
        if back:
            pairs = form.active_sources(definition)
            self._compute(term.spans[n].operand for term, at in pairs for n in definition.needed_for(term, at))
        else:
            self._compute(sorted(definition.uses))
        assignments = self._assignments(form, definition, back, self.buffers.values, self.buffers.partials)
        self.add(self.stages.kernels(_stage_name(definition, back), domain, assignments))

    def _assignments(
        self,
        form: Form,
        definition: Definition,
        back: bool,
        values: Mapping[str, Storage],
        partials: Mapping[str, Storage],
    ) -> list[Assignment]:
        """Adds the work of transposing the matrices that are better used so."""
        assignments = []
        for term, at in form.active_sources(definition) if back else [(t, definition.own(t)) for t in definition.terms]:
            assert not isinstance(term, Spline)
            changing = (at, definition.own(term)) if back else ()
            storages = tuple((partials if n in changing else values)[span.operand] for n, span in enumerate(term.spans))
            assignments.append(Assignment(term, at, storages))
        assignments, kernel = self.buffers.transposed(assignments)
        self.add([kernel])
        return assignments

    def sweep(self, sweep: Sweep, tag: str) -> None:
        (owner, form), buffers = sweep, self.buffers
        domain = Domain(EDGE, owner, self.tuning, self.itemsize)
        self._compute(form.inputs)
        plan = schedule(_arithmetic(sweep), owner, self.tuning, self.itemsize)
        values, partials, tables = buffers.in_sweep(sweep, tag, _stored_once(plan, form))
        inline = {name: tables[name] for name in tabulated(form)}

        # To the arithmetic, a shared operand is one that every owner has the same row of.
        shared = [operand.name for operand in form.operands if operand.index != plan.form[operand.name].index]
        own_values = values | {name: replace(values[name], index=owner, alias=True) for name in shared}
        by_owner = {name: buffers.scratch(f"{partial_name(name)}_rows{tag}", plan.form[name], owner) for name in shared}
        placement = place(plan, own_values, partials | by_owner, inline, tag)
        inputs, outputs = list(placement.inputs.values()), list(placement.partials.values())
        buffers.note(storage for placed in inputs + outputs for storage in (placed.direct, placed.cuts) if storage)
        buffers.written.update(placed.array.name for placed in outputs)
        self.scattered.update(placed.operand.index for placed in outputs if placed.scattered)
        totals = [
            Assignment(Spread((span, span), 1), 1, (by_owner[name], partials[name]))
            for name in shared
            if name in plan.form.wanted and (span := Span(name, 0, form[name].width)).channels
        ]

        indices = [index for index in dict.fromkeys(operand.index for operand in plan.form.operands) if index != EDGE]
        self.add([prepare(plan, index, _by(index, inputs), _by(index, outputs)) for index in indices])
        gathered = [name for name in form.wanted if form[name].index == owner != EDGE and name not in plan.form.wanted]
        if gathered:
            self.add([stages.clear(replace(domain, index=owner), [(partials[n], form[n].width) for n in gathered])])
            buffers.written.update(partials[name].name for name in gathered)

        tile: list[Kernel | None] = []
        for definition in form.definitions:
            tile += self._in_tile(domain, form, definition, False, values, partials, tables, inline)
        if short := [(p.direct, p.array, p.operand.width) for p in _by(EDGE, inputs) if p.copied]:
            tile.append(stages.short_rows("pack_edge", domain, short))
        if plan.groups:
            tile += [clear_cuts(plan, outputs), contraction(plan, placement), add_cuts(plan, outputs)]
        tile.append(finish_edges(plan, _by(EDGE, outputs), buffers.edge_results(form)))
        for definition in reversed(form.definitions):
            tile += self._in_tile(domain, form, definition, True, values, partials, tables, inline)
        tile += self.stages.kernels("sum_rows", domain, totals if owner == EDGE else ())
        tile.append(buffers.deliver_tile(domain, form, partials))
        self.work.append(EachTile(self._launches(tile)))
        self.add([finish(plan, index, _by(index, outputs)) for index in indices])
        self.add(self.stages.kernels("sum_rows", replace(domain, index=owner), () if owner == EDGE else totals))

    def _in_tile(
        self,
        domain: Domain,
        form: Form,
        definition: Definition,
        back: bool,
        values: Mapping[str, Storage],
        partials: Mapping[str, Storage],
        tables: Mapping[str, Table],
        inline: Mapping[str, Table],
    ) -> Iterator[Kernel]:
        name, title = definition.operand, _stage_name(definition, back)
        needed = name in (form.active if back else form.read)
        if name not in tables:
            assignments = self._assignments(form, definition, back, values, partials) if needed else []
            yield from self.stages.kernels(title, domain, assignments)
            return
        table, rows = tables[name], stages.copied_rows(domain)
        if not back:
            scalars = {span.operand for term in table.terms for span in term.spans[2:]} & form.read
            jobs = spline.basis(domain, table, {scalar: values[scalar] for scalar in sorted(scalars)}, needed)
            yield domain.kernel(
                f"basis_{name}", stages.copied_rows(domain, Team(1)), list(jobs), frozenset([table.basis.name])
            )
            if needed and name not in inline:
                jobs = spline.value(domain, table, values[name])
                yield domain.kernel(title, rows, list(jobs), frozenset([values[name].name]))
        elif needed:
            slopes = partials[name]
            if name not in inline:
                slopes = self.buffers.scratch(f"{partials[name].name}_slopes", table.slopes, domain.owner)
                jobs = spline.slopes(domain, table, partials[name], slopes)
                yield domain.kernel(f"slopes_{name}", rows, list(jobs), frozenset([slopes.name]))
            terms = [Spread((Span(name, at), Span(scalar)), 1) for at, scalar in enumerate(table.scalars)]
            assignments = [Assignment(term, 1, (slopes, partials[term.spans[1].operand])) for term in terms]
            yield from self.stages.kernels(title, domain, assignments)


def _arithmetic(sweep: Sweep) -> Form:
    """The paths alone, which see every operand as given. They also zero the partials that nothing reaches."""
    owner, form = sweep
    direct = {slot.operand for path in form.paths for slot in path.slots} | (set(form.wanted) - form.used)
    operands = tuple(replace(o, index=owner) if o.index == SHARED and o.name in direct else o for o in form.operands)
    return Form(operands, form.paths, tuple(n for n in (*form.wanted, *form.defined) if n in direct & form.active))


def _stored_once(plan: Schedule, form: Form) -> set[str]:
    """The operands of which each number is stored by one statement of the arithmetic, and by nothing else."""
    stores = Counter(slot for group in plan.groups for pieces in group.passes for slot in slots_of(pieces))
    again = {slot.operand for slot, count in stores.items() if count > 1 and not form[slot.operand].broadcast}
    return set(plan.form.wanted) - again - {name for definition in form.definitions for name in definition.uses}


def _stage_name(definition: Definition, back: bool) -> str:
    return f"{'through' if back else 'define'}_{definition.operand}"


def _by(index: str, operands: Sequence[Placed]) -> list[Placed]:
    return [placed for placed in operands if placed.operand.index == index]

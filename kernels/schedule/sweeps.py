"""Decides how many times the edges are gone through, in whose order, and for which partials.

Operands that are defined at nodes are computed before the sweeps, and their partials are carried on after them. So a
sweep sees them as given. Those that are defined at edges exist only within it, one tile at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..form.form import EDGE, SHARED, Form, partials
from ..form.problem import Groups
from ..form.terms import Spline
from ..tuning import Tuning


class Sweep(NamedTuple):
    owner: str
    form: Form


def over_edges(form: Form) -> Form:
    """The Form as sweeps see it."""
    inner = tuple(definition for definition in form.definitions if form[definition.operand].index == EDGE)
    outer = [definition for definition in form.definitions if definition not in inner]
    near = Form(form.operands, form.paths, (), inner).used
    far = {name for definition in outer for name in definition.uses} - near
    own = [name for name in form.wanted if name not in far]
    own += [definition.operand for definition in outer if definition.operand in form.active & near]
    return Form(form.operands, form.paths, tuple(own), inner)


def fuse(form: Form, counts: Mapping[str, int], tuning: Tuning, itemsize: int, limit: int) -> Groups | None:
    """Starts with a sweep for each partial, and merges each into the first that it fits with. None: all do.

    A merge is refused if the reads and writes of both, which would be alive together, take more than `limit` bytes.
    """
    whole = over_edges(form)
    groups: list[tuple[str, ...]] = []
    for name in whole.wanted:
        for at, group in enumerate(groups):
            if _footprint(partials(whole, (*group, name)), counts, tuning, itemsize) <= limit:
                groups[at] = (*group, name)
                break
        else:
            groups.append((name,))
    return tuple(groups) if len(groups) > 1 else None


def _footprint(form: Form, counts: Mapping[str, int], tuning: Tuning, itemsize: int) -> int:
    rows, tiles = {**counts, SHARED: 1}, itemsize * tile_width(form) * counts[EDGE]
    given = sum(rows[form[name].index] * form[name].width for name in form.inputs + form.wanted)
    return itemsize * given + min(tiles, tuning.tile_bytes)


def tabulated(form: Form) -> list[str]:
    """The operands that the arithmetic makes from a table as it goes: all that no other definition needs stored."""
    needed = {name for definition in form.definitions for name in definition.uses}
    return [d.operand for d in form.definitions if isinstance(d.terms[0], Spline) and d.operand not in needed]


def tile_width(form: Form) -> int:
    """The numbers that a sweep keeps for each edge of a tile, in defined operands and their partials."""
    stored = set(form.defined) - set(tabulated(form))
    return sum(form[name].width * ((name in form.read) + (name in form.active)) for name in stored)


def sweeps(form: Form, groups: Groups | None, owners: Sequence[str], tuning: Tuning) -> Iterator[Sweep]:
    """`form` is from `over_edges`. `owners` are the indices by which the edges have been sorted."""
    for group in groups or (form.wanted,):
        yield from _owned(partials(form, group), owners, tuning)


def _owned(form: Form, owners: Sequence[str], tuning: Tuning) -> list[Sweep]:
    summed = {name: form[name].index for name in form.wanted if form[name].index not in (EDGE, SHARED)}
    written = list(dict.fromkeys(summed.values()))
    if unsorted := [index for index in written if index not in owners]:
        raise ValueError(f"partials are summed by {unsorted}; expected the edges to be sorted by those, not {owners}")
    # An owner that no operand is read by stands for the edges themselves, where the others have few, long rows.
    spare = [owner for owner in owners if all(operand.index != owner for operand in form.operands)]
    own = [name for name in form.wanted if form[name].index == EDGE]
    if spare and own and summed:
        # Apart, each sweep can hoist the operand of the long rows.
        halves = own, [name for name in form.wanted if name not in own]
        return [sweep for names in halves for sweep in _owned(partials(form, names), owners, tuning)]
    if spare and own and tuning.warps:
        return [Sweep(spare[0], form)]
    # Only the arithmetic can scatter, and atomically only with all its lanes.
    pinned = {summed[name] for definition in form.definitions for name in definition.uses if name in summed}
    pinned |= {index for name, index in summed.items() if tuning.atomics and form[name].broadcast}
    whole = [Sweep(owner, form) for owner in owners or (EDGE,) if pinned <= {owner}]
    if whole and (tuning.copies or not written):
        return [min(whole, key=_traffic)]
    shares = {index: [name for name in summed if summed[name] == index] for index in written}
    shares[written[0]] += [name for name in form.wanted if name not in summed]
    apart = [Sweep(index, partials(form, names)) for index, names in shares.items()]
    choices = [apart, *([sweep] for sweep in whole if tuning.atomics)]
    return min(choices, key=lambda choice: sum(map(_traffic, choice)))


def _traffic(sweep: Sweep) -> int:
    """The numbers moved for each edge. The owner's rows are moved once, and a scattered partial both ways."""
    owner, form = sweep
    moved = [*form.inputs, *form.wanted, *(name for name in form.wanted if form[name].index != EDGE)]
    return tile_width(form) + sum(form[name].width for name in moved if form[name].index not in (owner, SHARED))

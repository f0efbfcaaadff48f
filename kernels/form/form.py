"""The Form: a scalar polynomial in some operands, and which of its partials are wanted.

    S = sum over edges, paths, channels u and coefficients (i, j, ...) of
        c[i, j, ...] * a[row_a(edge), u, i] * b[row_b(edge), u, j] * ...

An operand is given, or is defined by others (see `terms`). A forward pass is the partial by the output
operand. Every derivative is another Form.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from ..lazy import lazy
from .operand import EDGE, RECEIVER, SENDER, SHARED, Operand, Segment
from .terms import Definition, Term

# Whoever builds a Form finds its operands' names here too.
__all__ = ["EDGE", "RECEIVER", "SENDER", "SHARED", "Operand", "Segment"]

# Names and labels are printed into generated code.
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_LABEL = re.compile(r"[a-z0-9 ,:>-]*")


class Slot(NamedTuple):
    """One factor of a path."""

    operand: str
    segment: int


Coefficient = tuple[tuple[int, ...], float]


@dataclass(frozen=True)
class Path:
    """A monomial. Each coefficient names one component for each slot; slots may repeat."""

    slots: tuple[Slot, ...]
    coefficients: tuple[Coefficient, ...]
    label: str = ""


@dataclass(frozen=True)
class Form:
    """A sum of paths. The partial by a wanted operand has that operand's shape.

    A definition uses only given operands and those defined before it. Only given operands can be wanted.
    """

    operands: tuple[Operand, ...]
    paths: tuple[Path, ...]
    wanted: tuple[str, ...]
    definitions: tuple[Definition, ...] = ()

    def __post_init__(self) -> None:
        for operand in self.operands:
            if not (_NAME.fullmatch(operand.name) and _NAME.fullmatch(operand.index)):
                raise ValueError(f"operand {operand.name!r} by {operand.index!r}: expected lower-case identifiers")
        if len(self._by_name) != len(self.operands) or not set(self.wanted) <= set(self._by_name):
            names = [operand.name for operand in self.operands]
            raise ValueError(f"operands are {names}; expected distinct names that include {self.wanted}")
        for path in self.paths:
            if not _LABEL.fullmatch(path.label):
                raise ValueError(f"path label is {path.label!r}; expected only characters in {_LABEL.pattern}")
            widths = {self.segment(s).channels for s in path.slots if not self[s.operand].broadcast}
            if len(widths) != 1 or 0 in widths or len(path.slots) < 2:
                raise ValueError(
                    f"path {path.label!r} has {len(path.slots)} slots with channel counts {sorted(widths)}; "
                    "expected two or more with one positive count"
                )
        later = set(self.defined)
        for definition in self.definitions:
            if definition.operand in self.wanted or definition.operand not in later or later & definition.uses:
                raise ValueError(f"{definition.operand} is defined; expected that once, before use, and not if wanted")
            later.remove(definition.operand)
            if not all(self._fits(definition, term) for term in definition.terms):
                raise ValueError(f"the terms of {definition.operand} have the wrong spans for their operands")

    def _fits(self, definition: Definition, term: Term) -> bool:
        """Whether kernels for the term stay within their arrays."""
        defined, operands = self[definition.operand], [self[span.operand] for span in term.spans]
        for at, (span, operand) in enumerate(zip(term.spans, operands, strict=True)):
            if min(span.channels, term.components_of(at)) < 1 or span.end(term.components_of(at)) > operand.width:
                return False
        return (
            operands.count(defined) == 1
            and defined.index != SHARED
            and (defined.index == EDGE or all(operand.index in (defined.index, SHARED) for operand in operands))
            and term.is_valid(operands, definition.result(term), definition.terms)
        )

    @lazy
    def _by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    @lazy
    def _hash(self) -> int:
        return hash((self.operands, self.paths, self.wanted, self.definitions))

    def __hash__(self) -> int:
        return self._hash

    def __getitem__(self, name: str) -> Operand:
        return self._by_name[name]

    def segment(self, slot: Slot) -> Segment:
        return self[slot.operand].segments[slot.segment]

    def channels(self, path: Path) -> int:
        return next(self.segment(s).channels for s in path.slots if not self[s.operand].broadcast)

    @lazy
    def defined(self) -> dict[str, Definition]:
        return {definition.operand: definition for definition in self.definitions}

    @lazy
    def active(self) -> frozenset[str]:
        """The operands that have a partial: those wanted, and those defined by an active one."""
        return _active(self.definitions, self.wanted)

    def read_slots(self, path: Path) -> list[Slot]:
        """The slots whose values enter a partial: all, unless a slot is the only active one."""
        active = sum(slot.operand in self.active for slot in path.slots)
        return [slot for slot in path.slots if active > (slot.operand in self.active)]

    def active_sources(self, definition: Definition) -> list[tuple[Term, int]]:
        """The terms and spans to which the backward pass takes a defined operand's partial."""
        return [(term, at) for term, at in definition.sources() if term.spans[at].operand in self.active]

    @lazy
    def read(self) -> frozenset[str]:
        """The operands whose values are needed."""
        read = {slot.operand for path in self.paths for slot in self.read_slots(path)}
        for definition in reversed(self.definitions):
            for term, source in self.active_sources(definition):
                read.update(definition.needed_for(term, source))
            if definition.operand in read:
                read |= definition.uses
        return frozenset(read)

    @lazy
    def inputs(self) -> tuple[str, ...]:
        """The operands that have to be supplied."""
        return tuple(o.name for o in self.operands if o.name in self.read and o.name not in self.defined)

    @lazy
    def used(self) -> frozenset[str]:
        """The operands that the polynomial depends on."""
        return _used(self.paths, self.definitions)

    @lazy
    def typed(self) -> frozenset[str]:
        """The operands that are picked by an edge's type. If there are any, TYPES has to be supplied."""
        return frozenset(name for d in self.definitions for term in d.terms for name in term.typed_operands)

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it holds."""
        objects = sum(len(o.segments) for o in self.operands) + sum(len(d.terms) for d in self.definitions)
        return 512 * (objects + len(self.paths)) + 192 * sum(len(path.coefficients) for path in self.paths)

    def __str__(self) -> str:
        lines = [f"partials by {', '.join(self.wanted)} of {len(self.paths)} paths over"]
        lines += [f"  {o.name}[{o.index}], {o.width} wide" for o in self.operands]
        lines += [f"  {d.operand} is defined by {', '.join(sorted(d.uses))}" for d in self.definitions]
        return "\n".join(lines)


def _active(definitions: Iterable[Definition], wanted: Iterable[str]) -> frozenset[str]:
    active = set(wanted)
    for definition in definitions:
        if any(term.spans[at].operand in active for term, at in definition.sources()):
            active.add(definition.operand)
    return frozenset(active)


def _used(paths: Iterable[Path], definitions: Sequence[Definition]) -> frozenset[str]:
    used = {slot.operand for path in paths for slot in path.slots}
    for definition in reversed(definitions):
        if definition.operand in used:
            used |= definition.uses
    return frozenset(used)


def partials(form: Form, wanted: Iterable[str]) -> Form:
    """The same polynomial with other partials wanted, less the paths and definitions that they do not depend on."""
    names = tuple(wanted)
    active = _active(form.definitions, names)
    paths = tuple(p for p in form.paths if p.coefficients and any(s.operand in active for s in p.slots))
    used = _used(paths, form.definitions)
    operands = tuple(o for o in form.operands if o.name in used or o.name not in form.defined)
    return Form(operands, paths, names, tuple(d for d in form.definitions if d.operand in used))


def jvp(form: Form, tangents: Mapping[str, str]) -> Form:
    """The change of the wanted partials as each operand in `tangents` moves along a new, named one."""
    return partials(_directional(form, tangents), form.wanted)


def vjp(form: Form, cotangents: Mapping[str, str], wrt: Iterable[str]) -> Form:
    """The gradient by `wrt` of the partials in `cotangents`, each contracted with a new, named operand.

    Contracting dS/da with a cotangent is the same as moving `a` along it, so this is `jvp`'s
    polynomial with other partials.
    """
    return partials(_directional(form, cotangents), wrt)


def direction_name(name: str, taken: Container[str]) -> str:
    """dx for x, or ddx if that is taken, and so on."""
    while (name := f"d{name}") in taken:
        pass
    return name


def _directional(form: Form, given: Mapping[str, str]) -> Form:
    directions, definitions = dict(given), list(form.definitions)
    for definition in form.definitions:
        name = direction_name(definition.operand, {*form._by_name, *directions.values()})
        if terms := tuple(_chain_rule(definition, directions, name)):
            directions[definition.operand] = name
            definitions.append(Definition(name, terms))
    added = tuple(replace(form[old], name=new) for old, new in directions.items())
    paths = tuple(term for path in form.paths for term in _product_rule(path, directions))
    return Form(form.operands + added, paths, (), tuple(definitions))


def _chain_rule(definition: Definition, directions: Mapping[str, str], name: str) -> Iterator[Term]:
    """The terms of `name`, the change of a defined operand as its sources move along `directions`."""
    for term, at in definition.sources():
        if direction := directions.get(term.spans[at].operand):
            yield term.with_operand(definition.result(term), name).tangent(at, direction)


def _product_rule(path: Path, directions: Mapping[str, str]) -> Iterator[Path]:
    """One path for each distinct slot that moves. A repeated one moves in its first place, where equal terms add up."""
    for slot in dict.fromkeys(slot for slot in path.slots if slot.operand in directions):
        places = [at for at, other in enumerate(path.slots) if other == slot]
        slots = list(path.slots)
        slots[places[0]] = Slot(directions[slot.operand], slot.segment)
        sums: dict[tuple[int, ...], float] = {}
        for (components, value), moved in product(path.coefficients if places[1:] else (), places):
            key, others = list(components), sorted(components[at] for at in places if at != moved)
            for at, component in zip(places, (components[moved], *others), strict=True):
                key[at] = component
            sums[tuple(key)] = sums.get(tuple(key), 0.0) + value
        merged = tuple(item for item in sums.items() if item[1]) if places[1:] else path.coefficients
        yield replace(path, slots=tuple(slots), coefficients=merged)

"""The Form: a scalar polynomial in some operands, and which of its partials are wanted.

    S = sum over edges, paths, channels u and coefficients (i, j, ...) of
        c[i, j, ...] * a[row_a(edge), u, i] * b[row_b(edge), u, j] * ...

An operand is given, or is defined by others (see `definitions`). A forward pass is the partial by the output
operand. Every derivative is another Form.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from ..lazy import lazy
from .terms import Definition, Mix, Spline, Spread, Term

EDGE = "edge"
SENDER = "sender"
RECEIVER = "receiver"
SHARED = "shared"
"""The index of an operand that has one row, which every edge uses."""

# Names and labels are printed into generated code.
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_LABEL = re.compile(r"[a-z0-9 ,:>-]*")


class Segment(NamedTuple):
    """A stretch of an operand's row: `channels` copies of something with `components` numbers."""

    channels: int
    components: int


class Slot(NamedTuple):
    """One factor of a path."""

    operand: str
    segment: int


Coefficient = tuple[tuple[int, ...], float]


@dataclass(frozen=True)
class Operand:
    """A matrix of which each edge uses one row.

    `index` names the integers that pick the row: EDGE, SENDER, RECEIVER, SHARED or any other look-up.
    `interleaved` segments are stored [channel, component], others [component, channel].
    A `broadcast` operand has one channel, which all the channels of a path share.
    """

    name: str
    index: str
    segments: tuple[Segment, ...]
    interleaved: bool = True
    broadcast: bool = False

    @lazy
    def offsets(self) -> tuple[int, ...]:
        return tuple(accumulate((s.channels * s.components for s in self.segments), initial=0))

    @property
    def width(self) -> int:
        return self.offsets[-1]

    @property
    def strided(self) -> bool:
        """Whether neighbouring channels are apart in memory."""
        return self.interleaved and not self.broadcast and any(s.components > 1 for s in self.segments)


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
        own, names = self[definition.operand], [span.operand for span in term.spans]
        typed = isinstance(term, Mix) and term.types
        for at, span in enumerate(term.spans):
            width = self[span.operand].width // (typed if typed and at == 1 else 1)
            if min(span.channels, term.length(at)) < 1 or span.end(term.length(at)) > width:
                return False
        if names.count(own.name) != 1 or own.index == SHARED or not term.consistent:
            return False
        indices = [self[name].index for name in names]
        if isinstance(term, Spline):
            first = definition.terms[0]
            alike = isinstance(first, Spline) and (term.knots, term.spans[:3]) == (first.knots, first.spans[:3])
            whole = names[0] == own.name and term.spans[0].channels == own.width
            return alike and whole and indices[:2] == [EDGE, SHARED] and SHARED not in indices[2:]
        if isinstance(term, Spread):
            placed = SHARED not in indices and (names[0] == own.name or indices[0] == own.index)
        else:
            placed = names[1] != own.name and SHARED not in indices[::2]
            placed &= not typed or (own.index, indices[1]) == (EDGE, SHARED)
        mixed = isinstance(definition.terms[0], Spline)
        return placed and not mixed and (own.index == EDGE or set(indices) <= {own.index, SHARED})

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
        """The slots whose values enter a partial: those beside some other, active slot."""
        active = sum(slot.operand in self.active for slot in path.slots)
        return [slot for slot in path.slots if active > (slot.operand in self.active)]

    def active_sources(self, definition: Definition) -> list[tuple[Term, int]]:
        """The terms and spans through which a defined operand's partial goes on."""
        pairs = ((term, at) for term in definition.terms for at in definition.sources(term))
        return [(term, at) for term, at in pairs if term.spans[at].operand in self.active]

    @lazy
    def read(self) -> frozenset[str]:
        """The operands whose values are needed."""
        read = {slot.operand for path in self.paths for slot in self.read_slots(path)}
        for definition in reversed(self.definitions):
            for term, source in self.active_sources(definition):
                read.update(term.spans[at].operand for at in definition.needed_for(term, source))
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
    def typed(self) -> bool:
        """Whether TYPES has to be supplied."""
        return any(isinstance(t, Mix) and t.types for definition in self.definitions for t in definition.terms)

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it holds."""
        parts = sum(len(o.segments) for o in self.operands) + sum(len(d.terms) for d in self.definitions)
        return 512 * (parts + len(self.paths)) + 192 * sum(len(path.coefficients) for path in self.paths)

    def __str__(self) -> str:
        lines = [f"partials by {', '.join(self.wanted)} of {len(self.paths)} paths over"]
        lines += [f"  {o.name}[{o.index}], {o.width} wide" for o in self.operands]
        lines += [f"  {d.operand} is defined by {', '.join(sorted(d.uses))}" for d in self.definitions]
        return "\n".join(lines)


def _active(definitions: Iterable[Definition], wanted: Iterable[str]) -> frozenset[str]:
    active = set(wanted)
    for definition in definitions:
        if any(term.spans[at].operand in active for term in definition.terms for at in definition.sources(term)):
            active.add(definition.operand)
    return frozenset(active)


def _used(paths: Iterable[Path], definitions: Sequence[Definition]) -> frozenset[str]:
    used = {slot.operand for path in paths for slot in path.slots}
    for definition in reversed(definitions):
        if definition.operand in used:
            used |= definition.uses
    return frozenset(used)


def partials(form: Form, wanted: Iterable[str]) -> Form:
    """The same polynomial with other partials wanted, less the paths and definitions that do not reach them."""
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
    while (name := f"d{name}") in taken:
        pass
    return name


def _directional(form: Form, given: Mapping[str, str]) -> Form:
    directions, definitions = dict(given), list(form.definitions)
    for definition in form.definitions:
        name = direction_name(definition.operand, {*form._by_name, *directions.values()})
        if terms := tuple(new for term in definition.terms for new in _chain_rule(definition, term, directions, name)):
            directions[definition.operand] = name
            definitions.append(Definition(name, terms))
    added = tuple(replace(form[old], name=new) for old, new in directions.items())
    paths = tuple(term for path in form.paths for term in _product_rule(path, directions))
    return Form(form.operands + added, paths, (), tuple(definitions))


def _chain_rule(definition: Definition, term: Term, directions: Mapping[str, str], name: str) -> Iterator[Term]:
    for at in definition.sources(term):
        if (source := term.spans[at]).operand in directions:
            spans = list(term.spans)
            spans[definition.own(term)] = spans[definition.own(term)]._replace(operand=name)
            moved = source._replace(operand=directions[source.operand])
            if isinstance(term, Spline) and at == 2:
                yield replace(term, spans=(*spans, moved), order=term.order + 1)
            else:
                yield replace(term, spans=(*spans[:at], moved, *spans[at + 1 :]))


def _product_rule(path: Path, directions: Mapping[str, str]) -> Iterator[Path]:
    for at, slot in enumerate(path.slots):
        if slot.operand in directions:
            moved = Slot(directions[slot.operand], slot.segment)
            yield replace(path, slots=(*path.slots[:at], moved, *path.slots[at + 1 :]))

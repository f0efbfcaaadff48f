"""The Form: a scalar polynomial in some operands, and which of its partials are wanted.

    S = sum over edges, paths, channels u and coefficients (i, j, ...) of
        c[i, j, ...] * a[row_a(edge), u, i] * b[row_b(edge), u, j] * ...

A forward pass is the partial by the output operand. Every derivative is another Form.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from .lazy import lazy

EDGE = "edge"
SENDER = "sender"
RECEIVER = "receiver"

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

    `index` names the integers that pick the row: EDGE, SENDER, RECEIVER or any other look-up.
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
    """A sum of paths. The partial by a wanted operand has that operand's shape."""

    operands: tuple[Operand, ...]
    paths: tuple[Path, ...]
    wanted: tuple[str, ...]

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

    @lazy
    def _by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}

    @lazy
    def _hash(self) -> int:
        return hash((self.operands, self.paths, self.wanted))

    def __hash__(self) -> int:
        return self._hash

    def __getitem__(self, name: str) -> Operand:
        return self._by_name[name]

    def segment(self, slot: Slot) -> Segment:
        return self[slot.operand].segments[slot.segment]

    def channels(self, path: Path) -> int:
        return next(self.segment(s).channels for s in path.slots if not self[s.operand].broadcast)

    def read_slots(self, path: Path) -> list[Slot]:
        """The slots whose values enter a wanted partial: those beside some other, wanted slot."""
        wanted = sum(slot.operand in self.wanted for slot in path.slots)
        return [slot for slot in path.slots if wanted > (slot.operand in self.wanted)]

    @lazy
    def inputs(self) -> tuple[str, ...]:
        """The operands that have to be supplied."""
        read = {slot.operand for path in self.paths for slot in self.read_slots(path)}
        return tuple(operand.name for operand in self.operands if operand.name in read)

    def __str__(self) -> str:
        lines = [f"partials by {', '.join(self.wanted)} of {len(self.paths)} paths over"]
        lines += [f"  {o.name}[{o.index}], {o.width} wide" for o in self.operands]
        return "\n".join(lines)


def partials(form: Form, wanted: Iterable[str]) -> Form:
    """The same polynomial with other partials wanted, less the paths that do not reach them."""
    names = tuple(wanted)
    paths = tuple(p for p in form.paths if p.coefficients and any(s.operand in names for s in p.slots))
    return Form(form.operands, paths, names)


def jvp(form: Form, tangents: Mapping[str, str]) -> Form:
    """The change of the wanted partials as each operand in `tangents` moves along a new, named one."""
    return partials(_directional(form, tangents), form.wanted)


def vjp(form: Form, cotangents: Mapping[str, str], wrt: Iterable[str]) -> Form:
    """The gradient by `wrt` of the partials in `cotangents`, each contracted with a new, named operand.

    Contracting dS/da with a cotangent is the same as moving `a` along it, so this is `jvp`'s
    polynomial with other partials.
    """
    return partials(_directional(form, cotangents), wrt)


def _directional(form: Form, directions: Mapping[str, str]) -> Form:
    added = tuple(replace(form[old], name=new) for old, new in directions.items())
    paths = tuple(term for path in form.paths for term in _product_rule(path, directions))
    return Form(form.operands + added, paths, ())


def _product_rule(path: Path, directions: Mapping[str, str]) -> Iterator[Path]:
    for at, slot in enumerate(path.slots):
        if slot.operand in directions:
            moved = Slot(directions[slot.operand], slot.segment)
            yield replace(path, slots=(*path.slots[:at], moved, *path.slots[at + 1 :]))

"""Cuts a Form's paths into passes that fit the registers, and passes into groups with one owner."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeVar

from ..form.form import EDGE, Coefficient, Form, Path, Slot
from ..tuning import Tuning

T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    """All or part of a path, with its slots in the order in which they are contracted.

    The first slot, the pivot, is contracted with the coefficients. If it stays the same over a
    node's edges, that is `hoisted` out of their loop.
    """

    path: Path
    hoisted: bool


Pass = tuple[Piece, ...]
Combination = tuple[tuple[int, float], ...]


def combination(coefficients: Sequence[Coefficient]) -> tuple[Combination, bool]:
    """The sum over the pivot's components that some coefficients stand for, and whether to negate it.

    Many are equal up to sign, and then share one register.
    """
    negated = coefficients[0][1] < 0
    return tuple((components[0], -value if negated else value) for components, value in coefficients), negated


@dataclass(frozen=True)
class Group:
    """Passes that one owner runs in order, for `steps` steps of `lanes` channels."""

    channels: int
    lanes: int
    passes: tuple[Pass, ...]

    @property
    def steps(self) -> int:
        return -(-self.channels // self.lanes)

    @property
    def slots(self) -> list[Slot]:
        return slots_of(piece for pieces in self.passes for piece in pieces)


@dataclass(frozen=True)
class Schedule:
    """How one kernel computes a Form, with each row of the `owner` index owned by one thread or warp."""

    form: Form
    owner: str
    groups: tuple[Group, ...]
    tuning: Tuning
    itemsize: int

    def stationary(self, operand: str) -> bool:
        """Whether the operand's row stays the same over the edges that a row owns."""
        return self.form[operand].index == self.owner != EDGE

    def columns(self, group: Group) -> int:
        return group.steps if self.tuning.warps else 1

    @property
    def total_columns(self) -> int:
        return sum(map(self.columns, self.groups))


def slots_of(pieces: Iterable[Piece]) -> list[Slot]:
    return list(dict.fromkeys(slot for piece in pieces for slot in piece.path.slots))


def schedule(form: Form, owner: str, tuning: Tuning, itemsize: int) -> Schedule:
    empty = Schedule(form, owner, (), tuning, itemsize)

    def channelled(path: Path) -> list[Slot]:
        return [slot for slot in path.slots if not form[slot.operand].broadcast]

    def exclusive(pieces: Pass) -> list[Slot]:
        """The outputs that get no partial copies: a copy of a node's is cheap, and one of an edge's is not."""
        slots = (slot for piece in pieces for slot in channelled(piece.path))
        return [
            slot
            for slot in slots
            if slot.operand in form.wanted and (tuning.unpacked or form[slot.operand].index == EDGE)
        ]

    families = []
    for paths in _connected(form.paths, channelled):
        # Paths that share a broadcast segment sit together, which shortens the lives of its values.
        paths.sort(key=lambda path: [slot for slot in path.slots if form[slot.operand].broadcast])
        families.append([part for path in paths for part in _fitting(empty, _ordered(empty, path))])

    def grouped(pieces: Sequence[Piece], most: int) -> list[Group]:
        channels = form.channels(pieces[0].path)
        passes = _pack(empty, pieces, most)
        owned = _connected(passes, exclusive) if tuning.warps else [passes]
        return [Group(channels, tuning.lanes(channels, itemsize), tuple(members)) for members in owned]

    groups = [grouped(pieces, len(pieces)) for pieces in families]
    while True:
        result = replace(empty, groups=tuple(group for family in groups for group in family))
        longest = [max(len(pieces) for group in family for pieces in group.passes) for family in groups]
        if (
            owner == EDGE
            or tuning.unpacked
            or result.total_columns >= tuning.min_columns
            or max(longest, default=1) == 1
        ):
            return result
        at = longest.index(max(longest))
        groups[at] = grouped(families[at], longest[at] - 1)


def _connected(items: Sequence[T], links: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """Partition `items` so that any two with a link in common are together."""
    parent = list(range(len(items)))

    def root(at: int) -> int:
        while parent[at] != at:
            parent[at] = parent[parent[at]]
            at = parent[at]
        return at

    first: dict[Hashable, int] = {}
    for at, item in enumerate(items):
        for link in links(item):
            parent[root(at)] = root(first.setdefault(link, at))
    parts: dict[int, list[T]] = {}
    for at, item in enumerate(items):
        parts.setdefault(root(at), []).append(item)
    return list(parts.values())


def _ordered(plan: Schedule, path: Path) -> Piece:
    """Choose the pivot, then contract the longest slots first: the later a slot, the more it is multiplied."""
    form = plan.form
    read = form.read_slots(path)

    def length(at: int) -> int:
        return len({components[at] for components, _ in path.coefficients})

    def hoistable(slot: Slot) -> bool:
        # Hoisting a slot that is both read and wanted would hold two expanded copies of it.
        both = slot in read and slot.operand in form.wanted
        return plan.tuning.hoist and plan.stationary(slot.operand) and not both

    def merit(at: int) -> tuple[bool, bool, bool, int, int]:
        slot = path.slots[at]
        return not form[slot.operand].broadcast, hoistable(slot), not plan.stationary(slot.operand), length(at), at

    pivot = max(range(len(path.slots)), key=merit)
    order = [pivot, *sorted((at for at in range(len(path.slots)) if at != pivot), key=lambda at: -length(at))]
    coefficients = [(tuple(components[at] for at in order), value) for components, value in path.coefficients]
    coefficients.sort(key=lambda coefficient: coefficient[0][::-1])
    slots = tuple(path.slots[at] for at in order)
    return Piece(Path(slots, tuple(coefficients), path.label), hoistable(slots[0]))


@dataclass(frozen=True)
class _Demand:
    """What some pieces need if they share a pass."""

    accumulators: frozenset[Hashable] = field(default_factory=frozenset)
    others: frozenset[Hashable] = field(default_factory=frozenset)
    coefficients: int = 0

    def __or__(self, other: _Demand) -> _Demand:
        return _Demand(
            self.accumulators | other.accumulators, self.others | other.others, self.coefficients + other.coefficients
        )

    def fits(self, tuning: Tuning) -> bool:
        return (
            len(self.accumulators) <= tuning.accumulators
            and len(self.accumulators) + len(self.others) <= tuning.live_values
            and self.coefficients <= tuning.coefficients
        )


def _demand(plan: Schedule, piece: Piece) -> _Demand:
    path = piece.path
    read = plan.form.read_slots(path)
    accumulators: set[Hashable] = set()
    others: set[Hashable] = set()
    for at, slot in enumerate(path.slots):
        wanted = slot.operand in plan.form.wanted
        used = {components[at] for components, _ in path.coefficients}
        if at == 0 and piece.hoisted:
            runs = groupby(path.coefficients, key=lambda coefficient: coefficient[0][1:])
            (accumulators if wanted else others).update((slot, combination(list(run))[0]) for _, run in runs)
            continue
        if wanted:
            (accumulators if plan.stationary(slot.operand) else others).update((slot, "partial", c) for c in used)
        if slot in read:
            # A pivot's values die with their path, so all pivots share their registers.
            others.update(range(len(used)) if at == 0 else ((slot, c) for c in used))
    return _Demand(frozenset(accumulators), frozenset(others), len(path.coefficients))


def _fitting(plan: Schedule, piece: Piece) -> Iterator[Piece]:
    """Split a path by component into the fewest equal pieces that each fit a pass."""
    keys = list(dict.fromkeys(components[1:] for components, _ in piece.path.coefficients))
    for count in range(1, len(keys) + 1):
        share = {key: at * count // len(keys) for at, key in enumerate(keys)}
        pieces = [
            replace(piece, path=replace(piece.path, coefficients=coefficients))
            for coefficients in (
                tuple(c for c in piece.path.coefficients if share[c[0][1:]] == n) for n in range(count)
            )
        ]
        if count == len(keys) or all(_demand(plan, part).fits(plan.tuning) for part in pieces):
            yield from pieces
            return


def _pack(plan: Schedule, pieces: Sequence[Piece], most: int) -> list[Pass]:
    """First fit, among the last few passes, with at most `most` pieces in each and as even as that allows."""
    most = -(-len(pieces) // -(-len(pieces) // most))
    passes: list[list[Piece]] = []
    demands: list[_Demand] = []
    for piece in pieces:
        demand = _demand(plan, piece)
        for at in range(max(0, len(passes) - 8), len(passes)):
            if len(passes[at]) < most and (demands[at] | demand).fits(plan.tuning):
                passes[at].append(piece)
                demands[at] |= demand
                break
        else:
            passes.append([piece])
            demands.append(demand)
    return [tuple(members) for members in passes]

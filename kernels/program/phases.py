"""Fuses a Program's Calls into phases. A tile of atoms goes through a whole phase while it is in cache.

A value that stays within one phase needs rows for one tile only. A phase has to end where tiles depend on each other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .program import Call


def fuse(calls: Sequence[Call], widths: Mapping[str, int], most: int | None) -> list[list[Call]]:
    """A phase of several Calls reads and writes at most `most` numbers for each atom."""
    phases, start = [], 0
    for at, call in enumerate(calls):
        touched = set().union(*(one.values for one in calls[start : at + 1]))
        conflicts = [n for n in range(start, at) if _depend(calls[n], call)]
        if most is not None and at > start and sum(widths.get(name, 0) for name in touched) > most:
            conflicts.append(at - 1)
        if conflicts:
            cuts = range(max(conflicts) + 1, at + 1)
            # What a later convolution's phase uses needs rows for all atoms, wherever this cut is.
            later = next((n for n in range(at + 1, len(calls)) if calls[n].gathered and call.gathered), len(calls))
            lasting = set().union(*(one.values for one in calls[later:]))
            costs = {name: width for name, width in widths.items() if name not in lasting}
            cut = -min((_crossing(calls[start:cut], calls[cut:], costs), -cut) for cut in cuts)[1]
            phases.append(list(calls[start:cut]))
            start = cut
    return [*phases, list(calls[start:])]


def _depend(first: Call, second: Call) -> bool:
    """Whether one tile's second Call may touch rows that another tile's first Call does, with either writing."""
    return first.scattered in second.values or bool({second.gathered, second.scattered} & {*first.writes.values()})


def _crossing(before: Sequence[Call], after: Sequence[Call], widths: Mapping[str, int]) -> int:
    used = set().union(*(call.values for call in after))
    return sum(widths.get(name, 0) for name in used & {name for call in before for name in call.writes.values()})

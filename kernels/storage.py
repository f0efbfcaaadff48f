"""Where an operand's numbers lie: in the caller's array, or rearranged in the workspace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .form import EDGE, SHARED, Operand, Segment
from .ir import PART, WORKER, Expr, Name, count_of, op
from .plan import Rows
from .tiles import POSITION, TILE_BEGIN
from .tuning import Tuning


@dataclass(frozen=True)
class Place:
    """A segment within a row, as strides in elements."""

    offset: int
    step: int
    lane: int
    component: int

    def at(self, component: int) -> int:
        return self.offset + component * self.component


@dataclass(frozen=True)
class Storage:
    """A buffer of rows. `places[segment]` lists the copies of that segment, whose sum is its value.

    `scratch` says what a workspace buffer has rows for. An `alias` is one row of some other buffer.
    """

    name: str
    index: str
    width: int
    places: tuple[tuple[Place, ...], ...]
    scratch: Rows | None = None
    alias: bool = False

    def row(self, row: Expr, part: Expr = PART, position: Expr = POSITION) -> Expr:
        """The element at which a row starts. A tile's rows go by position, except where that is the edge."""
        if self.alias or self.index == SHARED:
            return 0
        match self.scratch:
            case None:
                return op("mul", row, Name(f"{self.name}_stride"))
            case "worker":
                row = WORKER
            case "tile":
                row = op("sub", row if self.index == EDGE else position, TILE_BEGIN)
            case "part":
                row = op("add", count_of(self.index) * part, row)
        return op("mul", row, self.width)


def partial_name(operand: str) -> str:
    """The buffer that receives the partial by an operand."""
    return f"by_{operand}"


def spans(operand: Operand) -> tuple[Segment, ...]:
    """The segments as lanes move them: a broadcast row is one run of channels."""
    return (Segment(operand.width, 1),) if operand.broadcast else operand.segments


def given(name: str, operand: Operand, tuning: Tuning, itemsize: int) -> Storage:
    """The caller's layout."""
    places = []
    for offset, (channels, components) in zip(operand.offsets, spans(operand), strict=False):
        lane, component = (components, 1) if operand.interleaved else (1, channels)
        places.append((Place(offset, lane * tuning.lanes(channels, itemsize), lane, component),))
    return Storage(name, operand.index, operand.width, tuple(places))


def packed(name: str, operand: Operand, copies: Sequence[int], tuning: Tuning, itemsize: int, rows: Rows) -> Storage:
    """A workspace layout, [segment, copy, step, component, lane], in which every access is one aligned vector."""
    places = []
    width = 0
    for count, (channels, components) in zip(copies, spans(operand), strict=True):
        lanes = tuning.lanes(channels, itemsize)
        size = channels
        if not operand.broadcast:
            width += -width % lanes
            size = (channels + -channels % lanes) * components
        places.append(tuple(Place(width + n * size, lanes * components, 1, lanes) for n in range(count)))
        width += count * size
    return Storage(
        name, operand.index, width if operand.broadcast else _pitch(width, tuning, itemsize), (*places,), rows
    )


def in_workspace(storage: Storage, owner: str, tuning: Tuning, itemsize: int) -> Storage:
    """A workspace buffer with the same places. Rows for edges are kept for one tile of the owner's order."""
    padded = replace(storage, width=_pitch(storage.width, tuning, itemsize), scratch="index")
    return in_tile(padded, owner) if storage.index == EDGE else padded


def in_tile(storage: Storage, owner: str) -> Storage:
    return replace(storage, index=EDGE if owner == EDGE else POSITION.text, scratch="tile")


def _pitch(width: int, tuning: Tuning, itemsize: int) -> int:
    """An odd number of whole cache lines, so that one column of many rows spreads over all cache sets."""
    line = 32 if tuning.warps else 64 // itemsize
    return (-(-width // line) | 1) * line

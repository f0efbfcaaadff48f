"""An Operand: a matrix that a Form reads or differentiates by, and the layout of its rows."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..lazy import lazy

EDGE = "edge"
SENDER = "sender"
RECEIVER = "receiver"
SHARED = "shared"
"""The index of an operand that has one row, which every edge uses."""


class Segment(NamedTuple):
    """A stretch of an operand's row: `channels` copies of something with `components` numbers."""

    channels: int
    components: int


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
    gap: int = 0
    """Unused numbers after each component's channels, which spread a Program's constants over the cache's sets."""

    @lazy
    def offsets(self) -> tuple[int, ...]:
        return tuple(accumulate(((s.channels + self.gap) * s.components for s in self.segments), initial=0))

    @property
    def width(self) -> int:
        return self.offsets[-1]

    @property
    def strided(self) -> bool:
        """Whether neighbouring channels are apart in memory."""
        return self.interleaved and not self.broadcast and any(s.components > 1 for s in self.segments)

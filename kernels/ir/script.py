"""The Script: a Program's Plans, with every argument as a formula that a back end evaluates tile by tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple


class Variable(IntEnum):
    ZERO = 0
    TILE = 1
    ROWS = 2
    """In this tile."""
    WORKER = 3
    EDGES = 4
    SENDERS = 5
    """On a CPU, the kernel that lists a tile's edges sets these two."""


class Argument(NamedTuple):
    """constant + factor * variable + the call's address number `base`, if there is one."""

    constant: int = 0
    factor: int = 0
    variable: Variable = Variable.ZERO
    base: int | None = None

    def plus(self, more: int) -> Argument:
        return self._replace(constant=self.constant + more)

    def value(self, known: Mapping[Variable, int], addresses: Sequence[int]) -> int:
        return (
            self.constant
            + self.factor * known.get(self.variable, 0)
            + (0 if self.base is None else addresses[self.base])
        )


class Run(NamedTuple):
    """All of one Plan's launches, on one tile."""

    code: Any
    """The Plan, or once it is loaded, its LoadedCode."""
    arguments: Mapping[str, Argument]
    ordered: bool = False
    """Whether tiles take turns at it, in their order, as they add to the same rows."""


class Phase(NamedTuple):
    """Each tile of some rows goes through all the runs. The next Phase starts when every tile is done."""

    rows: int
    tile: int
    runs: tuple[Run, ...]

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile)


class Script(NamedTuple):
    phases: tuple[Phase, ...]
    variables: Argument
    """Where each CPU thread keeps its Variables, as int32."""

    def in_order(self, addresses: Sequence[int]) -> Iterator[tuple[Run, dict[str, int]]]:
        """Each run of each tile with its arguments, for a GPU. There, no variable depends on a kernel."""
        for phase in self.phases:
            for tile in range(phase.tiles):
                known = {Variable.TILE: tile, Variable.ROWS: min(phase.tile, phase.rows - tile * phase.tile)}
                for run in phase.runs:
                    yield run, {name: one.value(known, addresses) for name, one in run.arguments.items()}

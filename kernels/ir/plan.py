"""The Plan: a flat list of launches, among which allocations and frees are symbolic steps.

It holds no sizes and no code. `arena` turns it into offsets once a call has supplied the sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..dtypes import is_half
from ..form.csr import array_lengths
from ..form.terms import TYPES
from ..lazy import lazy
from .kernel import WARP, Expr, Parameters, Team

Rows = Literal["index", "part", "worker", "tile", "cut", "carry"]
"""A row for each row of an index; that for each private copy; one for each thread, position or cut; or the two
that carry a long row's rounding error from tile to tile."""

WORKSPACE = "workspace"
"""The one pointer to a call's scratch. Each buffer's argument is its offset from there."""


@dataclass(frozen=True)
class Allocate:
    name: str
    rows: Rows
    index: str
    row_bytes: int


@dataclass(frozen=True)
class Free:
    name: str


@dataclass(frozen=True)
class Launch:
    """A Kernel, less its body."""

    name: str
    index: str
    columns: int
    parameters: Parameters
    work: int
    walks: bool
    scatters: bool
    tasks: Expr
    team: Team = WARP


@dataclass(frozen=True)
class EachTile:
    """Launches that are repeated for each tile of edges."""

    launches: tuple[Launch, ...]


Step = Allocate | Free | Launch | EachTile


class Round(NamedTuple):
    """Some of a Plan's launches, with their integer arguments. Each repeat is one tile further on."""

    launches: range
    arguments: Mapping[str, int]
    repeats: int


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """The caller's arrays, by their names in the kernels."""
    most_copies: int
    edge_bytes: int
    """The widest per-edge row, which private copies are weighed against."""
    dtype: str = "float32"
    """Of the inputs and outputs."""
    longest_tile: int | None = None
    owners: tuple[str, ...] = ()
    """With none, each edge stands alone and a tile may end anywhere."""
    scattered: tuple[str, ...] = ()
    """The indices whose sums go through private copies."""

    @property
    def walks(self) -> bool:
        return bool(self.owners)

    @property
    def halves(self) -> tuple[str, ...]:
        """The buffers that hold 16-bit numbers."""
        return self.inputs + self.outputs if is_half(self.dtype) else ()

    @lazy
    def launches(self) -> tuple[Launch, ...]:
        return tuple(launch for step in self.steps for launch in launches_of(step))

    @lazy
    def buffers(self) -> tuple[Allocate, ...]:
        return tuple(step for step in self.steps if isinstance(step, Allocate))

    @lazy
    def lookups(self) -> tuple[str, ...]:
        """TYPES comes first, if it is used. All of a graph's are here, so that a Form's Plans take the same ones."""
        used = (name for launch in self.launches for name in launch.parameters.lookups)
        names = dict.fromkeys((*array_lengths(dict.fromkeys(self.owners, 0), 0), *used))
        return tuple(sorted(names, key=lambda name: name != TYPES))

    @lazy
    def arrays(self) -> tuple[str, ...]:
        """The first of `addresses`: those that are no part of a graph."""
        return (*self.inputs, *self.outputs, *(name for name in self.lookups if name == TYPES))

    @lazy
    def addresses(self) -> tuple[str, ...]:
        """The arguments that change from call to call, in the order in which a call supplies them."""
        return (*self.inputs, *self.outputs, *self.lookups, WORKSPACE)

    def __str__(self) -> str:
        def text(step: Step) -> str:
            match step:
                case Allocate(name, rows, index, row_bytes):
                    return f"allocate {name}: {row_bytes} bytes for each {index if rows == 'index' else rows}"
                case Free(name):
                    return f"free {name}"
                case EachTile(launches):
                    return "\n  ".join(["for each tile:", *map(text, launches)])
            return f"launch {step.name}: {step.columns} columns over each {step.index}"

        return "\n".join(map(text, self.steps))


def launches_of(step: Step) -> tuple[Launch, ...]:
    return step.launches if isinstance(step, EachTile) else (step,) if isinstance(step, Launch) else ()


def with_lifetimes(work: Sequence[Launch | EachTile], buffers: Sequence[Allocate]) -> Iterator[Step]:
    """Allocate each buffer just before its first use, and free it just after its last."""
    used = [{name for launch in launches_of(step) for name in launch.parameters.names} for step in work]
    uses = {buffer: [at for at, names in enumerate(used) if buffer.name in names] for buffer in buffers}
    for at, step in enumerate(work):
        yield from (buffer for buffer, steps in uses.items() if steps[:1] == [at])
        yield step
        yield from (Free(buffer.name) for buffer, steps in uses.items() if steps[-1:] == [at])

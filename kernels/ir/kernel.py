"""The Kernel: loops and straight-line arithmetic on lanes, in no target's syntax.

Integers are 64-bit and the same in all lanes. Reals have one value per lane. On a GPU, a kernel may instead give a
task to one thread or to a whole block (see `Team`), and then each thread has integers of its own and one lane.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from ..lazy import lazy


class _Operators:
    __slots__ = ()

    def __add__(self, other: Expr) -> Symbolic:
        return op("add", self, other)  # type: ignore[arg-type]

    def __sub__(self, other: Expr) -> Symbolic:
        return op("sub", self, other)  # type: ignore[arg-type]

    def __mul__(self, other: Expr) -> Symbolic:
        return op("mul", self, other)  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Name(_Operators):
    text: str
    real: bool = False
    wide: bool = False
    """A real that is float64 whatever the arrays are."""


@dataclass(frozen=True, slots=True)
class Op(_Operators):
    """Reals: add, sub, mul, fma, neg, floor, widen, narrow, and if_below(a, b, if a < b, otherwise).

    Integers: add, sub, mul, div, min, max, select, and the tests lt, le, and. int32(a) is a, with a promise that it
    fits 32 bits; a variable that starts as one keeps that promise.
    """

    kind: str
    args: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Lookup(_Operators):
    """An element of an int32 buffer, or a whole number in a workspace buffer of reals."""

    buffer: str
    at: Expr
    real: bool = False


Symbolic = Name | Op | Lookup
Expr = Symbolic | int | float


def op(kind: str, *args: Expr) -> Symbolic:
    """An operation, less the integer identities that would clutter the source."""
    if isinstance(args[0], Symbolic) and (kind, *args[1:]) in (("add", 0), ("sub", 0), ("mul", 1)):
        return args[0]
    return Op(kind, args)


def is_real(expr: Expr) -> bool:
    if isinstance(expr, Op):
        return is_real(expr.args[-1])
    return expr.real if isinstance(expr, Name) else isinstance(expr, float)


def is_wide(expr: Expr) -> bool:
    if isinstance(expr, Op):
        return expr.kind == "widen" or (expr.kind != "narrow" and is_wide(expr.args[-1]))
    return isinstance(expr, Name) and expr.wide


@dataclass(frozen=True, slots=True)
class Let:
    name: Name
    value: Expr
    mutable: bool = False


@dataclass(frozen=True, slots=True)
class Set:
    name: Name
    value: Expr


@dataclass(frozen=True, slots=True)
class Pointer:
    """Names the address of element `at` of a buffer of reals."""

    name: str
    buffer: str
    at: Expr


@dataclass(frozen=True, slots=True)
class Branch:
    """Names a writable buffer that starts at one of two (buffer, element) pairs: the first if `test` holds."""

    name: str
    test: Expr
    first: tuple[str, Expr]
    second: tuple[str, Expr]


@dataclass(frozen=True, slots=True)
class Load:
    """For each (offset, name): lane n reads pointer[offset + n * stride]. Idle lanes read zero."""

    pointer: str
    stride: int
    values: tuple[tuple[int, Name], ...]
    callable: bool = False
    """No other real is live, so a target may share one routine among such statements."""
    once: bool = False
    """Nothing reads these numbers again, so they need not displace others from L1."""


@dataclass(frozen=True, slots=True)
class Store:
    """For each (offset, value): active lane n writes, or adds to, pointer[offset + n * stride]."""

    pointer: str
    stride: int
    values: tuple[tuple[int, Expr], ...]
    add: bool = False
    atomic: bool = False
    callable: bool = False


@dataclass(frozen=True, slots=True)
class StoreSums:
    """Value n, summed over lanes, goes to pointer[offset + n], or is added there if `add` holds.

    There are no more values than a warp has lanes.
    """

    pointer: str
    offset: int
    values: tuple[Expr, ...]
    add: Expr


@dataclass(frozen=True, slots=True)
class Prefetch:
    """Asks for pointer[offset + n * stride] in L2, or in L1 if `near`. It may point anywhere."""

    pointer: str
    offset: int
    stride: int
    near: bool = False


@dataclass(frozen=True, slots=True)
class Stream:
    """Copies `count` reals from one pointer to another, past the caches. Only a core does this."""

    target: str
    source: str
    count: int


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for all threads of a block that shares a task."""


@dataclass(frozen=True, slots=True)
class Afresh:
    """Has a GPU's compiler work out addresses again from here on. Kept from earlier, they would hold registers."""


@dataclass(frozen=True, slots=True)
class Return:
    """Ends a GPU thread."""


@dataclass(frozen=True, slots=True)
class Comment:
    text: str


@dataclass(frozen=True, slots=True)
class For:
    name: Name
    start: Expr
    stop: Expr
    body: Sequence[Statement]
    step: Expr = 1
    nonempty: bool = False
    """A promise that start < stop."""
    unroll: int = 0
    """A bound for a compiler that would unroll it."""


@dataclass(frozen=True, slots=True)
class If:
    test: Expr
    body: Sequence[Statement]


@dataclass(frozen=True, slots=True)
class Lanes:
    """Runs `body` on `count` lanes, of which the first `active` (None: all) touch memory, but for the first `idle`."""

    count: int
    active: Expr | None
    body: Sequence[Statement]
    idle: Expr | None = None


_Access = Pointer | Branch | Load | Store | StoreSums | Prefetch | Stream
Statement = Let | Set | _Access | Barrier | Afresh | Return | Comment | For | If | Lanes

INTERLEAVED_AT_ONCE = 16
"""Up to this stride, a Load or Store of all offsets within the stride is cheaper than one of each."""

# What a runtime tells a body: its task, its columns, its private copy of scattered outputs, its thread.
TASK = Name("task")
COLUMN = Name("column")
COLUMN_END = Name("column_end")
PART = Name("part")
WORKER = Name("worker")
# How many private copies there are.
PARTS = Name("parts")
# The row that a task works on.
ROW = Name("row")
# Which set of lanes of a segment's channels.
STEP = Name("step")
# Which thread of a block that shares a task.
THREAD = Name("thread")

SHARED_MEMORY = "shared_memory"
"""The buffer that the threads of such a block have in common."""

VECTOR = 4
"""A GPU thread moves up to this many neighbouring workspace numbers at once, if the first is at a multiple of it."""


CUTS = "cuts"
"""Stands for an index where tasks are the places at which long rows may be cut."""


def count_of(index: str) -> Name:
    """The parameter that holds the number of rows that `index` ranges over."""
    return Name(f"{index}_count")


def slots_for(index: str) -> Name:
    """The parameter that holds how many of an index's rows a GPU expects in a tile. It loops if there are more."""
    return Name(f"{index}_slots")


def value_of(expr: Expr, arguments: Mapping[str, int]) -> int:
    """An integer that depends on a kernel's parameters alone."""
    if isinstance(expr, Op):
        first, second = (value_of(arg, arguments) for arg in expr.args)
        if expr.kind == "div":
            return first // second
        return {"add": first + second, "mul": first * second, "min": min(first, second)}[expr.kind]
    return arguments[expr.text] if isinstance(expr, Name) else cast(int, expr)


@dataclass(frozen=True)
class Parameters:
    """A kernel's arguments, in the order in which they are passed."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    lookups: tuple[str, ...]
    scalars: tuple[str, ...]

    @lazy
    def names(self) -> tuple[str, ...]:
        return self.reads + self.writes + self.lookups + self.scalars


class Team(NamedTuple):
    """The GPU threads that run one column of one task."""

    threads: int = 32
    """One, a warp, or more, which are a block."""
    shared_reals: int = 0
    """The length of SHARED_MEMORY."""
    gathers: bool = False
    """Whether most of what it reads is also read by neighbouring tasks, which then do well to share an L1 cache."""
    crowded: bool = False
    """Whether it has more arrays than a backward pass, and so needs more registers for their addresses."""


WARP = Team()


@dataclass(frozen=True)
class Kernel:
    """A body that runs once for every task and column. Its work grows with the rows of `index`."""

    name: str
    index: str
    columns: int
    body: Sequence[Statement]
    writes: frozenset[str]
    work: int
    """Roughly the elements that it touches per edge if it `walks`, else per row."""
    walks: bool = False
    """Whether a row's work is a loop over its edges."""
    scatters: bool = False
    """Whether the rows have to be cut into exactly PARTS runs, each done in order."""
    own_tasks: Expr | None = None
    team: Team = WARP

    @property
    def tasks(self) -> Expr:
        """How many there are. Unless it has its own, they are the rows of `index`, and then the cuts if it walks."""
        rows = count_of(self.index)
        return self.own_tasks or (rows + count_of(CUTS) if self.walks else rows)

    @lazy
    def parameters(self) -> Parameters:
        """Everything that the body uses and does not define."""
        buffers: set[str] = set()
        lookups: set[str] = set()
        used = {count_of(self.index).text}
        defined = {name.text for name in (TASK, COLUMN, COLUMN_END, PART, WORKER, THREAD)} | {SHARED_MEMORY}
        for statement in flatten([If(self.tasks, self.body)]):
            if isinstance(statement, Let | For):
                defined.add(statement.name.text)
            elif isinstance(statement, Pointer):
                buffers.add(statement.buffer)
            elif isinstance(statement, Branch):
                buffers |= {statement.first[0], statement.second[0]}
                defined.add(statement.name)
            pending = list(_integers(statement))
            while pending:
                match pending.pop():
                    case Name(text):
                        used.add(text)
                    case Op(_, args):
                        pending += args
                    case Lookup(buffer, at, real):
                        (buffers if real else lookups).add(buffer)
                        pending.append(at)
        buffers -= defined
        kinds = (buffers - self.writes, buffers & self.writes, lookups, used - defined)
        return Parameters(*(tuple(sorted(kind)) for kind in kinds))


def flatten(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If | Lanes):
            yield from flatten(statement.body)


def _integers(statement: Statement) -> tuple[Expr | None, ...]:
    match statement:
        case Let(name, value) | Set(name, value) if not name.real:
            return (value,)
        case Pointer(at=value) | If(test=value) | StoreSums(add=value):
            return (value,)
        case Branch(_, test, (_, first), (_, second)):
            return (test, first, second)
        case Lanes(active=active, idle=idle):
            return (active, idle)
        case For(start=start, stop=stop, step=step):
            return (start, stop, step)
    return ()

"""The kernels of a Program that are no Form's: they measure and list edges, move rows, and sum forces.

A Program's *candidates* are its neighbour list, with a skin. Each has a row of *geometry*: its length and direction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..dtypes import computing_size
from ..form.csr import lookup_name, offsets_name
from ..form.form import EDGE, RECEIVER, SENDER
from ..form.terms import TYPES
from ..ir.builder import Builder
from ..ir.expressions import Expr, Lookup, Name, op
from ..ir.kernel import STEP, TASK, Kernel, Team, count_of
from ..ir.plan import Launch, Plan
from ..ir.script import Variable
from ..ir.statements import For, If, Lanes, Let, Set, Statement, Store, StoreIndex
from ..tuning import Tuning
from .lanes import each_step

GEOMETRY_WIDTH = 4
CELL_WIDTH = 11
"""A structure's row: its cell, one over its volume, and the cutoff. With no volume, its stress is NaN."""
TOTALS_WIDTH = 10
"""An energy and a stress."""

FIRST = Name("first_row")
"""The number of the tile's first row, among all."""

_ATOM, _EDGE, _OTHER = Name("atom"), Name("candidate"), Name("other")
_ONE_THREAD = Team(1)


@dataclass(frozen=True)
class Routine:
    """Takes a Problem's place. `dtype` is that of the Program's values."""

    name: str
    dtype: str
    width: int = 0

    def generate(self, tuning: Tuning) -> tuple[Plan, list[Kernel]]:
        kernel = _MAKERS[self.name](self, replace(tuning, itemsize=computing_size(self.dtype)))
        dtype, singles = self.dtype, tuple[str, ...]()
        if not self.width:
            # Positions, and all that is summed over atoms, are in float64.
            dtype, singles = "float64", ("shifts", *("geometry", "by_geometry", "energy") * (self.dtype == "float32"))
        reads, writes = kernel.parameters.reads, kernel.parameters.writes
        return Plan((Launch.of(kernel),), reads, writes, 1, 0, dtype, single_buffers=singles), [kernel]


def _load(code: Builder, buffer: str, row: Expr, width: int) -> list[Name]:
    return code.load(code.pointer(buffer, op("mul", row, width)), 0, range(width))


def _store(code: Builder, buffer: str, row: Expr, values: Sequence[Expr]) -> None:
    code.statements.append(Store(code.pointer(buffer, op("mul", row, len(values))), 1, tuple(enumerate(values))))


def _dot(code: Builder, firsts: Sequence[Expr], seconds: Sequence[Expr], total: Expr | None = None) -> Expr:
    for pair in zip(firsts, seconds, strict=True):
        total = code.add_product(total, pair)
    assert total is not None
    return total


def _row_of(offsets: str, name: Name, row: Name, body: Sequence[Statement]) -> Statement:
    return For(name, Lookup(offsets, row), Lookup(offsets, row + 1), body)


def _for_each_atom(routine: Routine, body: Sequence[Statement]) -> Kernel:
    statements: list[Statement] = [Let(_ATOM, TASK + FIRST), Lanes(1, None, body)]
    return Kernel(routine.name, RECEIVER, 1, statements, 0, team=_ONE_THREAD)


def _measure(routine: Routine, tuning: Tuning) -> Kernel:
    """Gives each candidate its geometry, and its type: that of its pair of species, or -1 past the cutoff."""
    outer, code = Builder("o"), Builder("t")
    here, cell = _load(outer, "positions", _ATOM, 3), _load(outer, "cells", Lookup("structures", _ATOM), CELL_WIDTH)
    sender = code.integer(Lookup("senders", _EDGE))
    there, shifts = _load(code, "positions", sender, 3), _load(code, "shifts", _EDGE, 3)
    vector = [_dot(code, shifts, cell[k:9:3], code.compute("sub", there[k], here[k])) for k in range(3)]
    length = code.compute("sqrt", _dot(code, vector, vector))
    inverse = code.compute("div", 1.0, length)
    _store(code, "geometry", _EDGE, [length, *(code.compute("mul", part, inverse) for part in vector)])
    _store(code, "by_geometry", _EDGE, [0.0] * GEOMETRY_WIDTH)
    near = op("lt", 0, op("whole", code.compute("if_below", length, cell[10], 1.0, 0.0)))
    pair = Lookup("species", sender) * Name("species_count") + Lookup("species", _ATOM)
    code.statements.append(StoreIndex(TYPES, _EDGE, op("select", near, pair, -1)))
    return _for_each_atom(routine, [*outer.statements, _row_of("offsets", _EDGE, _ATOM, code.statements)])


def _list_edges(routine: Routine, tuning: Tuning) -> Kernel:
    """On a CPU: the CSR of a tile's candidates that are within the cutoff. Senders go by their place in `order`."""
    row, count, offsets = Name("tile_row"), Name("listed"), offsets_name(RECEIVER)
    indices: dict[str, Expr] = {EDGE: _EDGE, RECEIVER: row, SENDER: Lookup("places", Lookup("senders", _EDGE))}
    # Each candidate is written, and the next overwrites it unless it is kept.
    each: list[Statement] = [StoreIndex(lookup_name(RECEIVER, index), count, at) for index, at in indices.items()]
    each.append(Set(count, count + op("select", op("le", 0, Lookup(TYPES, _EDGE)), 1, 0)))
    rows: list[Statement] = [Let(_ATOM, Lookup("order", row + FIRST)), _row_of("offsets", _EDGE, _ATOM, each)]
    body: list[Statement] = [
        Let(count, 0, mutable=True),
        StoreIndex(offsets, 0, 0),
        For(row, 0, count_of(RECEIVER), [*rows, StoreIndex(offsets, row + 1, count)]),
        StoreIndex("variables", int(Variable.EDGES), count),
    ]
    return Kernel(routine.name, RECEIVER, 1, body, 0, task_count=1)


def _number_senders(routine: Routine, tuning: Tuning) -> Kernel:
    """On a CPU: numbers a tile's senders from 0, and lists the atoms that they are, its `members`.

    `slots` has each atom's number. It is never cleared: a slot counts only if `members` agrees with it.
    """
    position, count, slot, senders = Name("position"), Name("found"), Name("slot"), lookup_name(RECEIVER, SENDER)
    each: list[Statement] = [
        Let(_OTHER, Lookup(senders, position)),
        StoreIndex("members", count, _OTHER),
        Let(slot, op("max", op("min", Lookup("slots", _OTHER), count), 0), mutable=True),
        Let(member := Name("member"), Lookup("members", slot)),
        Set(slot, op("select", op("and", op("le", member, _OTHER), op("le", _OTHER, member)), slot, count)),
        StoreIndex("slots", _OTHER, slot),
        StoreIndex(senders, position, slot),
        Set(count, op("max", count, slot + 1)),
    ]
    body: list[Statement] = [
        Let(count, 0, mutable=True),
        For(position, 0, count_of(EDGE), each),
        StoreIndex("variables", int(Variable.SENDERS), count),
    ]
    return Kernel(routine.name, RECEIVER, 1, body, 0, task_count=1)


def _move_rows(routine: Routine, tuning: Tuning) -> Kernel:
    """Clears rows or adds to them; gathers those of a tile's members; or commits its sums to them. -1 is padding."""
    code, lanes, name = Builder("t"), tuning.lanes(routine.width), routine.name
    member = Lookup("members", TASK) if name in ("gather", "commit") else TASK

    def pointer(buffer: str, row: Expr) -> str:
        return code.pointer(buffer, STEP * lanes + op("mul", row, Name(f"{buffer}_stride")))

    values = [0.0] if name == "clear" else code.load(pointer("source", _OTHER if name == "gather" else TASK), 1, [0])
    target = pointer("target", _OTHER if name == "commit" else TASK)
    code.statements.append(Store(target, 1, ((0, values[0]),), name in ("add", "commit")))
    body: list[Statement] = [
        Let(_OTHER, member),
        If(op("le", 0, _OTHER), [each_step(routine.width, lanes, code.statements)]),
    ]
    return Kernel(f"{name}_rows", RECEIVER if member == TASK else SENDER, 1, body, 0)


def _by_vector(code: Builder) -> tuple[Name, list[Name], list[Expr]]:
    """A candidate's length and direction, and the gradient by its vector."""
    length, *direction = _load(code, "geometry", _EDGE, GEOMETRY_WIDTH)
    by_length, *by_direction = _load(code, "by_geometry", _EDGE, GEOMETRY_WIDTH)
    inverse = code.compute("div", 1.0, length)
    across = [code.compute("mul", part, inverse) for part in by_direction]
    along = code.compute("sub", by_length, _dot(code, direction, across))
    return length, direction, [code.add_product(a, [along, d]) for a, d in zip(across, direction, strict=True)]


def _sum_forces(routine: Routine, tuning: Tuning) -> Kernel:
    """Each atom's force, its energy, and its share of its structure's totals. Only the first atoms may be receivers."""
    outer, received, sent = Builder("o"), Builder("r"), Builder("s")
    force = [outer.accumulator(f"force{k}") for k in range(3)]
    virial = [[outer.accumulator(f"virial{i}{k}") for k in range(3)] for i in range(3)]
    length, direction, gradient = _by_vector(received)
    for k, part in enumerate(gradient):
        received.increase(force[k], [part])
        for i in range(3):
            received.increase(virial[i][k], [length, direction[i], part])
    for k, part in enumerate(_by_vector(sent)[2]):
        sent.increase(force[k], [sent.compute("neg", part)])
    near = op("le", 0, Lookup(TYPES, _EDGE))
    position = Name("position")
    each_sent: list[Statement] = [Let(_EDGE, Lookup("by_sender", position)), If(near, sent.statements)]
    outer.statements += [
        _row_of("offsets", _EDGE, _ATOM, [If(near, received.statements)]),
        _row_of("sender_starts", position, _ATOM, each_sent),
    ]
    _store(outer, "forces", _ATOM, force)

    code = Builder("t")
    (energy,) = _load(code, "energy", Lookup("places", _ATOM), 1)
    energy = code.compute("add", energy, *_load(code, "references", Lookup("species", _ATOM), 1))
    half = code.compute("mul", _load(code, "cells", Lookup("structures", _ATOM), CELL_WIDTH)[9], 0.5)
    half = code.compute("if_below", half, math.inf, half, math.nan)
    stress = [code.compute("mul", virial[i][k] + virial[k][i], half) for i in range(3) for k in range(3)]
    _store(code, "energies", _ATOM, [energy])
    _store(code, "shares", _ATOM, [energy, *stress])
    return _for_each_atom(routine, [*outer.statements, If(op("lt", _ATOM, Name("own_count")), code.statements)])


def _sum_runs(routine: Routine, tuning: Tuning) -> Kernel:
    """Each row of `target` is the sum, in order, of the rows of `source` that a run of `members` names."""
    outer, code, position = Builder("o"), Builder("t"), Name("position")
    totals = [outer.accumulator(f"total{n}") for n in range(TOTALS_WIDTH)]
    for total, value in zip(totals, _load(code, "source", Lookup("members", position), TOTALS_WIDTH), strict=True):
        code.increase(total, [value])
    outer.statements.append(_row_of("offsets", position, _ATOM, code.statements))
    _store(outer, "target", _ATOM, totals)
    return _for_each_atom(routine, outer.statements)


_MAKERS: dict[str, Callable[[Routine, Tuning], Kernel]] = {
    "measure": _measure,
    "list_edges": _list_edges,
    "number_senders": _number_senders,
    "sum_forces": _sum_forces,
    "sum_runs": _sum_runs,
    **dict.fromkeys(("clear", "add", "gather", "commit"), _move_rows),
}

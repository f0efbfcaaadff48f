"""The jobs of a Table: its basis rows, and its value and slopes where the arithmetic does not make them itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...form.terms import Span
from ...ir.builder import Block
from ...ir.kernel import STEP, For, Lanes, Let, Name, Statement, Store, StoreSums, op
from ...schedule.storage import Storage
from .rowwise import HIGH, LOW, Array, Domain, Job
from .tables import Table

_ROW = Name("spline_row")


def basis(domain: Domain, table: Table, scalars: Mapping[str, Storage], with_value: bool) -> Iterator[Job]:
    block = Block("t")
    values = {name: block.load(_pointer(domain, block, storage), 0, [0])[0] for name, storage in scalars.items()}
    row = table.basis_row(block, values, with_value)
    block.statements.append(Store(_pointer(domain, block, table.basis), 1, tuple(enumerate(row))))
    yield Job(1, [For(_ROW, LOW, HIGH, [Lanes(1, None, block.statements)])], 20 * len(row))


def value(domain: Domain, table: Table, target: Storage) -> Iterator[Job]:
    block, (width, lanes) = Block("t"), _shape(domain, table)
    result = table.combination(block, 0, _ROW, lanes, 0, 1)
    block.statements.append(Store(_pointer(domain, block, target, lanes), 1, ((0, result),)))
    yield Job(1, [For(_ROW, LOW, HIGH, [_steps(width, lanes, block)])], 3 * width)


def slopes(domain: Domain, table: Table, partial: Storage, target: Storage) -> Iterator[Job]:
    outer, block, (width, lanes) = Block("o"), Block("t"), _shape(domain, table)
    totals = [Name(f"total{n}", real=True) for n in range(len(table.scalars))]
    (factor,) = block.load(_pointer(domain, block, partial, lanes), 1, [0])
    for n, total in enumerate(totals):
        block.increase(total, [table.combination(block, 1 + n, _ROW, lanes, 0, 1), factor])
    outer.statements += [*(Let(total, 0.0, mutable=True) for total in totals), _steps(width, lanes, block)]
    pointer = _pointer(domain, outer, target)
    outer.statements += [StoreSums(pointer, n, (total,), 0) for n, total in enumerate(totals)]
    yield Job(1, [For(_ROW, LOW, HIGH, [Lanes(lanes, None, outer.statements)])], 3 * width)


def _shape(domain: Domain, table: Table) -> tuple[int, int]:
    width = table.terms[0].spans[0].channels
    return width, domain.lanes(width)


def _pointer(domain: Domain, block: Block, storage: Storage, step: int = 0) -> str:
    start = domain.start(Array(storage, Span(storage.name)), _ROW)
    return block.pointer(storage.name, STEP * step + start if step else start)


def _steps(width: int, lanes: int, block: Block) -> Statement:
    active = op("sub", width, STEP * lanes) if width % lanes else None
    return For(STEP, 0, -(-width // lanes), [Lanes(lanes, active, block.statements)])

"""The jobs that compute the partials of Mixes: matrix products, blocked for the registers.

Lanes always lie along the matrix's contiguous axis, b. Each function takes all the terms that add up to one span.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...form.form import EDGE, SHARED
from ...form.terms import TYPES
from ...ir.builder import Block
from ...ir.kernel import STEP, Expr, For, If, Lanes, Let, Lookup, Name, Prefetch, Statement, Store, StoreSums, op
from ...ir.tiles import OWN_END
from .rowwise import HIGH, JOB, LOW, Array, Domain, Job, Strip, add_to_slice, strips

# A sum over rows stays in registers for this many, whose panels fit L1. It also bounds the rounding error.
_ROWS_PER_SUM = 128
_SUMS_AT_ONCE = 16
# A multiply-add takes about this share of the time of moving a number.
_WORK_PER_TERM = 1 / 4

_ROW, _A = Name("mixed_row"), Name("a")


class Product(NamedTuple):
    """A Mix, with its spans' buffers. With `types`, matrices are `type_stride` elements apart."""

    left: Array
    matrix: Array
    right: Array
    components: int
    types: int
    type_stride: int

    @property
    def shared(self) -> bool:
        return self.matrix.storage.index == SHARED and not self.types

    @property
    def work(self) -> int:
        size = self.left.span.channels * self.right.span.channels
        return 1 + int(size * (self.components * _WORK_PER_TERM + (not self.shared)))


def to_right(domain: Domain, products: Sequence[Product], add: bool) -> Iterator[Job]:
    """right[b, c] = the sum over a of left[a, c] * matrix[a, b]."""
    tuning, target, components = domain.tuning, products[0].right, products[0].components
    lanes, budget = domain.lanes(target.span.channels), tuning.block_rows * tuning.block_vectors
    shared = all(product.shared for product in products)
    most = min(tuning.block_vectors * (1 if shared else 2), max(1, budget // components))
    for strip in strips(target.span.channels, lanes, most):
        count = _rows_at_once(domain, budget // (components * strip.vectors)) if shared else 1
        outer = Block("o")
        channel = outer.integer(JOB * (strip.vectors * lanes) + strip.first)
        rows = _rows(outer, count)
        sums = _sums(outer, len(rows), components, strip.vectors)
        for product in products:
            block = Block("t")
            starts = [outer.integer(domain.start(product.left, row)) for row in rows]
            at = _A * product.matrix.span.channel_stride + channel
            vectors = _matrix(domain, outer, block, product, at, [n * lanes for n in range(strip.vectors)])
            for start, own in zip(starts, sums, strict=True):
                for c, totals in enumerate(own):
                    factor = _broadcast(block, product.left, start, _A, 0, c)
                    for total, vector in zip(totals, vectors, strict=True):
                        block.increase(total, [factor, vector])
            outer.statements += _if_typed(
                domain, product, For(_A, 0, product.left.span.channels, block.statements, unroll=2)
            )
        span = target.span
        for n, (row, own) in enumerate(zip(rows, sums, strict=True)):
            block = Block(f"s{n}_")
            pointer = block.pointer(target.storage.name, channel * span.channel_stride + domain.start(target, row))
            for v in range(strip.vectors):
                values = tuple((_offset(target, v * lanes, c), totals[v]) for c, totals in enumerate(own))
                block.statements.append(Store(pointer, span.channel_stride, values, add))
            outer.statements.append(If(op("lt", _ROW + n, HIGH), block.statements))
        body = For(_ROW, LOW, HIGH, [Lanes(lanes, strip.active, outer.statements)], step=count)
        yield Job(strip.count, [body], _share(products, strip, lanes))


def to_left(domain: Domain, products: Sequence[Product], add: bool) -> Iterator[Job]:
    """left[a, c] = the sum over b of matrix[a, b] * right[b, c], which is a sum over lanes."""
    tuning, target, components = domain.tuning, products[0].left, products[0].components
    lanes = domain.lanes(max(product.right.span.channels for product in products))
    most = max(1, min(_SUMS_AT_ONCE, tuning.block_rows * tuning.block_vectors // components))
    for strip in strips(target.span.channels, 1, 1 << most.bit_length() - 1):
        outer = Block("o")
        channel = outer.integer(JOB * strip.vectors + strip.first)
        (sums,) = _sums(outer, 1, components, strip.vectors)
        for product in products:
            start, stride = outer.integer(domain.start(product.right, _ROW)), product.matrix.span.channel_stride
            for steps in strips(product.right.span.channels, lanes, 1):
                block, b = Block("t"), STEP * lanes + steps.first
                rights = _vectors(block, product.right, start, b, 0, components)
                offsets = [n * stride for n in range(strip.vectors)]
                for n, vector in enumerate(_matrix(domain, outer, block, product, channel * stride + b, offsets)):
                    for totals, right in zip(sums, rights, strict=True):
                        block.increase(totals[n], [vector, right])
                loop = For(STEP, 0, steps.count, [Lanes(lanes, steps.active, block.statements)], unroll=1)
                outer.statements += _if_typed(domain, product, loop)
        span = target.span
        pointer = outer.pointer(target.storage.name, channel * span.channel_stride + domain.start(target, _ROW))
        run = min(lanes, strip.vectors) if span.channel_stride == 1 else 1
        for c, totals in enumerate(sums):
            for n in range(0, strip.vectors, run):
                outer.statements.append(StoreSums(pointer, _offset(target, n, c), tuple(totals[n : n + run]), int(add)))
        work = sum(product.work for product in products) * strip.count * strip.vectors // span.channels
        yield Job(strip.count, [For(_ROW, LOW, HIGH, [Lanes(lanes, None, outer.statements)])], work)


def to_own_matrix(domain: Domain, products: Sequence[Product], add: bool) -> Iterator[Job]:
    """matrix[a, b] = the sum over c of left[a, c] * right[b, c], for a matrix of the row's own or of its type."""
    tuning, first = domain.tuning, products[0]
    channels, lanes = first.right.span.channels, domain.lanes(first.right.span.channels)
    live = sum(product.components for product in products)
    # One task does all rows for a type's matrix, so warps have to be found among the values of a.
    run = 4 if first.types and tuning.warps else first.left.span.channels
    runs = -(-first.left.span.channels // run)
    for strip in strips(channels, lanes, max(1, min(8, tuning.block_rows * tuning.block_vectors // live))):
        outer, block = Block("o"), Block("t")
        number = outer.integer(op("div", JOB, runs))
        channel, lowest = outer.integer(number * (strip.vectors * lanes) + strip.first), (JOB - number * runs) * run
        totals: list[Expr | None] = [None] * strip.vectors
        for product in products:
            left, right = (outer.integer(domain.start(array, _ROW)) for array in (product.left, product.right))
            for v in range(strip.vectors):
                for c, vector in enumerate(
                    _vectors(outer, product.right, right, channel, v * lanes, product.components)
                ):
                    totals[v] = block.add_product(totals[v], [_broadcast(block, product.left, left, _A, 0, c), vector])
        offsets = [v * lanes for v in range(strip.vectors)]
        pointer = _matrix_pointer(domain, outer, block, first, _A * first.matrix.span.channel_stride + channel, offsets)
        block.statements.append(Store(pointer, 1, tuple(zip(offsets, filter(None, totals), strict=True)), add))
        loop = For(_A, lowest, op("min", lowest + run, first.left.span.channels), block.statements)
        body = Lanes(lanes, strip.active, [*outer.statements, *_if_typed(domain, first, loop)])
        yield Job(strip.count * runs, [For(_ROW, LOW, HIGH, [body])], _share(products, strip, lanes))


def to_shared_matrix(domain: Domain, products: Sequence[Product], width: int) -> Iterator[Job]:
    """Adds the same, summed over the task's rows, to the task's slice."""
    tuning, target = domain.tuning, products[0].matrix
    channels, lanes = products[0].right.span.channels, domain.lanes(products[0].right.span.channels)
    first_row = Name("first_row")
    for strip in strips(channels, lanes, tuning.block_vectors):
        height = min(2 * tuning.block_rows, tuning.block_rows * tuning.block_vectors // strip.vectors)
        for band in strips(target.span.channels, 1, height):
            outer = Block("o")
            number = outer.integer(op("div", JOB, band.count))
            b = outer.integer(number * (strip.vectors * lanes) + strip.first)
            a = outer.integer((JOB - number * band.count) * band.vectors + band.first)
            (sums,) = _sums(outer, 1, band.vectors, strip.vectors)
            loops: list[Statement] = []
            for product in products:
                block = Block("t")
                left, right = (block.integer(domain.start(array, _ROW)) for array in (product.left, product.right))
                for c in range(product.components):
                    span, stride = product.right.span, product.right.span.channel_stride
                    pointer = block.pointer(product.right.storage.name, b * stride + right)
                    if stride == product.components and span.component_stride == 1 and not tuning.warps:
                        for v in range(strip.vectors):
                            _vectors(block, product.right, right, b, v * lanes, product.components)
                    vectors = block.load(
                        pointer, stride, [_offset(product.right, v * lanes, c) for v in range(strip.vectors)]
                    )
                    for n, totals in enumerate(sums):
                        factor = _broadcast(block, product.left, left, a, n, c)
                        for total, vector in zip(totals, vectors, strict=True):
                            block.increase(total, [factor, vector])
                loops.append(
                    For(_ROW, first_row, op("min", first_row + _ROWS_PER_SUM, HIGH), block.statements, 1, True)
                )
            outer.statements += loops
            stride = target.span.channel_stride
            values = [
                (n * stride + v * lanes, total) for n, totals in enumerate(sums) for v, total in enumerate(totals)
            ]
            add_to_slice(outer, target, a * stride + b, values, width)
            body = For(first_row, LOW, HIGH, [Lanes(lanes, strip.active, outer.statements)], step=_ROWS_PER_SUM)
            work = _share(products, strip, lanes) * band.count * band.vectors // target.span.channels
            yield Job(strip.count * band.count, [body], work)


def transposition(domain: Domain, source: Array, target: Array) -> Iterator[Job]:
    """Copies a shared matrix to `target`, whose channels are its components."""
    channels, lanes = source.span.channels, domain.lanes(source.span.channels)
    block, a = Block("t"), STEP * lanes
    stride = source.span.channel_stride
    (value,) = block.load(block.pointer(source.storage.name, a * stride + JOB), stride, [source.span.offset])
    pointer = block.pointer(target.storage.name, JOB * target.span.channel_stride + a)
    block.statements.append(Store(pointer, 1, ((target.span.offset, value),)))
    body = Lanes(lanes, op("sub", channels, a) if channels % lanes else None, block.statements)
    yield Job(target.span.channels, [For(STEP, 0, -(-channels // lanes), [body])], 4 * channels * target.span.channels)


def _rows_at_once(domain: Domain, most: int) -> int:
    return max(n for n in range(1, max(1, min(most, 8)) + 1) if domain.tuning.task_rows % n == 0)


def _rows(block: Block, count: int) -> list[Expr]:
    """Past the end, the last row is computed again and not stored."""
    return [_ROW, *(block.integer(op("min", _ROW + n, HIGH - 1)) for n in range(1, count))]


def _sums(block: Block, *lengths: int) -> list[list[list[Name]]]:
    first, second, third = map(range, lengths)
    sums = [[[Name(f"sum{i}_{j}_{k}", real=True) for k in third] for j in second] for i in first]
    block.statements += [Let(name, 0.0, mutable=True) for plane in sums for line in plane for name in line]
    return sums


def _offset(array: Array, channel: int, component: int) -> int:
    return channel * array.span.channel_stride + component * array.span.component_stride


def _broadcast(block: Block, array: Array, start: Name, channel: Name, further: int, component: int) -> Name:
    pointer = block.pointer(array.storage.name, channel * array.span.channel_stride + start)
    return block.load(pointer, 0, [_offset(array, further, component)])[0]


def _vectors(block: Block, array: Array, start: Name, channel: Expr, further: int, components: int) -> list[Name]:
    pointer = block.pointer(array.storage.name, op("mul", channel, array.span.channel_stride) + start)
    return block.load(pointer, array.span.channel_stride, [_offset(array, further, c) for c in range(components)])


def _type(domain: Domain) -> Lookup:
    return Lookup(TYPES, domain.index_at(EDGE, _ROW))


def _if_typed(domain: Domain, product: Product, statement: Statement) -> list[Statement]:
    known = op("and", op("le", 0, _type(domain)), op("lt", _type(domain), product.types))
    return [If(known, [statement]) if product.types else statement]


def _matrix_pointer(domain: Domain, outer: Block, block: Block, product: Product, at: Expr, offsets: list[int]) -> str:
    """Points `at` past the start of the row's matrix. If rows have their own, the next row's is prefetched."""
    storage, start = product.matrix.storage, domain.start(product.matrix, _ROW)
    if storage.index == EDGE and not storage.scratch and not domain.tuning.warps:
        ahead = outer.integer(domain.start(product.matrix, op("min", _ROW + 1, OWN_END - 1)))
        block.statements += [Prefetch(block.pointer(storage.name, ahead + at), offset, 0) for offset in offsets]
    if product.types:
        start = _type(domain) * product.type_stride + start
    return block.pointer(storage.name, outer.integer(start) + at)


def _matrix(domain: Domain, outer: Block, block: Block, product: Product, at: Expr, offsets: list[int]) -> list[Name]:
    return block.load(_matrix_pointer(domain, outer, block, product, at, offsets), 1, offsets)


def _share(products: Sequence[Product], strip: Strip, lanes: int) -> int:
    covered = strip.active or strip.count * strip.vectors * lanes
    return sum(product.work for product in products) * covered // products[0].right.span.channels

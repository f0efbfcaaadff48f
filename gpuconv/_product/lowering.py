"""From irreps and instructions to Forms.

A path has one channel axis. Every mode is brought to that by operands that are defined from the given ones: dense
weights are applied to whichever side has the fewest rows, and modes that pair channels get a channel for each pair.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .._instructions import Connection, Instruction, connection
from .._irreps import Irreps
from .._irreps.coefficients import coefficients
from ..kernels.form.form import EDGE, RECEIVER, SENDER, SHARED, Form, Operand, Path, Segment, Slot, partials, vjp
from ..kernels.form.problem import Problem
from ..kernels.form.terms import Definition, Knots, Mix, Pattern, Span, Spline, Spread, Term
from ..kernels.lazy import lazy
from ..kernels.memo import FORMS_BYTES, memoized

GRAPH_INDICES = (SENDER, EDGE, EDGE, RECEIVER)
OWNERS = (RECEIVER, SENDER)


@dataclass(frozen=True)
class Product:
    """A checked tensor product, with its normalisation folded into one scale for each path."""

    in1: Irreps
    in2: Irreps
    out: Irreps
    instructions: tuple[Instruction, ...]
    scales: tuple[float, ...]
    interleaved: bool
    shared: bool = False
    pickled: bytes = field(init=False, repr=False, compare=False)
    """The product as a constant, which torch.compile can guard by value."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pickled", pickle.dumps(self))
        _ = self.widths  # torch.compile reads it, and cannot trace a lazy attribute's first use.

    @lazy
    def text(self) -> str:
        """Determines the product, in every process."""
        paths = list(map(tuple, self.instructions))
        return repr((self.in1, self.in2, self.out, paths, self.scales, self.interleaved, self.shared))

    def __hash__(self) -> int:
        return hash(self.text)

    @lazy
    def connections(self) -> tuple[Connection, ...]:
        return tuple(connection(path, self.in1, self.in2, self.out) for path in self.instructions)

    @lazy
    def weights(self) -> tuple[Segment, ...]:
        """One for each instruction."""

        def segment(path: Instruction, link: Connection) -> Segment:
            if path.has_weight and link.mode == "uvu" and link.unrolled:
                return Segment(link.u, link.v)
            return Segment(link.weights * path.has_weight, 1)

        return tuple(map(segment, self.instructions, self.connections))

    @lazy
    def widths(self) -> dict[str, tuple[int, str]]:
        """The width of each operand, and what users know it as."""
        return {
            "x": (self.in1.dim, "irreps_in1.dim"),
            "y": (self.in2.dim, "irreps_in2.dim"),
            "w": (sum(channels * components for channels, components in self.weights), "weight_numel"),
            "z": (self.out.dim, "irreps_out.dim"),
        }


class Source(NamedTuple):
    """Where the weights come from: an array, `hidden` numbers times one of `types` matrices, or a table."""

    hidden: int | None = None
    types: int = 0
    knots: str = ""
    """A table's Knots as JSON, which torch.compile takes for one constant."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The operands that stand for w, and have a gradient."""
        return ("lengths",) if self.knots else ("w",) if self.hidden is None else ("hidden", "matrix")

    def wanted(self, wrt: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for letter in wrt for name in (self.variables if letter == "w" else (letter,)))


ARRAY = Source()


def table_pitch(width: int) -> int:
    """The length of a table's rows: an odd number of cache lines, so that a column spreads over all cache sets."""
    return (-(-width // 16) | 1) * 16


class _Array(NamedTuple):
    """Channels of one irrep, or of its weights, as a factor of a path and as a span of a term."""

    slot: Slot
    span: Span
    components: int


class _Builder:
    def __init__(self, product: Product, indices: tuple[str, ...], source: Source) -> None:
        self.product = product
        self.operands: dict[str, Operand] = {}
        self.terms: dict[str, list[Term]] = {}
        self.made: dict[Hashable, _Array] = {}
        x, y, w, z = indices
        self.give("x", x, product.in1)
        self.give("y", y, product.in2)
        self.y_broadcasts = all(link.unrolled for link in product.connections)
        if self.y_broadcasts:
            self.operands["y"] = Operand("y", y, tuple(Segment(1, term.dim) for term in product.in2), broadcast=True)
        self.weights(SHARED if product.shared else w, source)
        self.give("z", z, product.out)

    def give(self, name: str, index: str, irreps: Irreps) -> None:
        segments = tuple(Segment(term.mul, term.ir.dim) for term in irreps)
        self.operands[name] = Operand(name, index, segments, self.product.interleaved)

    def weights(self, index: str, source: Source) -> None:
        width = self.product.widths["w"][0]
        whole = Span("w", 0, width)
        if source.knots:
            degree, bounds, intervals = json.loads(source.knots)
            knots, pitch = Knots(degree, tuple(bounds), tuple(intervals)), table_pitch(width)
            self.operands["lengths"] = Operand("lengths", index, (Segment(1, 1),))
            self.operands["table"] = Operand("table", SHARED, (Segment(knots.rows * pitch, 1),))
            self.terms["w"] = [Spline((whole, Span("table", 0, knots.rows, pitch), Span("lengths")), knots)]
        elif source.hidden is not None:
            self.operands["hidden"] = Operand("hidden", index, (Segment(source.hidden, 1),))
            self.operands["matrix"] = Operand(
                "matrix", SHARED, (Segment((source.types or 1) * source.hidden * width, 1),)
            )
            spans = Span("hidden", 0, source.hidden), Span("matrix", 0, source.hidden, width), whole
            self.terms["w"] = [Mix(spans, 1, source.types)]
        self.operands["w"] = Operand("w", index if source == ARRAY else EDGE, self.product.weights)

    def array(self, name: str, number: int) -> _Array:
        operand = self.operands[name]
        channels, components = operand.segments[number]
        strides = (components, 1) if operand.interleaved else (1, channels)
        return _Array(Slot(name, number), Span(name, operand.offsets[number], channels, *strides), components)

    def index(self, array: _Array) -> str:
        return self.operands[array.slot.operand].index

    def define(self, name: str, index: str, shape: Segment, key: Hashable, term: Callable[[Span], Term]) -> _Array:
        """A new segment of a defined operand, unless it has one with this key."""
        if (name, key) not in self.made:
            segments = (*(self.operands[name].segments if name in self.operands else ()), shape)
            self.operands[name] = Operand(name, index, segments, interleaved=False)
            self.made[name, key] = self.array(name, len(segments) - 1)
            self.terms.setdefault(name, []).append(term(self.made[name, key].span))
        return self.made[name, key]

    def spread(self, name: str, array: _Array, channels: int, pattern: Pattern, triangular: bool = False) -> _Array:
        def term(span: Span) -> Term:
            return Spread((span, array.span), array.components, pattern, triangular)

        shape = Segment(channels, array.components)
        return self.define(name, self.index(array), shape, (array, channels, pattern, triangular), term)

    def summed(self, name: str, array: _Array, channels: int) -> _Array:
        """The sum over an array's channels, in each of some channels."""

        def term(span: Span) -> Term:
            return Spread((array.span, span), array.components, "first")

        total = self.define(f"{name}_total", self.index(array), Segment(1, array.components), array, term)
        return self.spread(f"{name}_totals", total, channels, "first")

    def mixed(self, name: str, array: _Array, matrix: Span, channels: int, on_left: bool) -> _Array:
        """The product of a matrix of weights and an array, which is on its left or right."""
        index = self.index(array) if self.product.shared else EDGE
        if index == EDGE and self.index(array) in OWNERS:
            # The first copy keeps the sums over edges apart from those that the paths make of the same operand.
            nodes = self.spread(f"{name}_nodes", array, array.span.channels, "same")
            shape, copy = Segment(array.span.channels, array.components), nodes.span
            array = self.define(
                f"{name}_edges", EDGE, shape, nodes, lambda span: Spread((span, copy), shape.components)
            )

        def term(span: Span) -> Term:
            return Mix((array.span, matrix, span) if on_left else (span, matrix, array.span), array.components)

        return self.define(f"{name}_mixed", index, Segment(channels, array.components), matrix, term)

    def narrow_y(self, number: int) -> tuple[Slot, int, int]:
        """A broadcast slot with all the channels of an irrep, and its strides for the channel and the component."""
        mul, dim = self.product.in2[number].mul, self.product.in2[number].ir.dim
        if self.y_broadcasts:
            return (Slot("y", number), dim, 1) if self.product.interleaved else (Slot("y", number), 1, mul)
        y = self.array("y", number)

        def term(span: Span) -> Term:
            return Spread((Span(span.operand, span.offset, mul, 1, mul), y.span), dim)

        return self.define("y_narrow", self.index(y), Segment(1, mul * dim), number, term).slot, 1, mul

    def paths(self, number: int) -> list[Path]:
        product = self.product
        path, link, scale = product.instructions[number], product.connections[number], product.scales[number]
        first, second, result = product.in1[path.i_in1], product.in2[path.i_in2], product.out[path.i_out]
        if not (scale and link.weights and link.w):
            return []
        table = coefficients(first.ir.l, second.ir.l, result.ir.l)
        label = f"path {number}: {first} x {second} -> {result}"
        x, w, z = self.array("x", path.i_in1), self.array("w", number), self.array("z", path.i_out)

        def made(x: Slot, y: Slot, w: Slot | None, z: Slot, v: int = 0, strides: tuple[int, ...] = (0, 1)) -> Path:
            entries = (
                ((i, v * strides[0] + j * strides[1], *([v] if w else []), k), c * scale) for (i, j, k), c in table
            )
            return Path((x, y, w, z) if w else (x, y, z), tuple(entries), label)

        def matrix(rows: int, stride: int, start: int = 0) -> Span:
            return Span("w", w.span.offset + start, rows, stride)

        own = w.slot if path.has_weight else None
        if link.unrolled:
            y_slot, *strides = self.narrow_y(path.i_in2)
            paths = []
            for v in range(link.v):
                if link.mode == "uvw":
                    own, mixed = None, self.mixed("z", z, matrix(link.u, link.v * link.w, v * link.w), link.u, False)
                paths.append(made(x.slot, y_slot, own, (mixed if link.mode == "uvw" else z).slot, v, (*strides,)))
            return paths
        y = self.array("y", path.i_in2)
        if link.paired:
            x = self.spread("x_pairs", x, link.pairs, "first", "<" in link.mode)
            y = self.spread("y_pairs", y, link.pairs, "second", "<" in link.mode)
        if link.mode == "uvu":
            y = self.mixed("y", y, matrix(link.u, link.v), link.u, False) if own else self.summed("y", y, link.u)
        elif link.mode == "uvv":
            x = self.mixed("x", x, matrix(link.u, link.v), link.v, True) if own else self.summed("x", x, link.v)
        elif link.mode.endswith("w") and own:
            z = self.mixed("z", z, matrix(link.pairs, link.w), link.pairs, False)
        elif link.mode == "uuw":
            z = self.spread("z_repeated", z, link.u, "first")
        return [made(x.slot, y.slot, own if link.mode in ("uuu", "uvuv", "uvu<v") else None, z.slot)]

    def form(self) -> Form:
        paths = tuple(path for number in range(len(self.product.instructions)) for path in self.paths(number))
        if narrow := self.operands.get("y_narrow"):
            self.operands["y_narrow"] = Operand(narrow.name, narrow.index, narrow.segments, broadcast=True)
        definitions = tuple(Definition(name, tuple(terms)) for name, terms in self.terms.items())
        return partials(Form(tuple(self.operands.values()), paths, (), definitions), "z")


@memoized(FORMS_BYTES, lambda form: form.nbytes)
def forward_form(product: Product, indices: tuple[str, ...] = GRAPH_INDICES, source: Source = ARRAY) -> Form:
    """The partial by z, with x, y, w and z read by `indices`."""
    return _Builder(product, indices, source).form()


@memoized(FORMS_BYTES, lambda form: form.nbytes)
def backward_form(product: Product, wrt: tuple[str, ...], source: Source = ARRAY) -> Form:
    """The gradients by `wrt` of the convolution, given the cotangent dz."""
    return vjp(forward_form(product, GRAPH_INDICES, source), {"z": "dz"}, source.wanted(wrt))


def convolution(product: Product, wrt: tuple[str, ...], dtype: str, source: Source = ARRAY) -> Problem:
    """The gradients by `wrt`, or the forward pass if there are none."""
    form = (
        partial(backward_form, product, wrt, source) if wrt else partial(forward_form, product, GRAPH_INDICES, source)
    )
    return Problem(f"conv {wrt} {product.text} {source}", OWNERS, dtype, form)


def with_no_graph(product: Product, indices: tuple[str, ...], dtype: str, source: Source = ARRAY) -> Problem:
    return Problem(
        f"rows {indices} {product.text} {source}", (), dtype, partial(forward_form, product, indices, source)
    )

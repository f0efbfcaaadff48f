"""From irreps and instructions to Forms."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from functools import lru_cache, partial

from ._coefficients import coefficients
from ._instructions import Instruction
from ._irreps import Irreps
from .kernels.cache import Problem
from .kernels.form import EDGE, RECEIVER, SENDER, Form, Operand, Path, Segment, Slot, partials, vjp
from .kernels.lazy import lazy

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
    pickled: bytes = field(init=False, repr=False, compare=False)
    """The product as a constant, which torch.compile can guard by value."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pickled", pickle.dumps(self))
        _ = self.widths  # torch.compile reads it, and cannot trace a lazy attribute's first use.

    @lazy
    def text(self) -> str:
        """Determines the product, in every process."""
        return repr((self.in1, self.in2, self.out, list(map(tuple, self.instructions)), self.scales, self.interleaved))

    def __hash__(self) -> int:
        return hash(self.text)

    @lazy
    def weights(self) -> tuple[Segment, ...]:
        return tuple(Segment(self.in1[path.i_in1].mul, self.in2[path.i_in2].mul) for path in self.instructions)

    @lazy
    def widths(self) -> dict[str, tuple[int, str]]:
        """The width of each operand, and what users know it as."""
        return {
            "x": (self.in1.dim, "irreps_in1.dim"),
            "y": (self.in2.dim, "irreps_in2.dim"),
            "w": (sum(channels * components for channels, components in self.weights), "weight_numel"),
            "z": (self.out.dim, "irreps_out.dim"),
        }


@lru_cache(maxsize=256)
def forward_form(product: Product, indices: tuple[str, ...] = GRAPH_INDICES) -> Form:
    """The partial by z, with x, y, w and z read by `indices`."""

    def segments(irreps: Irreps) -> tuple[Segment, ...]:
        return tuple(Segment(term.mul, term.ir.dim) for term in irreps)

    operands = (
        Operand("x", indices[0], segments(product.in1), product.interleaved),
        Operand("y", indices[1], tuple(Segment(1, term.dim) for term in product.in2), broadcast=True),
        Operand("w", indices[2], product.weights),
        Operand("z", indices[3], segments(product.out), product.interleaved),
    )
    paths = []
    for number, (path, scale) in enumerate(zip(product.instructions, product.scales, strict=True)):
        first, second, result = product.in1[path.i_in1], product.in2[path.i_in2], product.out[path.i_out]
        slots = Slot("x", path.i_in1), Slot("y", path.i_in2), Slot("w", number), Slot("z", path.i_out)
        for v in range(second.mul if first.mul and scale else 0):
            start, stride = (v * second.ir.dim, 1) if product.interleaved else (v, second.mul)
            table = coefficients(first.ir.l, second.ir.l, result.ir.l)
            entries = tuple(((i, start + j * stride, v, k), value * scale) for (i, j, k), value in table)
            paths.append(Path(slots, entries, f"path {number}: {first} x {second} -> {result}"))
    return partials(Form(operands, tuple(paths), ()), "z")


@lru_cache(maxsize=256)
def backward_form(product: Product, wrt: tuple[str, ...]) -> Form:
    """The gradients by `wrt` of the convolution, given the cotangent dz."""
    return vjp(forward_form(product), {"z": "dz"}, wrt)


def convolution(product: Product, wrt: tuple[str, ...], itemsize: int) -> Problem:
    """The gradients by `wrt`, or the forward pass if there are none."""
    form = partial(backward_form, product, wrt) if wrt else partial(forward_form, product)
    return Problem(f"conv {wrt} {product.text}", OWNERS, itemsize, form)


def with_no_graph(product: Product, indices: tuple[str, ...], itemsize: int) -> Problem:
    return Problem(f"rows {indices} {product.text}", (), itemsize, partial(forward_form, product, indices))

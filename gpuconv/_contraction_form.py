"""From a symmetric contraction's basis to Forms: nodes play the part of edges, and x is a repeated factor."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

from ._contraction_basis import Block
from .kernels.definitions import Definition, Span, Spread
from .kernels.form import EDGE, Coefficient, Form, Operand, Path, Segment, Slot, partials, vjp
from .kernels.lazy import lazy

SPECIES = "species"


@dataclass(frozen=True)
class Polynomial:
    """A checked contraction. `inputs` and `outputs` are the irreps' dimensions."""

    channels: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: tuple[Block, ...]
    pickled: bytes = field(init=False, repr=False, compare=False)
    """The polynomial as a constant, which torch.compile can guard by value."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pickled", pickle.dumps(self))

    @lazy
    def digest(self) -> str:
        """Determines the polynomial, in every process."""
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)


@lru_cache(maxsize=64)
def contraction_form(polynomial: Polynomial, joined: bool, wrt: tuple[str, ...]) -> Form:
    """The gradients by `wrt` given dz, or the forward pass if there are none.

    The weights are the operand w if they are `joined`, and otherwise w0, w1, ..., one for each block.
    """
    if wrt:
        return vjp(contraction_form(polynomial, joined, ()), {"z": "dz"}, wrt)
    channels, inputs, outputs, blocks = polynomial.channels, polynomial.inputs, polynomial.outputs, polynomial.blocks

    def operand(name: str, index: str, lengths: list[int], interleaved: bool = False) -> Operand:
        return Operand(name, index, tuple(Segment(channels, length) for length in lengths), interleaved)

    def planar(given: Operand, dims: tuple[int, ...], spans: list[Span]) -> tuple[Operand, Definition]:
        """Every pass uses these rows again, so it pays to put neighbouring channels side by side first."""
        own = operand(f"{given.name}_planar", EDGE, list(dims))
        parts = zip(own.offsets, spans, dims, strict=False)
        terms = (Spread((Span(own.name, offset, channels, 1, channels), span), dim) for offset, span, dim in parts)
        return own, Definition(own.name, tuple(terms))

    x, z = operand("x", EDGE, [sum(inputs)], True), operand("z", EDGE, list(outputs), True)
    own_x, of_x = planar(x, inputs, [Span("x", at, channels, sum(inputs)) for at in accumulate(inputs, initial=0)])
    own_z, of_z = planar(z, outputs, [Span("z", at, channels, n) for at, n in zip(z.offsets, outputs, strict=False)])
    if joined:
        weights = [operand("w", SPECIES, [block.paths for block in blocks])]
    else:
        weights = [operand(f"w{at}", SPECIES, [block.paths]) for at, block in enumerate(blocks)]

    places = [(segment, component) for segment, dim in enumerate(inputs) for component in range(dim)]
    paths = []
    for at, block in enumerate(blocks):
        tables: dict[tuple[int, ...], list[Coefficient]] = {}
        for (*factors, path, result), value in block.entries():
            segments, components = zip(*(places[factor] for factor in factors), strict=True)
            tables.setdefault(segments, []).append(((*components, path, result), value))
        last = Slot("w", at) if joined else Slot(f"w{at}", 0), Slot(own_z.name, block.output)
        for segments, table in sorted(tables.items()):
            label = f"inputs {', '.join(map(str, segments))} -> output {block.output}"
            paths.append(Path((*(Slot(own_x.name, segment) for segment in segments), *last), tuple(table), label))
    return partials(Form((x, *weights, z, own_x, own_z), tuple(paths), (), (of_x, of_z)), "z")

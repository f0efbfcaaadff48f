"""From a symmetric contraction's basis to Forms: nodes play the part of edges, and x is a repeated factor."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass, field, replace

from ..kernels.form.form import EDGE, Coefficient, Form, Operand, Path, Segment, Slot, partials, vjp
from ..kernels.form.terms import Definition, Span, Spread
from ..kernels.lazy import lazy
from ..kernels.memo import FORMS_BYTES, memoized
from .basis import Block

SPECIES = "species"
NODE = "node"
"""Numbers the nodes. No operand is read by it: it lets each node have a warp, where species would give too few."""
OWNERS = (SPECIES, NODE)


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


@memoized(FORMS_BYTES, lambda form: form.nbytes)
def contraction_form(polynomial: Polynomial, joined: bool, wrt: tuple[str, ...]) -> Form:
    """The gradients by `wrt` given dz, or the forward pass if there are none.

    The weights are the operand w if they are `joined`, and otherwise w0, w1, ..., one for each block.
    """
    if wrt:
        return vjp(contraction_form(polynomial, joined, ()), {"z": "dz"}, wrt)
    channels, inputs, outputs, blocks = polynomial.channels, polynomial.inputs, polynomial.outputs, polynomial.blocks

    def operand(name: str, index: str, lengths: list[int], interleaved: bool = False) -> Operand:
        return Operand(name, index, tuple(Segment(channels, length) for length in lengths), interleaved)

    x, z = operand("x", EDGE, [sum(inputs)], True), operand("z", EDGE, list(outputs), True)
    (own_x, of_x), (own_z, of_z) = _planar(x), _planar(z)
    if joined:
        weights = [operand("w", SPECIES, [block.paths for block in blocks])]
    else:
        weights = [operand(f"w{at}", SPECIES, [block.paths]) for at, block in enumerate(blocks)]

    irrep_of = [number for number, dim in enumerate(inputs) for _ in range(dim)]
    paths = []
    for at, block in enumerate(blocks):
        # A path for each choice of input irreps is small enough for a pass, so the schedule seldom has to cut one.
        tables: dict[tuple[int, ...], list[Coefficient]] = {}
        for key, value in block.entries():
            tables.setdefault(tuple(irrep_of[factor] for factor in key[:-2]), []).append((tuple(key), value))
        weight = Slot("w", at) if joined else Slot(f"w{at}", 0)
        slots = (*[Slot(own_x.name, 0)] * block.order, weight, Slot(own_z.name, block.output))
        for irreps, table in sorted(tables.items()):
            paths.append(Path(slots, tuple(table), f"inputs {', '.join(map(str, irreps))} -> output {block.output}"))
    return partials(Form((x, *weights, z, own_x, own_z), tuple(paths), (), (of_x, of_z)), "z")


def _planar(given: Operand) -> tuple[Operand, Definition]:
    """A copy with neighbouring channels side by side, which pays because every pass uses the rows again."""
    own = replace(given, name=f"{given.name}_planar", interleaved=False)
    terms = (
        Spread((Span(own.name, offset, channels, 1, channels), Span(given.name, offset, channels, dim)), dim)
        for offset, (channels, dim) in zip(given.offsets, given.segments, strict=False)
    )
    return own, Definition(own.name, tuple(terms))

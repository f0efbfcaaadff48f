"""Instructions: which irreps meet on each path, how their channels are connected, and how the path is normalised."""

from __future__ import annotations

import math
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ._arguments import choice, flag, integer, real
from ._irreps import Irreps

MODES = ("uvw", "uvu", "uvv", "uuw", "uuu", "uvuv", "uvu<v", "u<vw")

UNROLLED = 4
"""Up to this multiplicity of the second input, "uvu" and "uvw" have code for each of its channels."""

MAX_PATHS = 4096
MAX_SIZE = 50_000
"""Most terms, the sum of (2 l1 + 1) * (2 l2 + 1) over the copies of paths' code. Generated code grows with it."""
MAX_WIDTH = 1 << 28

_FIELDS = "(i_in1, i_in2, i_out, mode, has_weight) and an optional path weight"


class Instruction(NamedTuple):
    """A path, as given to e3nn. Its scale grows with the square root of `path_weight`, and takes its sign."""

    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float


class Connection(NamedTuple):
    """A mode with its multiplicities: of the first input, of the second, and of the output."""

    mode: str
    u: int
    v: int
    w: int

    @property
    def pairs(self) -> int:
        """How many pairs (u, v) of channels meet."""
        return self.u if "uu" in self.mode else self.u * (self.u - 1) // 2 if "<" in self.mode else self.u * self.v

    @property
    def weights(self) -> int:
        return self.pairs * self.w if self.mode.endswith("w") else self.pairs

    @property
    def inflow(self) -> int:
        """How many products are summed into each output."""
        return self.pairs if self.mode.endswith("w") else {"uvu": self.v, "uvv": self.u}.get(self.mode, 1)

    @property
    def unrolled(self) -> bool:
        return self.mode in ("uvu", "uvw") and self.v <= UNROLLED

    @property
    def copies(self) -> int:
        """How many times the path's code is generated."""
        return self.v if self.unrolled else 1

    @property
    def paired(self) -> bool:
        """Whether the kernel has a channel for each pair."""
        return self.mode in ("uvuv", "uvu<v", "u<vw") or (self.mode == "uvw" and not self.unrolled)

    def fault(self, weighted: bool) -> str | None:
        """What was expected, if the mode does not allow these multiplicities."""
        if ("uu" in self.mode or "<" in self.mode) and self.u != self.v:
            return "inputs of equal multiplicity"
        if self.mode in ("uvw", "u<vw") and not weighted:
            return "has_weight to be True"
        kept = {"uvu": self.u, "uvv": self.v, "uuw": self.w if weighted else 1, "uvw": self.w, "u<vw": self.w}
        right = kept.get(self.mode, self.pairs)
        return None if self.w == right else f"multiplicity {right}"


def connection(path: Instruction, in1: Irreps, in2: Irreps, out: Irreps) -> Connection:
    return Connection(path.connection_mode, in1[path.i_in1].mul, in2[path.i_in2].mul, out[path.i_out].mul)


def parse_instructions(instructions: Any, in1: Irreps, in2: Irreps, out: Irreps) -> tuple[Instruction, ...]:
    if isinstance(instructions, str) or not isinstance(instructions, Iterable):
        raise TypeError(f"instructions is {reprlib.repr(instructions)}; expected a list of {_FIELDS}")
    given = list(islice(instructions, MAX_PATHS + 1))
    if len(given) > MAX_PATHS:
        raise ValueError(f"instructions has more than {MAX_PATHS} paths; expected at most {MAX_PATHS}")
    parsed = tuple(_parse(f"instructions[{n}]", fields, in1, in2, out) for n, fields in enumerate(given))
    count = size = paired = 0
    for path in parsed:
        link, dims = connection(path, in1, in2, out), (in1[path.i_in1].ir.dim, in2[path.i_in2].ir.dim)
        count, size = count + link.copies, size + link.copies * dims[0] * dims[1]
        paired += link.paired * link.pairs * (sum(dims) + out[path.i_out].ir.dim)
    for found, most, what in (
        (count, MAX_PATHS, f"paths, counting 'uvu' and 'uvw' mul2 times where that is at most {UNROLLED}"),
        (size, MAX_SIZE, "terms, counting (2 l1 + 1) * (2 l2 + 1) for each path"),
        (paired, MAX_WIDTH, "numbers in its pairs of channels"),
    ):
        if found > most:
            raise ValueError(f"instructions has {found} {what}; expected at most {most}")
    return parsed


def _parse(name: str, fields: Any, in1: Irreps, in2: Irreps, out: Irreps) -> Instruction:
    if hasattr(fields, "path_shape"):
        raise ValueError(
            f"{name} comes from an e3nn module, so its path weight is already normalised; "
            f"expected {_FIELDS}. Use TensorProduct.from_e3nn(module)"
        )
    if isinstance(fields, str) or not isinstance(fields, Sequence) or len(fields) not in (5, 6):
        raise ValueError(f"{name} is {reprlib.repr(fields)}; expected {_FIELDS}")
    positions = []
    for value, side, irreps in zip(fields, ("in1", "in2", "out"), (in1, in2, out), strict=False):
        if not irreps:
            raise ValueError(f"{name} has i_{side} = {value!r}; expected no path, as irreps_{side} is empty")
        positions.append(integer(f"i_{side} of {name}", value, 0, len(irreps) - 1))
    mode = choice(f"the connection mode of {name}", fields[3], MODES)
    weighted = flag(f"has_weight of {name}", fields[4])
    first, second, result = in1[positions[0]], in2[positions[1]], out[positions[2]]
    if result.ir not in first.ir.products(second.ir):
        raise ValueError(
            f"{name} takes {first.ir} x {second.ir} to {result.ir}; expected one of {first.ir.products(second.ir)}"
        )
    if expected := Connection(mode, first.mul, second.mul, result.mul).fault(weighted):
        how = f"{'' if weighted else 'un'}weighted {mode!r}"
        raise ValueError(f"{name} takes {first} x {second} to {result} by {how}; expected {expected}")
    weight = real(f"the path weight of {name}", fields[5]) if len(fields) == 6 else 1.0
    return Instruction(positions[0], positions[1], positions[2], mode, weighted, weight)


def parse_variances(name: str, variances: Any, irreps: Irreps) -> tuple[float, ...]:
    if variances is None:
        return (1.0,) * len(irreps)
    values = variances.tolist() if hasattr(variances, "tolist") else variances
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != len(irreps):
        raise ValueError(f"{name} is {reprlib.repr(values)}; expected one number for each term of {irreps}")
    parsed = tuple(real(f"{name}[{n}]", value) for n, value in enumerate(values))
    if min(parsed, default=0) < 0:
        raise ValueError(f"{name} holds {min(parsed)}; expected no negative variance")
    return parsed


def path_scales(
    instructions: Sequence[Instruction],
    irreps: Sequence[Irreps],
    variances: Sequence[Sequence[float]],
    irrep_normalization: str,
    path_normalization: str,
) -> tuple[float, ...]:
    """The factor on each path's unit-norm coefficients, by e3nn's rules."""
    in1, in2, out = irreps
    inflow = [variances[0][p.i_in1] * variances[1][p.i_in2] * connection(p, *irreps).inflow for p in instructions]
    by_output = defaultdict(list)
    for path, variance in zip(instructions, inflow, strict=True):
        by_output[path.i_out].append(variance)
    scales = []
    for number, (path, own) in enumerate(zip(instructions, inflow, strict=True)):
        shared = by_output[path.i_out]
        above = {
            "component": out[path.i_out].ir.dim,
            "norm": in1[path.i_in1].ir.dim * in2[path.i_in2].ir.dim,
            "none": 1,
        }
        below = {"element": sum(shared), "path": own * len(shared), "none": 1}
        square = above[irrep_normalization] / (below[path_normalization] or 1) * variances[2][path.i_out]
        scale = math.sqrt(square * abs(path.path_weight))
        if not scale <= 1e30:
            raise ValueError(f"instructions[{number}] has scale {scale} with these variances; expected at most 1e30")
        scales.append(math.copysign(scale, path.path_weight))
    return tuple(scales)

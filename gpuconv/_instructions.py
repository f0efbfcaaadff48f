"""Instructions: which irreps meet on each path, and how each path is normalised."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ._arguments import choice, flag, integer
from ._irreps import Irreps

MAX_PATHS = 4096
MAX_SIZE = 50_000
"""Most terms, the sum over paths of mul2 * (2 l1 + 1) * (2 l2 + 1). Generated code grows with it."""

_MODES = ("uvw", "uvu", "uvv", "uuw", "uuu", "uvuv", "uvu<v", "u<vw")
_FIELDS = "(i_in1, i_in2, i_out, 'uvu', True) and an optional path weight"


class Instruction(NamedTuple):
    """A path, as given to e3nn. Its scale grows with the square root of `path_weight`, and takes its sign."""

    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float


def parse_instructions(instructions: Any, in1: Irreps, in2: Irreps, out: Irreps) -> tuple[Instruction, ...]:
    if isinstance(instructions, str) or not isinstance(instructions, Iterable):
        raise TypeError(f"instructions is {reprlib.repr(instructions)}; expected a list of {_FIELDS}")
    given = list(islice(instructions, MAX_PATHS + 1))
    if len(given) > MAX_PATHS:
        raise ValueError(f"instructions has more than {MAX_PATHS} paths; expected at most {MAX_PATHS}")
    parsed = tuple(_parse(f"instructions[{n}]", fields, in1, in2, out) for n, fields in enumerate(given))
    if (count := sum(in2[path.i_in2].mul for path in parsed)) > MAX_PATHS:
        raise ValueError(f"instructions has {count} paths, counting each mul2 times; expected at most {MAX_PATHS}")
    size = sum(in1[path.i_in1].ir.dim * in2[path.i_in2].dim for path in parsed)
    if size > MAX_SIZE:
        raise ValueError(
            f"instructions has {size} terms, counting mul2 * (2 l1 + 1) * (2 l2 + 1) for each path; "
            f"expected at most {MAX_SIZE}"
        )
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
    mode = choice(f"the connection mode of {name}", fields[3], _MODES)
    weighted = flag(f"has_weight of {name}", fields[4])
    if mode != "uvu" or not weighted:
        raise NotImplementedError(f"{name} has ({mode!r}, {weighted}); expected ('uvu', True), the only kind supported")
    first, second, result = in1[positions[0]], in2[positions[1]], out[positions[2]]
    if result.ir not in first.ir.products(second.ir):
        raise ValueError(
            f"{name} takes {first.ir} x {second.ir} to {result.ir}; expected one of {first.ir.products(second.ir)}"
        )
    if result.mul != first.mul:
        raise ValueError(f"{name} takes {first} to {result}; expected multiplicity {first.mul}, as 'uvu' keeps it")
    weight = _finite(f"the path weight of {name}", fields[5]) if len(fields) == 6 else 1.0
    return Instruction(positions[0], positions[1], positions[2], mode, weighted, weight)


def _finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(float(value)) <= 1e30:
        raise ValueError(f"{name} is {reprlib.repr(value)}; expected a number of magnitude at most 1e30")
    return float(value)


def parse_variances(name: str, variances: Any, irreps: Irreps) -> tuple[float, ...]:
    if variances is None:
        return (1.0,) * len(irreps)
    values = variances.tolist() if hasattr(variances, "tolist") else variances
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != len(irreps):
        raise ValueError(f"{name} is {reprlib.repr(values)}; expected one number for each term of {irreps}")
    parsed = tuple(_finite(f"{name}[{n}]", value) for n, value in enumerate(values))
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
    inflow = [variances[0][p.i_in1] * variances[1][p.i_in2] * in2[p.i_in2].mul for p in instructions]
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

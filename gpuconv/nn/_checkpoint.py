"""Writes and reads the Clebsch-Gordan tables that an e3nn TensorProduct keeps in its state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._instructions import Instruction
from .._irreps.coefficients import coefficients
from .._product.tensor_product import TensorProduct
from ..interop import type_name

Degrees = tuple[int, int, int]

# Tables are compared no more finely than this, as a float64 checkpoint may have been built in float32.
_LEAST_ROUNDING = 1e-6


class Tables(NamedTuple):
    """Says which tables e3nn's generated code would hold, given its three flags for generating code.

    Paths with no table use a closed formula in e3nn, whose sign agrees with gpuconv's coefficients.
    """

    left_right: bool
    right: bool
    specialized: bool

    def keys_of(self, tp: TensorProduct, path: Instruction) -> list[str]:
        """The state-dict keys of the tables that a path reads."""
        if 0 in path_shape(tp, path):
            return []
        triple, mode = degrees(tp, path), path.connection_mode
        formula = (
            self.specialized and 0 in triple and (mode in ("uvw", "uvv", "uuu") or (mode == "uvu" and path.has_weight))
        )
        forward_only = (mode == "uuw" and path.has_weight and 0 in triple) or (mode == "uuu" and triple == (1, 1, 1))
        readers = {
            "left_right": self.left_right and not (formula or (self.specialized and forward_only)),
            "right": self.right and not (formula and (path.has_weight or mode == "uuu")),
        }
        return ["_compiled_main_{}._w3j_{}_{}_{}".format(name, *triple) for name, reads in readers.items() if reads]

    def coefficients(self, tp: TensorProduct) -> dict[str, Degrees]:
        return {key: degrees(tp, path) for path in tp.instructions for key in self.keys_of(tp, path)}

    def pairs(self, tp: TensorProduct) -> dict[str, Tensor]:
        """By state-dict key, the indices of the pairs of channels u < v, for the modes that take only those."""
        paths = [path for path in tp.instructions if "<" in path.connection_mode and 0 not in path_shape(tp, path)]
        counts = [tp.irreps_in1[path.i_in1].mul for path in paths if self.left_right]
        return {
            f"_compiled_main_left_right._triu_indices_{n}": torch.triu_indices(n, n, 1, device="cpu") for n in counts
        }


def degrees(tp: TensorProduct, path: Instruction) -> Degrees:
    return tp.irreps_in1[path.i_in1].ir.l, tp.irreps_in2[path.i_in2].ir.l, tp.irreps_out[path.i_out].ir.l


def path_shape(tp: TensorProduct, path: Instruction) -> tuple[int, ...]:
    u, v, w = tp.irreps_in1[path.i_in1].mul, tp.irreps_in2[path.i_in2].mul, tp.irreps_out[path.i_out].mul
    pairs = u * (v - 1) // 2
    shapes = {"uvw": (u, v, w), "uuw": (u, w), "uuu": (u,), "uvu<v": (pairs,), "u<vw": (pairs, w)}
    return shapes.get(path.connection_mode, (u, v))


def table(triple: Degrees) -> Tensor:
    dense = torch.zeros([2 * degree + 1 for degree in triple], dtype=torch.float64, device="cpu")
    for position, value in coefficients(*triple):
        dense[position] = value
    return dense


def factor(key: str, stored: Any, triple: Degrees) -> float:
    """The ratio of a stored table to gpuconv's. Within the table's rounding of 1 or -1, it is exactly that."""
    ours = table(triple)
    if not isinstance(stored, Tensor) or not stored.is_floating_point() or stored.is_meta:
        came = f"{stored.dtype} on {stored.device}" if isinstance(stored, Tensor) else f"a {type_name(stored)}"
        raise ValueError(f"{key} is {came}; expected a floating-point tensor with values")
    if stored.shape != ours.shape:
        raise ValueError(f"{key} has shape {tuple(stored.shape)}; expected {tuple(ours.shape)}")
    theirs, rounding = stored.detach().to(ours), max(_LEAST_ROUNDING, torch.finfo(stored.dtype).eps)
    ratio = float((theirs * ours).sum())
    if not (residual := float((theirs - ratio * ours).norm())) <= rounding * abs(ratio):
        raise ValueError(
            f"{key} is {residual:.1e} from every multiple of the Clebsch-Gordan coefficients; "
            f"expected at most {rounding * abs(ratio):.1e}: is the checkpoint damaged?"
        )
    return float(round(ratio)) if abs(abs(ratio) - 1) <= rounding else ratio


def path_factors(tables: Tables, tp: TensorProduct, factors: Mapping[Degrees, float]) -> list[float]:
    return [factors.get(degrees(tp, path), 1.0) if tables.keys_of(tp, path) else 1.0 for path in tp.instructions]

"""Plain torch in place of e3nn's linear maps on nodes, which take most of the time once the convolution is fast.

e3nn's generated code slices its inputs path by path, and the gradient of each slice is as large as the whole input.
Under TorchScript it also computes gradients by the weights that forces do not need.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..interop.torch.tensors import concrete
from .call import current
from .swap import Role, is_a, swap

Blocks = list[tuple[int, int]]
"""The multiplicity and dimension of each run of equal irreps."""

# Each species costs a few launches, so with more than this a GPU is left to run e3nn's dense product.
_MOST_SPECIES_OFF_THE_CPU = 8


class _Mixing(Role):
    """Mixes the channels of equal irreps, with one matrix product for each pair of runs."""

    weight: Tensor
    _gpuconv_inputs: Blocks
    _gpuconv_outputs: Blocks
    _gpuconv_paths: list[tuple[tuple[int, ...], float]]
    """The shape and scale of each path's weights."""
    _gpuconv_grids: list[list[tuple[int, list[list[int]]]]]
    """For each output run, the input runs that reach it, each with its paths by input and then output."""

    def _weights(self) -> list[Tensor]:
        flat = self.weight.split([math.prod(shape) for shape, _ in self._gpuconv_paths])  # type: ignore[no-untyped-call]
        return [weights.view(shape) for weights, (shape, _) in zip(flat, self._gpuconv_paths, strict=True)]

    def _mixed(self, x: Tensor, matrices: Sequence[Tensor], counts: list[int] | None = None) -> Tensor:
        """With `counts`, the rows of x are in groups of those sizes, and matrices are (inputs, groups, outputs)."""
        rows = x.shape[0]
        parts = x.split([mul * dim for mul, dim in self._gpuconv_inputs], 1)  # type: ignore[no-untyped-call]
        results = []
        for (mul, dim), sources in zip(self._gpuconv_outputs, self._gpuconv_grids, strict=True):
            total = None
            for source, grid in sources:
                scaled = [[matrices[path] * self._gpuconv_paths[path][1] for path in row] for row in grid]
                matrix = _joined([_joined(row, -1) for row in scaled], 0)
                part = parts[source].unflatten(1, (-1, dim)).transpose(1, 2).flatten(0, 1)
                if counts is None:
                    mixed = part @ matrix
                else:
                    groups = zip(part.split([count * dim for count in counts]), matrix.unbind(1), strict=True)
                    mixed = _joined([group @ weights for group, weights in groups], 0)
                total = mixed if total is None else total + mixed
            if total is None:
                results.append(x.new_zeros(rows, mul * dim))
            else:
                results.append(total.view(rows, dim, mul).transpose(1, 2).flatten(1))
        return _joined(results, 1)


class Linear(_Mixing):
    NAME = "linear"

    def forward(self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        if weight is not None or bias is not None or features.ndim != 2:
            return super().forward(features, weight, bias)
        return self._mixed(features, self._weights())


class SpeciesLinear(_Mixing):
    """A fully connected product with scalars that are the same for all atoms of a species."""

    NAME = "species linear"

    def forward(self, x: Tensor, y: Tensor, weight: Tensor | None = None) -> Any:
        plain = weight is None and x.ndim == y.ndim == 2 and concrete(y) and 0 < len(x) == len(y)
        found = _species(y) if plain and y.shape[1] == self._gpuconv_paths[0][0][1] else None
        if found is None:
            return super().forward(x, y, weight)
        order, counts, distinct = found
        weights = self._weights()
        if not distinct.requires_grad:
            used = distinct.any(0).nonzero()[:, 0]
            distinct, weights = distinct[:, used], [path.index_select(1, used) for path in weights]
        matrices = [distinct.expand(len(path), -1, -1).bmm(path) for path in weights]
        if len(counts) == 1:
            return self._mixed(x, matrices, counts)
        return self._mixed(x.index_select(0, order), matrices, counts).index_select(0, order.argsort())


def _species(y: Tensor) -> tuple[Tensor, list[int], Tensor] | None:
    """If y depends on the species alone: the order that sorts rows by species, and each species' count and row of y."""
    call = current()
    if call is not None and call.species is not None:
        labels = call.species[0].reshape(-1)[: len(y)]
    elif y.requires_grad or unpack_dual(y).tangent is not None:  # type: ignore[no-untyped-call]
        # Each row of y needs its own derivative, so equal rows cannot be merged.
        return None
    else:
        labels = y.argmax(1)
    if len(labels) != len(y) or not concrete(labels):
        return None
    order = labels.argsort(stable=True)
    _, places, counts = labels.unique(return_inverse=True, return_counts=True)  # type: ignore[no-untyped-call]
    distinct = y[order[counts.cumsum(0) - counts]]
    if (len(counts) > _MOST_SPECIES_OFF_THE_CPU and y.device.type != "cpu") or not torch.equal(distinct[places], y):
        return None
    return order, counts.tolist(), distinct


class Harmonics(Role):
    """Computes as e3nn does. It is here because e3nn 0.6's holds a TorchScript function, which cannot be pickled."""

    NAME = "harmonics"
    irreps_out: Any
    normalize: bool

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"sph_func": None}  # type: ignore[no-any-return,no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.sph_func = self._plain(self.irreps_out, self.normalize).sph_func


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _runs(irreps: Any) -> list[list[int]]:
    """The positions in each run of neighbouring equal irreps."""
    return [list(run) for _, run in groupby(range(len(irreps)), lambda at: irreps[at].ir)]


def _mix(module: Any, role: type[_Mixing], irreps_in: Any, paths: dict[tuple[int, int], Any]) -> str | None:
    """`paths` has a shape and a scale for each pair of an input and an output, in the order of the weights."""
    if not module.internal_weights or module.weight.ndim != 1 or not module.weight.numel():
        return "it does not hold one vector of weights"
    if len(paths) != len(module.instructions) or any(0 in shape for shape, _ in paths.values()):
        return "it has empty or repeated paths"
    numbers, inputs, outputs = {pair: at for at, pair in enumerate(paths)}, _runs(irreps_in), _runs(module.irreps_out)
    grids: list[list[tuple[int, list[list[int]]]]] = [[] for _ in outputs]
    for sources, targets in zip(grids, outputs, strict=True):
        for source, run in enumerate(inputs):
            present = [(i, k) in numbers for i in run for k in targets]
            if all(present):
                sources.append((source, [[numbers[i, k] for k in targets] for i in run]))
            elif any(present):
                return "it connects only some of its equal irreps"
    mixing = swap(module, role)
    mixing._gpuconv_inputs, mixing._gpuconv_outputs = (
        [(sum(irreps[at].mul for at in run), irreps[run[0]].ir.dim) for run in runs]
        for irreps, runs in ((irreps_in, inputs), (module.irreps_out, outputs))
    )
    mixing._gpuconv_paths, mixing._gpuconv_grids = list(paths.values()), grids
    return None


def replace_linear(module: Any) -> str | None:
    """Returns the reason, if the module is left as it is."""
    if module.bias.numel():
        return "it has biases"
    paths = {(p.i_in, p.i_out): (tuple(p.path_shape), float(p.path_weight)) for p in module.instructions}
    return _mix(module, Linear, module.irreps_in, paths)


def is_self_connection(module: Any) -> bool:
    return is_a(module, "e3nn", "FullyConnectedTensorProduct") and [entry.ir.l for entry in module.irreps_in2] == [0]


def replace_self_connection(module: Any) -> str | None:
    """Returns the reason, if the module is left as it is."""
    if any("_w3j" in name for name, _ in module.named_buffers()):
        return "a checkpoint may change its coefficients"
    paths = {
        (p.i_in1, p.i_out): (tuple(p.path_shape), p.path_weight / math.sqrt(module.irreps_out[p.i_out].ir.dim))
        for p in module.instructions
    }
    return _mix(module, SpeciesLinear, module.irreps_in1, paths)

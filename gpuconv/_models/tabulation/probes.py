"""Runs a live radial network, and the embedding before it, on lengths of our own.

Running it is the only sure way to see that it has changed: a copy or a hash would miss closures, globals and caches.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ..._radial.fitting import Reals
from ...interop.torch import private
from ...interop.torch.tensors import to_host, undifferentiated
from .. import layers
from ..call import Embedded, Embedding, during
from ..swap import as_plain
from .survey import Pair, Sample

# Cotangents of very different sizes expose a backward pass that clips or normalises. Powers of two add no rounding.
_GAINS = np.array([2.0**-16, 1.0, 2.0**16])
# A row may round differently in another place, and the terms of a polynomial cutoff are tens of times their sum.
_EMBEDDING_ROUNDINGS = 256


def same_embedding(embedded: Embedded, again: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Whether every edge has the features and the factor that `LiveNetwork.embed_again` gave it."""
    parts = [undifferentiated(one).detach() for one in (embedded.features, embedded.factor) if one is not None]
    pairs = zip(parts, again, strict=True)
    return all((one - other).abs_().max() <= allowed for one, (other, allowed) in pairs)


@cache
def direction(width: int) -> Reals:
    """A probe sums the weights with these factors. That shows a change in any, and saves the last layer's work."""
    random = np.random.default_rng(0)
    factors: Reals = random.choice([-1, 1], width) * random.integers(128, 256, width) / 256
    return factors


class Inputs(NamedTuple):
    lengths: Tensor
    features: Tensor
    factor: Tensor | None
    gains: Tensor
    ends: Tensor | None
    """The (2, n) species, if the network sees them."""


class LiveNetwork:
    """A network and its embedding, during one call. `lengths` are the call's, and give the dtype and the device."""

    def __init__(self, network: Module, embedding: Embedding, lengths: Tensor | None = None) -> None:
        self.network, self.embedding = network, embedding
        self.pair: Pair = None
        """The pair of species that lengths are of, where none is given with them."""
        self.modules = _with_children([*embedding.modules, network])
        self.node_modules = _with_children(embedding.nodes.modules if embedding.nodes else ())
        self._node_rows: list[Tensor] = []
        groups = [group for one in self.node_modules + self.modules for group in (one._parameters, one._buffers)]
        self.tensors = [one for group in groups for _, one in group.items() if one is not None]
        self.like = next(one for one in self.tensors if one.is_floating_point()) if lengths is None else lengths
        self.differentiated = torch.is_grad_enabled()
        """Whether the caller has autograd on."""
        self.reaches_outside = False
        """Whether a probe depended on a tensor that is being differentiated, and that the modules do not hold."""

    def of(self, pair: Pair) -> LiveNetwork:
        """The network as a function of the length alone, with that pair's cutoff."""
        if pair is None:
            return self
        one = copy.copy(self)
        one.pair, pairs = pair, self.embedding.pairs
        if pairs is not None and pairs.cutoffs is not None:
            one.embedding = self.embedding._replace(cutoff=float(pairs.cutoffs[pair]))
        return one

    def embed(self, lengths: Reals, sampled: Sample | None = None, pairs: NDArray[Any] | None = None) -> Inputs:
        """The rows of `sampled` come last, with the values that the model gave them. `pairs` are those of all rows."""
        every = lengths if sampled is None else np.concatenate([lengths, sampled.lengths])
        leaf = torch.tensor(every, dtype=self.like.dtype, device=self.like.device, requires_grad=True)
        ends = self.ends(leaf, pairs)
        features, factor = self._embedded(leaf, ends)
        if sampled is not None:
            features = _ending_in(features, sampled.features)
            factor = None if factor is None or sampled.factor is None else _ending_in(factor, sampled.factor)
        # Under autocast the large gains would overflow.
        gains = np.ones(len(every)) if self._autocasts() else _GAINS[np.arange(len(every)) % len(_GAINS)]
        return Inputs(leaf, features, factor, leaf.new_tensor(gains), ends)

    def ends(self, lengths: Tensor, pairs: NDArray[Any] | Tensor | None = None) -> Tensor | None:
        """The species of some pairs, which by default are all `self.pair`."""
        if self.embedding.pairs is None:
            return None
        numbers = torch.as_tensor(np.full(len(lengths), self.pair) if pairs is None else pairs, device=lengths.device)
        species = len(self.embedding.pairs.standing_for)
        return torch.stack([numbers // species, numbers % species])

    def _embedded(self, lengths: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor | None]:
        embedding, keywords = self.embedding, {} if ends is None else {"ends": ends}
        result: tuple[Tensor, Tensor | None] = during(None, embedding.evaluate, lengths, *embedding.modules, **keywords)
        return result

    def node_rows(self) -> list[Tensor]:
        """The NodeInputs of each species, if there are any. They stay in the model's dtype, even for a fit."""
        nodes, pairs = self.embedding.nodes, self.embedding.pairs
        if nodes is not None and pairs is not None and not self._node_rows:
            uncast = torch.autocast(self.like.device.type, enabled=False)
            with private.no_transforms(), torch.inference_mode(False), torch.no_grad(), uncast:
                one_hot = torch.eye(len(pairs.standing_for), dtype=self.like.dtype, device=self.like.device)
                self._node_rows += during(None, nodes.evaluate, one_hot, *nodes.modules)
        return self._node_rows

    def _gathered(self, ends: Tensor | None) -> layers.Gathered:
        if ends is None or not self.node_rows():
            return ()
        present, places = torch.unique(ends, return_inverse=True)
        return [(rows[present], index) for rows, index in zip(self.node_rows(), places, strict=True)]

    def probe(self, inputs: Inputs) -> Reals:
        """(lengths, 2): the sum of the weights along `direction`, and its slope by the model's own autograd."""
        sums = self._sums(inputs.features, inputs.factor, inputs.ends)
        found = np.zeros((len(sums), 2))
        found[:, 0] = sums.numpy(force=True)
        self.reaches_outside |= unpack_dual(sums).tangent is not None  # type: ignore[no-untyped-call]
        self.reaches_outside |= self.differentiated and reaches_outside(sums, [inputs.lengths, *self.tensors])
        if sums.requires_grad:
            (slopes,) = torch.autograd.grad(sums, inputs.lengths, inputs.gains, retain_graph=True, allow_unused=True)
            found[:, 1] = 0 if slopes is None else (slopes / inputs.gains).numpy(force=True)
        return found

    def values(self, lengths: Reals, ends: Tensor | None = None) -> Reals:
        """The first column of `probe`, for a caller that has autograd off."""
        rows = torch.tensor(lengths, dtype=self.like.dtype, device=self.like.device)
        ends = self.ends(rows) if ends is None else ends
        with torch.no_grad():
            return to_host(self._sums(*self._embedded(rows, ends), ends))

    def run(self, features: Tensor) -> None:
        """Run the network on the model's own input, only for what that does to its state."""
        with torch.set_grad_enabled(self.differentiated):
            during(None, layers.split, self.network, undifferentiated(features).detach().clone())

    def embed_again(self, pairs: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """The features, and any factor, of all the call's lengths, each with the error that rounding may explain.

        The lengths are moved by a row and are two more, which matters only to an embedding that reads more than them.
        """
        lengths = _wrapped(undifferentiated(self.like).detach())
        with torch.no_grad():
            ends = None if pairs is None else self.ends(lengths, _wrapped(pairs))
            parts = [one for one in self._embedded(lengths, ends) if one is not None]
        return [(one[1:-1], _EMBEDDING_ROUNDINGS * torch.finfo(one.dtype).eps * one.abs().max()) for one in parts]

    def _sums(self, features: Tensor, factor: Tensor | None, ends: Tensor | None) -> Tensor:
        rows, last = during(None, layers.split, self.network, features, self._gathered(ends))
        wide = rows if last is None else last.weight
        dtype = torch.promote_types(wide.dtype, torch.float32)
        factors, offset = torch.as_tensor(direction(wide.shape[1]), dtype=dtype, device=wide.device), None
        if last is not None:
            offset = None if last.bias is None else (last.bias * factors).sum()
            with torch.autocast(wide.device.type, enabled=False) if self._autocasts() else nullcontext():
                factors = last.weight.mv(factors) * last.scale
        # Not a matrix product, which autocast and TF32 would round.
        sums: Tensor = (rows * factors).sum(1)
        sums = sums if offset is None else sums + offset
        return sums if factor is None else sums * factor[:, 0]

    def _autocasts(self) -> bool:
        return torch.is_autocast_enabled(self.like.device.type)

    def weights(self, lengths: Reals) -> Reals:
        """All the weights, in float64."""
        with InFloat64():
            ends = self.ends(rows := torch.from_numpy(lengths))
            features, factor = self._embedded(rows, ends)
            weights = during(None, as_plain(self.network).forward, layers.joined(features, self._gathered(ends)))
            return to_host(weights if factor is None else weights * factor)

    def rounding(self) -> float:
        """The relative error of a matrix product, as the caller's dtype, autocast and TF32 make it."""
        exact = np.random.default_rng(0).standard_normal((64, 64))
        dtype = next(one.dtype for one in reversed(self.tensors) if one.is_floating_point())
        matrix = torch.tensor(exact, dtype=dtype, device=self.like.device)
        return float(np.abs(to_host((matrix @ matrix).double()) - exact @ exact).max() / np.abs(exact @ exact).max())


def _with_children(roots: Sequence[Module]) -> list[Module]:
    modules = list(roots)
    for module in modules:
        modules += [child for _, child in module._modules.items() if child is not None]
    return modules


def _wrapped(rows: Tensor) -> Tensor:
    return torch.cat([rows[-1:], rows, rows[:1]])


def _ending_in(rows: Tensor, last: Reals) -> Tensor:
    """`rows` with its final rows' values replaced by `last`, and its derivatives unchanged."""
    values = torch.cat([rows.detach()[: -len(last)], rows.new_tensor(last)])
    return values + (rows - rows.detach())


def reaches_outside(result: Tensor, known: Sequence[Tensor]) -> bool:
    """Whether autograd goes from a result to a leaf, other than by way of the `known` tensors."""
    leaves, seen, nodes = set(map(id, known)), {None, *(tensor.grad_fn for tensor in known)}, [result.grad_fn]
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in leaves:
                return True
            nodes += [source for source, _ in node.next_functions]
    return False


class InFloat64(TorchFunctionMode):
    """Makes this thread compute in float64 on the CPU, whatever tensors it reads. It changes none of them."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("__get__", "__set__"):
            return function(*arguments)
        keywords = {name: _widened(value) for name, value in (keywords or {}).items()}
        return (Tensor.double if function is Tensor.float else function)(*_widened(arguments), **keywords)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", torch.float64 if value.is_floating_point() else value.dtype)
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.float64 if value is torch.float32 else value

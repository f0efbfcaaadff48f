"""Tabulates a radial network, and decides on each call whether the table may stand for it."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from .._table import RadialTable, Tabulated
from ..interop.torch import private
from ..interop.torch.tensors import concrete, to_host
from .call import Call, Embedding, during
from .swap import log

# At 1e-5, the forces of 7net-0 on silicon are 7e-5 eV/A off.
_TOLERANCE = 5e-7
# Shorter than any bond, in angstroms. The share of the cutoff serves models in larger units.
_START, _START_SHARE = 0.5, 0.1
# A float32 length may round to just past the cutoff.
_ROUNDING = 1e-6
_HOOKED = "a module has a hook"
_OF_EVERY_MODULE = frozenset(vars(Module()))


class Stored(TypedDict, total=False):
    """Pickles hold this. A fit replaces it whole, so that another thread never sees half of one."""

    table: RadialTable | None
    longest: float
    """The length up to which the table is right."""
    weights: Tensor
    settings: list[Any]
    """With `weights`, all that the table was fitted to."""
    told: set[str]


class _Source(NamedTuple):
    """All that the weights depend on, besides the length."""

    tensors: list[Tensor]
    settings: list[Any]


def fit(network: Any, embedding: Embedding, source: _Source | None = None) -> Stored:
    """Give the network a table for its present weights, unless it has one."""
    tensors, settings = source or _source(network, embedding)
    stored: Stored = network._gpuconv_table or Stored()
    with private.no_transforms(), torch.no_grad():
        # Values are compared because an edit through `.data` or NumPy leaves no other trace.
        weights = torch.cat([tensor.flatten() for tensor in tensors])
        if stored.get("settings") == settings and _identical(weights, stored["weights"]):
            return stored
        label, again = network._gpuconv_label, " again, as its weights changed" if stored else ""
        stored = {"table": None, "weights": weights, "settings": settings, "told": set()}
        try:
            stored["table"], stored["longest"] = during(None, _fitted, network, embedding, tensors)
            log.info("tabulated %s%s: %r", label, again, stored["table"])
        except ValueError as error:
            log.warning("left %s exact: %s", label, error)
    network._gpuconv_table = stored
    return stored


def look_up(network: Any, call: Call, features: Tensor, factor: Tensor | None) -> Tabulated | None:
    """What stands for the weights, or None if this call needs the network itself."""
    if torch.compiler.is_dynamo_compiling():
        return None
    found = _looked_up(network, call, features, factor)
    if not isinstance(found, str):
        return found
    told = network._gpuconv_table["told"]
    if found not in told:
        told.add(found)
        log.warning("%s runs exactly, without its table, %s", network._gpuconv_label, found)
    return None


def _looked_up(network: Any, call: Call, features: Tensor, factor: Tensor | None) -> Tabulated | str | None:
    embedded = call.embedded
    embedding = call.model._embedding() if embedded else ""
    if not embedded or isinstance(embedding, str) or features is not embedded.features or factor is not embedded.factor:
        return "while its input is not the model's own embedding of the lengths"
    source = _source(network, embedding)
    tensors = source.tensors
    if call.edited() or _HOOKED in source.settings:
        return "while it or its embedding has a hook, or that is edited in place"
    if call.training and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "while it is being trained"
    lengths = embedded.lengths.reshape(-1)
    if not concrete(lengths) or any(map(private.is_wrapped, tensors)):
        return "while it is traced or transformed, as its weights and the lengths cannot be checked then"
    stored = fit(network, embedding, source)
    if (table := stored["table"]) is None or not len(lengths):
        return None
    if call.span is None:
        shortest, longest = to_host(torch.stack(torch.aminmax(lengths.detach()))).tolist()
        call.span = shortest, longest
    if not call.span[0] >= table.start * (1 + _ROUNDING):
        return f"while two atoms are nearer than {table.start:g}"
    if not call.span[1] <= stored["longest"]:
        return f"while an edge is longer than the cutoff, {table.cutoff:g}"
    tripwire = _Tripwire.apply(network._gpuconv_label, *tensors)  # type: ignore[no-untyped-call]
    return table((lengths + tripwire).to(features.dtype), check=False)


class _Tripwire(torch.autograd.Function):
    """A zero that depends on the weights. Autograd visits it only for a derivative by them, which a table lacks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(label: str, *tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.label = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            f"a derivative by the weights of {ctx.label} is asked for, but this call used its table; expected "
            "a call in training mode (model.train(), or training=True for MACE), frozen weights "
            "(model.requires_grad_(False)), or tabulate=False"
        )

    jvp = backward


def _source(network: Module, embedding: Embedding) -> _Source:
    source = _Source([], [embedding.cutoff, embedding.breaks])
    for module in (module for root in (network, *embedding.modules) for module in root.modules()):
        own = {name: vars(module)[name] for name in sorted(vars(module).keys() - _OF_EVERY_MODULE)}
        numbers = {name: value for name, value in own.items() if type(value) in (bool, int, float)}
        numbers |= {name: _identity(value) for name, value in own.items() if callable(value)}
        source.settings.append((type(module).__name__, numbers))
        if module._forward_hooks or module._forward_pre_hooks:
            source.settings.append(_HOOKED)
        for group in (module._parameters, module._buffers, own):
            source.tensors.extend(value for _, value in group.items() if isinstance(value, Tensor))
    return source


def _identity(function: Any) -> tuple[Any, ...]:
    """Tells activations apart, in a way that survives a pickle."""
    code = getattr(function, "__code__", None)
    return getattr(function, "__qualname__", type(function).__name__), code and (code.co_code, code.co_names)


def _identical(weights: Tensor, stored: Tensor) -> bool:
    stored = stored.to(weights.device)
    # NaN differs from itself, and would have a hopeless fit tried on every call.
    return weights.shape == stored.shape and (
        torch.equal(weights, stored) or torch.equal(weights.nan_to_num(math.inf), stored.nan_to_num(math.inf))
    )


def _fitted(network: Module, embedding: Embedding, tensors: Sequence[Tensor]) -> tuple[RadialTable, float]:
    doubles = {id(t): t.detach().to("cpu", torch.float64 if t.is_floating_point() else t.dtype) for t in tensors}
    twin, modules = copy.deepcopy((network, embedding.modules), doubles)

    def function(lengths: NDArray[np.float64]) -> Any:
        features, factor = embedding.evaluate(torch.from_numpy(lengths), *modules)
        return (twin(features) if factor is None else twin(features) * factor).numpy()

    cutoff = embedding.cutoff
    start = min(_START, _START_SHARE * cutoff)
    breaks = [length for length in embedding.breaks if start < length < cutoff]
    table = RadialTable.fit(function, cutoff, start=start, breaks=breaks, tolerance=_TOLERANCE)
    # A table is zero past the cutoff. SevenNet's envelope is not, and nor is a network with a bias.
    beyond = np.abs(function(cutoff * np.array([1 + _ROUNDING, 1.01, 1.1, 1.5, 2.0])))
    if not beyond.any():
        return table, math.inf
    vanishes = beyond[0].max() <= _ROUNDING * np.abs(function(np.linspace(start, cutoff, 64))).max()
    return table, cutoff * (1 + _ROUNDING if vanishes else 1 - _ROUNDING)

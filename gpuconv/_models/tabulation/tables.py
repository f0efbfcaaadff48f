"""Decides on each call whether a table may stand for a radial network."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module

from ..._radial.table import Tabulated
from ...interop.torch import private
from ...interop.torch.tensors import concrete, to_host
from ...nn._watch import hooked, intercepted, warn_once
from ..call import Embedded, Embedding, ModelCall
from . import fits, probes
from .fits import TableState
from .isolation import Snapshot, isolated
from .probes import LiveNetwork

_HOOKED = "while it or its embedding has a hook or a wrapper, or that is edited in place"
# For each network, the user's callables that were in it when it ran on a call's real input, by their ids.
_MET: WeakKeyDictionary[Module, WeakValueDictionary[int, Any]] = WeakKeyDictionary()


def fit(network: Any, embedding: Embedding) -> None:
    """Give the network a table for what it computes now, unless it has one. If that fails, its calls try again.

    A network with code of the user's waits for its first call, as that code may set itself up from its first input.
    """
    live = LiveNetwork(network, embedding)
    network._gpuconv_table = network._gpuconv_table or TableState()
    if intercepted(network) or any(map(hooked, (*live.modules, *embedding.bypassed))):
        return _tell(network, _HOOKED)
    try:
        with isolated(live.modules, live.like.device) as snapshot:
            if not snapshot.custom:
                _examine(network, live, snapshot)
    except Exception as error:
        _tell(network, _failed(error))


def look_up(network: Any, call: ModelCall, features: Tensor, factor: Tensor | None) -> Tabulated | None:
    """The table at this call's lengths, or None if the call needs the network itself."""
    if torch.compiler.is_dynamo_compiling():
        return None
    found = _looked_up(network, call, features, factor)
    if not isinstance(found, str):
        return found
    if found:
        _tell(network, found)
    return None


def _tell(network: Any, reason: str) -> None:
    warn_once(network, f"{network._gpuconv_label} runs exactly, without its table, {reason}")


def _failed(error: Exception) -> str:
    """The user's code may fail only on the probed lengths. If it also fails on the model's, the exact call raises."""
    return f"while it cannot be checked, as it raises {error!r}"


def _looked_up(network: Any, call: ModelCall, features: Tensor, factor: Tensor | None) -> Tabulated | str:
    """The table at this call's lengths, or the reason for not using it, which is "" if there is nothing to log."""
    embedded = call.embedded
    embedding = call.model._embedding() if embedded else ""
    if not embedded or isinstance(embedding, str) or features is not embedded.features or factor is not embedded.factor:
        return "while its input is not the model's own embedding of the lengths"
    lengths = embedded.lengths.reshape(-1)
    live = LiveNetwork(network, embedding, lengths)
    if call.edited() or any(map(hooked, live.modules)) or any(map(intercepted, embedding.bypassed)):
        return _HOOKED
    if live.differentiated and lengths.requires_grad and not (features if factor is None else factor).requires_grad:
        return "while its embedding has no gradient by the lengths"
    trainable = [tensor for tensor in live.tensors if tensor.requires_grad and live.differentiated]
    if call.training and trainable:
        return "while it is being trained"
    if not concrete(lengths) or any(map(private.is_wrapped, live.tensors)):
        return "while it is traced or transformed, as its weights and the lengths cannot be checked then"
    if not len(lengths):
        return ""
    if call.span is None:
        shortest, longest = to_host(torch.stack(torch.aminmax(lengths.detach())).double()).tolist()
        call.span = shortest, longest
    if not call.span[0] >= (start := fits.start_of(embedding.cutoff)) * (1 + fits.ROUNDING):
        return f"while two atoms are nearer than {start:g}"
    if call.span[1] == math.inf:
        return "while an edge is infinitely long"
    if call.sample is None:
        call.sample = probes.sample(embedded, call.span[1])
    try:
        with isolated(live.modules, lengths.device) as snapshot:
            state = _checked(network, live, snapshot, call, embedded, call.span[1])
    except Exception as error:
        return _failed(error)
    if isinstance(state, str):
        return state
    assert state["table"] is not None
    if trainable:
        lengths = lengths + _Tripwire.apply(network._gpuconv_label, *trainable)  # type: ignore[no-untyped-call]
    return state["table"](lengths.to(features.dtype), check=False)


def _show_real_input(network: Any, live: LiveNetwork, snapshot: Snapshot, features: Tensor) -> None:
    """Code that is new to the network sees real input before any probe, in case it keeps state that we cannot undo."""
    met: Mapping[int, Any] = _MET.get(network, {})
    if any(met.get(id(one)) is not one for one in snapshot.custom):
        live.run(features)
        _MET[network] = WeakValueDictionary({id(one): one for one in snapshot.custom})


def _checked(
    network: Any, live: LiveNetwork, snapshot: Snapshot, call: ModelCall, embedded: Embedded, longest: float
) -> TableState | str:
    """One run of the network tells whether it has changed, and whether the table fits this call's own edges."""
    _show_real_input(network, live, snapshot, embedded.features)
    state: TableState = network._gpuconv_table
    fixed, sampled = state["lengths"] if "lengths" in state else fits.fixed_lengths(live.embedding.cutoff), call.sample
    if (key := fixed.tobytes()) not in call.probed:
        call.probed[key] = live.embed(fixed, sampled)
    found, snapshot.random = live.probe(call.probed[key]), fits.is_random(state)
    if snapshot.changed():
        # The state may be the embedding's, so the next layer has to run that again to notice.
        del call.probed[key]
        snapshot.random = True
        return "while it changes its own state as it runs"
    # The number of rows may change how a matrix product rounds, so the fixed lengths get a second try alone.
    seen = state.get("seen")
    if found[: len(fixed)].tobytes() != seen and live.probe(live.embed(fixed)).tobytes() != seen:
        state = _examine(network, live, snapshot)
    if state["problem"]:
        return ""
    if live.reaches_outside:
        return "while it depends on a tensor that is being differentiated, and that a table would drop"
    if not longest <= state["longest"]:
        return f"while an edge is longer than the cutoff, {live.embedding.cutoff:g}"
    call.again = call.again or live.embed_again()
    if not probes.same_embedding(embedded, call.again):
        return "while the embedding of some edge is not a function of its length alone"
    found = found[len(fixed) :]
    if not live.differentiated:
        found[:, 0] = live.values(call.probed[key])[len(fixed) :]
    if (excess := fits.excess(state, sampled.lengths, found)).max() > 1:
        state = _examine(
            network, live, snapshot, min(sampled.lengths[excess.argmax()], live.embedding.cutoff * (1 - fits.ROUNDING))
        )
        if state["problem"]:
            return ""
        if not longest <= state["longest"] or fits.excess(state, sampled.lengths, found).max() > 1:
            return "while it differs from the table at some of the edges"
    return state


def _examine(network: Any, live: LiveNetwork, snapshot: Snapshot, suspect: float | None = None) -> TableState:
    state = network._gpuconv_table = fits.examined(live, network._gpuconv_table, network._gpuconv_label, suspect)
    snapshot.random = fits.is_random(state)
    return state


class _Tripwire(torch.autograd.Function):
    """A zero that depends on the network's weights, and raises in a derivative by them, which a table lacks."""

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

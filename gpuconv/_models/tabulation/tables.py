"""Decides on each call whether a table may stand for a radial network."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ..._radial.fitting import Reals
from ..._radial.table import Tabulated
from ...interop.torch import private
from ...interop.torch.tensors import concrete, to_host
from ...nn._watch import hooked, intercepted, warn_once
from ..call import Embedded, Embedding, ModelCall
from ..swap import log
from . import fits, pairs, probes
from .fits import TableState
from .isolation import Snapshot, isolated
from .probes import LiveNetwork
from .survey import Pair, Survey

_HOOKED = "while it or its embedding has a hook or a wrapper, or that is edited in place"
_OTHER_INPUT = "while its input is not the model's own embedding of the lengths"
# For each network, the user's callables that were in it when it ran on a call's real input, by their ids.
_MET: WeakKeyDictionary[Module, WeakValueDictionary[int, Any]] = WeakKeyDictionary()


def fit(network: Any, embedding: Embedding) -> None:
    """Give the network a table for what it computes now, unless it has one. If that fails, its calls try again.

    A network with code of the user's waits for its first call, as that code may set itself up from its first input.
    So does one that sees the species, as only a call tells which pairs are present.
    """
    live = LiveNetwork(network, embedding)
    network._gpuconv_table = network._gpuconv_table or TableState()
    if intercepted(network) or any(map(hooked, (*live.modules, *embedding.bypassed))):
        return _tell(network, _HOOKED)
    if embedding.pairs is not None:
        return log.info("will tabulate %s for each pair of species, as calls meet them", network._gpuconv_label)
    try:
        with isolated(live.modules, live.like.device) as snapshot:
            if not snapshot.custom:
                _examine(network, live, snapshot, [None])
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
    embedding = call.model._embedding(network) if embedded else ""
    if not embedded or isinstance(embedding, str) or factor is not embedded.factor:
        return _OTHER_INPUT
    if embedding.nodes is None and features is not embedded.features:
        return _OTHER_INPUT
    lengths = embedded.lengths.reshape(-1)
    live = LiveNetwork(network, embedding, lengths)
    if call.edited() or any(map(hooked, live.modules + live.node_modules)) or any(map(intercepted, embedding.bypassed)):
        return _HOOKED
    if (
        live.differentiated
        and lengths.requires_grad
        and not (embedded.features if factor is None else factor).requires_grad
    ):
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
    try:
        key = b"" if embedding.pairs is None else embedding.pairs.standing_for.tobytes()
        survey = call.surveys[key] = call.surveys.get(key) or Survey(embedded, embedding.pairs, call.span[1])
        if reason := pairs.too_many(network, survey):
            return reason
        if embedding.nodes is not None and not pairs.has_node_inputs(live, call, embedded, survey, features):
            return "while its input depends on more than the length and the species"
        with isolated(live.modules, lengths.device) as snapshot:
            _show_real_input(network, live, snapshot, features)
            states = _checked(network, live, snapshot, survey, embedded)
    except Exception as error:
        return _failed(error)
    if isinstance(states, str):
        return states
    if trainable:
        lengths = lengths + _Tripwire.apply(network._gpuconv_label, *trainable)  # type: ignore[no-untyped-call]
    table, types = pairs.joined(network, states, survey)
    return table(lengths.to(features.dtype), types=types, check=False)


def _show_real_input(network: Any, live: LiveNetwork, snapshot: Snapshot, features: Tensor) -> None:
    """Code that is new to the network sees real input before any probe, in case it keeps state that we cannot undo."""
    met: Mapping[int, Any] = _MET.get(network, {})
    if any(met.get(id(one)) is not one for one in snapshot.custom):
        live.run(features)
        _MET[network] = WeakValueDictionary({id(one): one for one in snapshot.custom})


def _checked(
    network: Any, live: LiveNetwork, snapshot: Snapshot, survey: Survey, embedded: Embedded
) -> dict[Pair, TableState] | str:
    """One run of the network tells whether it has changed, and whether each table fits this call's own edges."""
    states, sampled = {pair: pairs.state_of(network, pair) for pair in survey.present}, survey.sample()
    fixed = [
        state["lengths"] if "lengths" in state else fits.fixed_lengths(live.of(pair).embedding.cutoff)
        for pair, state in states.items()
    ]
    lengths, counts = np.concatenate(fixed), list(map(len, fixed))
    if (key := lengths.tobytes() + bytes(counts)) not in survey.probed:
        places = np.concatenate([np.repeat(np.arange(len(fixed)), counts), sampled.places])
        survey.probed[key] = live.embed(lengths, sampled, np.array(survey.present)[places])
    found, snapshot.random = live.probe(survey.probed[key]), any(map(fits.is_random, states.values()))
    if snapshot.changed():
        # The state may be the embedding's, so the next layer has to run that again to notice.
        del survey.probed[key]
        snapshot.random = True
        return "while it changes its own state as it runs"
    *at_fixed, found = np.split(found, np.cumsum(counts))
    for pair, own, probe, longest in zip(survey.present, fixed, at_fixed, survey.longest, strict=True):
        one, state = live.of(pair), states[pair]
        if not _unchanged(one, state, own, probe.tobytes()):
            state = states[pair] = _examine(network, one, snapshot, survey.present)
            if reason := pairs.too_many(network, survey):
                return reason
        if state["problem"]:
            return ""
        if live.reaches_outside:
            return "while it depends on a tensor that is being differentiated, and that a table would drop"
        if not longest <= state["longest"]:
            return f"while an edge is longer than the cutoff, {one.embedding.cutoff:g}"
    survey.again = survey.again or live.embed_again(survey.pairs)
    if not probes.same_embedding(embedded, survey.again):
        what = "length alone" if survey.pairs is None else "length and species alone"
        return f"while the embedding of some edge is not a function of its {what}"
    if not live.differentiated:
        found[:, 0] = live.values(np.concatenate([lengths, sampled.lengths]), survey.probed[key].ends)[len(lengths) :]
    for place, (pair, longest) in enumerate(zip(survey.present, survey.longest, strict=True)):
        at, probe = sampled.lengths[sampled.places == place], found[sampled.places == place]
        if (excess := fits.excess(states[pair], at, probe)).max() > 1:
            one = live.of(pair)
            suspect = min(at[excess.argmax()], one.embedding.cutoff * (1 - fits.ROUNDING))
            state = states[pair] = _examine(network, one, snapshot, survey.present, suspect)
            if state["problem"]:
                return ""
            if not longest <= state["longest"] or fits.excess(state, at, probe).max() > 1:
                return "while it differs from the table at some of the edges"
    return states


def _unchanged(live: LiveNetwork, state: TableState, fixed: Reals, bits: bytes) -> bool:
    """Whether the network is as it was, given the probe of the fixed lengths among other rows."""
    if bits in (state.get("seen"), state.get("seen_among")):
        return True
    # The number of rows may change how a matrix product rounds, so the fixed lengths get a second try alone.
    if "seen" not in state or live.probe(live.embed(fixed)).tobytes() != state["seen"]:
        return False
    if live.pair is not None:
        state["seen_among"] = bits
    return True


def _examine(
    network: Any, live: LiveNetwork, snapshot: Snapshot, present: list[Pair], suspect: float | None = None
) -> TableState:
    label = network._gpuconv_label
    if live.pair is not None and live.embedding.pairs is not None:
        label += " for species {} and {}".format(*divmod(live.pair, len(live.embedding.pairs.standing_for)))
    state = fits.examined(live, pairs.state_of(network, live.pair), label, suspect)
    pairs.keep(network, live.pair, state, present)
    snapshot.random |= fits.is_random(state)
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

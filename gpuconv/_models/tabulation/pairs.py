"""What only a network that sees the species needs: a table for each pair, all joined into one with types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import Module

from ..._radial.table import RadialTable
from ..call import Embedded, ModelCall
from .fits import TableState
from .probes import LiveNetwork, reaches_outside
from .survey import Pair, Survey

# For one layer. Each pair takes about a second to fit, and is probed on every call. Tables of twice this size overflow
# a processor's cache, and are slower than the network. The limits are fixed, so that no result depends on the machine.
MOST_PAIRS, MOST_BYTES = 64, 16 << 20
# A node's row may round differently in another place of a matrix product.
_NODE_ROUNDINGS = 16
# Pickles leave these out, as they only repeat the pairs' own tables.
_JOINED: WeakKeyDictionary[Module, tuple[dict[Pair, RadialTable], RadialTable]] = WeakKeyDictionary()


def state_of(network: Any, pair: Pair) -> TableState:
    whole: TableState = network._gpuconv_table
    return whole if pair is None else whole.get("pairs", {}).get(pair, {})


def keep(network: Any, pair: Pair, state: TableState, present: Iterable[Pair]) -> None:
    """To stay within the limits, it forgets the absent pairs that were examined longest ago."""
    if pair is None:
        network._gpuconv_table = state
        return
    states = {other: old for other, old in network._gpuconv_table.get("pairs", {}).items() if other != pair}
    states[pair] = state
    for absent in [other for other in states if other not in present]:
        if len(states) > MOST_PAIRS or sum(table.nbytes for table in _tables(states).values()) > MOST_BYTES:
            del states[absent]
    network._gpuconv_table = TableState(pairs=states)


def _tables(states: Mapping[Any, TableState]) -> dict[Pair, RadialTable]:
    return {pair: table for pair, state in states.items() if (table := state.get("table"))}


def too_many(network: Any, survey: Survey) -> str | None:
    """Why the pairs that are present cannot all have tables. Those not yet fitted are taken to be as the others are."""
    if len(survey.present) > MOST_PAIRS:
        return f"while it would need tables for more than {MOST_PAIRS} pairs of species"
    known = _tables(network._gpuconv_table.get("pairs", {}))
    sizes = [known[pair].nbytes for pair in survey.present if pair in known]
    if sum(sizes) * len(survey.present) > MOST_BYTES * len(sizes):
        return f"while the tables for its pairs of species would take more than {MOST_BYTES >> 20} MiB"
    return None


def joined(network: Any, states: Mapping[Pair, TableState], survey: Survey) -> tuple[RadialTable, Tensor | None]:
    """The one table for the states of the pairs that are present, and each edge's type in it."""
    needed = _tables(states)
    if survey.places is None:
        return needed[None], None
    parts, table = _JOINED.get(network, ({}, None))
    if table is None or any(parts.get(pair) is not part for pair, part in needed.items()):
        # Absent pairs stay in, so that structures that take turns need no new table.
        like, known = next(iter(needed.values())), _tables(network._gpuconv_table.get("pairs", {}))
        parts = {pair: part for pair, part in known.items() if part.weight_numel == like.weight_numel} | needed
        table = RadialTable._of([part._fits[0] for part in parts.values()], like.tolerance, typed=True)
        _JOINED[network] = parts, table
    numbers = list(map(list(parts).index, survey.present))
    return table, torch.tensor(numbers, dtype=torch.int32, device=survey.places.device)[survey.places]


def has_node_inputs(live: LiveNetwork, call: ModelCall, embedded: Embedded, survey: Survey, features: Tensor) -> bool:
    """Whether the network's input is the embedding and then the NodeInputs of each edge's species, in gradient too."""
    (one_hot, edge_index), nodes = embedded.inputs, live.embedding.nodes
    assert nodes is not None
    rows, width = live.node_rows(), embedded.features.shape[1]
    widths = [width, *(one.shape[1] for one in rows)]
    if features.shape != (len(embedded.features), sum(widths)) or not call.convolves_over(edge_index):
        return False
    if unpack_dual(features).tangent is not None:  # type: ignore[no-untyped-call]
        return False
    if live.differentiated and (features.requires_grad or embedded.features.requires_grad):
        if features.grad_fn is None or features.grad_fn.name() != "CatBackward0":
            return False
        # Not from the columns themselves: MACE cuts them out of one tensor with the features, which autograd follows.
        source = call.layer_arguments[nodes.made_from]
        if source.requires_grad and (source.is_leaf or reaches_outside(source, live.tensors)):
            return False
        if features.grad_fn.next_functions[0][0] is not embedded.features.grad_fn:
            return False
    own, *columns = features.detach().split(widths, 1)  # type: ignore[no-untyped-call]
    numbers, ends = torch.arange(len(own), device=own.device), live.ends(own, survey.pairs)
    assert ends is not None
    for found, right, owners, species in zip(columns, rows, edge_index, ends, strict=True):
        # The layer has copied each node's columns to its edges, so one edge of each node stands for all of them.
        edges = numbers.new_zeros(len(one_hot)).scatter_reduce(0, owners, numbers, "amax")
        allowed = _NODE_ROUNDINGS * torch.finfo(right.dtype).eps * right.abs().max()
        if not (found[edges] - right[species[edges]]).abs().max() <= allowed:
            return False
    return torch.equal(own, embedded.features)

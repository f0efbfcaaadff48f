"""What the layers share during one call of a model. Nothing here outlives the call or is seen by another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._graph.graph import Graph
from ..interop.torch.tensors import same
from .swap import refuse_tracing


class Embedding(NamedTuple):
    """The modules that turn a length into the input of the radial networks."""

    modules: tuple[Module, ...]
    evaluate: Callable[..., tuple[Tensor, Tensor | None]]
    """Takes (n,) lengths and the modules. Gives that input, and any factor on the weights."""
    cutoff: float
    breaks: tuple[float, ...] = ()
    """The lengths at which the embedding is not smooth."""
    bypassed: tuple[Module, ...] = ()
    """Modules that the model calls but `evaluate` goes around. A hook on one would be missed, so it bars a table."""


class Embedded(NamedTuple):
    """What the embedding took and gave in this call."""

    lengths: Tensor
    features: Tensor
    factor: Tensor | None = None


class ModelCall:
    def __init__(self, model: Any = None, training: bool = False) -> None:
        self.model, self.training = model, training
        self.embedded: Embedded | None = None
        self.span: tuple[float, float] | None = None
        """The shortest and longest of the embedded lengths, once they have been read."""
        self.sample: Any = None
        """Some of the embedded edges, on which tables are checked."""
        self.probed: dict[bytes, Any] = {}
        """The embedding of a table's fixed lengths and then of that sample, keyed by the fixed lengths."""
        self.again: list[tuple[Tensor, Tensor]] | None = None
        """A second embedding of all the lengths, with which the first is compared."""
        self.network: Module | None = None
        """The radial network whose result goes straight to the convolution that is running."""
        self.edge_index: Tensor | None = None
        """For a model that passes senders and receivers separately: its layers can then share one sorted Graph."""
        self.species: tuple[Tensor, Tensor] | None = None
        """Each node's species and attributes, if those are a function of the species and the parameters alone."""
        self._versions: list[tuple[int, bool]] = []
        self._sorted: tuple[Tensor, Graph] | None = None

    def embed(self, embedded: Embedded) -> None:
        self.embedded, self.span, self.sample, self.probed, self.again = embedded, None, None, {}, None
        self._versions = _versions(embedded)

    def edited(self) -> bool:
        """Whether something has changed the embedding in place since it was made."""
        return self.embedded is not None and _versions(self.embedded) != self._versions

    def graph(self, edge_index: Tensor, senders_row: int, nodes: int) -> Graph:
        if self._sorted is None or self._sorted[0] is not edge_index or not same(self._sorted[1].num_nodes, nodes):
            graph = Graph(senders=edge_index[senders_row], receivers=edge_index[1 - senders_row], num_nodes=nodes)
            self._sorted = edge_index, graph
        return self._sorted[1]


def version(tensor: Tensor) -> int:
    """A count of the edits in place. It misses those through `.data` or in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def _versions(embedded: Embedded) -> list[tuple[int, bool]]:
    if torch.compiler.is_dynamo_compiling():
        return []
    return [(version(one), one.requires_grad and not one._backward_hooks) for one in embedded if one is not None]


_thread = threading.local()


def current() -> ModelCall | None:
    return getattr(_thread, "call", None)


def during(call: ModelCall | None, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Run the function with `call` as this thread's `current()`."""
    refuse_tracing()
    outer, _thread.call = current(), call
    try:
        return function(*arguments, **keywords)
    finally:
        _thread.call = outer

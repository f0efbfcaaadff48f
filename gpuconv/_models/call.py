"""What the layers share during one call of a model. Nothing here outlives the call or is seen by another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from .._graph.graph import Graph
from .._irreps.harmonics import Harmonics
from ..interop.torch.tensors import same
from .swap import refuse_tracing


class Pairs(NamedTuple):
    """How weights depend on the species at an edge's ends. Species a and b, of n, are the pair number a * n + b."""

    standing_for: NDArray[Any]
    """(n, n): for each pair, one that is embedded alike. Those that have the same one share a table."""
    of_edges: Callable[[Any], Tensor]
    """Takes `Embedded.inputs`, and gives the (2, num_edges) species a and b."""
    cutoffs: NDArray[Any] | None = None
    """Each pair's, if they differ."""


class NodeInputs(NamedTuple):
    """The columns that a layer joins to the embedding: some of the edge's first node, and then some of its second.

    For such a layer, `Embedded.inputs` are the nodes' one-hot species and the (2, num_edges) nodes of the edges.
    """

    modules: tuple[Module, ...]
    """They hold no state and no code of the user's."""
    evaluate: Callable[..., tuple[Tensor, Tensor]]
    """Takes one-hot species and the modules, and gives both sets of columns."""
    made_from: str
    """The argument of the layer that it computes them from."""


class Embedding(NamedTuple):
    """The modules that turn a length into the input of the radial networks."""

    modules: tuple[Module, ...]
    evaluate: Callable[..., tuple[Tensor, Tensor | None]]
    """Takes (n,) lengths and the modules. Gives that input, and any factor on the weights.

    With `pairs`, it also takes the keyword `ends`, the (2, n) species.
    """
    cutoff: float
    breaks: tuple[float, ...] = ()
    """The lengths at which the embedding is not smooth, or past which a table needs another spacing of knots."""
    bypassed: tuple[Module, ...] = ()
    """Modules that the model calls but `evaluate` goes around. A hook on one would be missed, so it bars a table."""
    pairs: Pairs | None = None
    nodes: NodeInputs | None = None


class Embedded(NamedTuple):
    """What the embedding took and gave in this call."""

    lengths: Tensor
    features: Tensor
    factor: Tensor | None = None
    inputs: Any = None
    """What else it took, which tells the species."""


class Hidden(NamedTuple):
    """Harmonics that only the convolutions get, and what may stand for them there."""

    y: Tensor
    version: int
    degrees: list[int]
    harmonics: Harmonics


class ModelCall:
    def __init__(self, model: Any = None, training: bool = False) -> None:
        self.model, self.training = model, training
        self.embedded: Embedded | None = None
        self.span: tuple[float, float] | None = None
        """The shortest and longest of the embedded lengths, once they have been read."""
        self.surveys: dict[bytes, Any] = {}
        """What checks of tables have found out about the embedded edges, for each way to sort them into pairs."""
        self.network: Module | None = None
        """The radial network whose result goes straight to the convolution that is running."""
        self.layer_arguments: dict[str, Any] = {}
        """Those of the layer that is running, if it may have NodeInputs."""
        self.edge_index: Tensor | None = None
        """For a model that passes senders and receivers separately: its layers can then share one sorted Graph."""
        self.species: tuple[Tensor, Tensor] | None = None
        """Each node's species and attributes, if those are a function of the species and the parameters alone."""
        self.hidden: Hidden | None = None
        self._versions: list[tuple[int, bool]] = []
        self._sorted: tuple[Tensor, Graph] | None = None

    def embed(self, embedded: Embedded) -> None:
        self.embedded, self.span, self.surveys = embedded, None, {}
        self._versions = _versions(embedded)

    def edited(self) -> bool:
        """Whether something has changed the embedding in place since it was made."""
        return self.embedded is not None and _versions(self.embedded) != self._versions

    def harmonics(self, y: Tensor, degrees: list[int]) -> Harmonics | None:
        """What may stand for y in a convolution that takes harmonics of these degrees."""
        hidden = self.hidden
        if hidden is None or hidden.y is not y or (hidden.version, hidden.degrees) != (version(y), degrees):
            return None
        return hidden.harmonics

    def graph(self, edge_index: Tensor, senders_row: int, nodes: int) -> Graph:
        if self._sorted is None or self._sorted[0] is not edge_index or not same(self._sorted[1].num_nodes, nodes):
            graph = Graph(senders=edge_index[senders_row], receivers=edge_index[1 - senders_row], num_nodes=nodes)
            self._sorted = edge_index, graph
        return self._sorted[1]

    def convolves_over(self, edge_index: Tensor) -> bool:
        """Whether the last `graph` was of these edges."""
        return self._sorted is not None and self._sorted[0] is edge_index


def version(tensor: Tensor) -> int:
    """A count of the edits in place. It misses those through `.data` or in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def _versions(embedded: Embedded) -> list[tuple[int, bool]]:
    if torch.compiler.is_dynamo_compiling():
        return []
    return [(version(one), one.requires_grad and not one._backward_hooks) for one in embedded[:3] if one is not None]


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

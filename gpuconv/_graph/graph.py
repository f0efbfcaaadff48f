"""Graph: edges, sorted once on their own device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments import dtype_name, flag, integer, same_place
from .._product.lowering import OWNERS
from ..interop import adopted, common_device, describe, device_of, framework_of, named_framework, shape_of
from ..interop.framework import CONTAINERS, Container, Framework
from ..interop.untraced import untraced
from ..kernels.form.csr import MAX_COUNT, lookup_name, packed_places
from ..kernels.form.form import EDGE, RECEIVER, SENDER
from . import edges as _edges
from .resident import Resident

_FORMATS = (1, 2)
"""The second adds the name of a framework, and has indices as bytes, which torch's `weights_only` admits."""


class Graph:
    """An immutable snapshot of some edges, for every layer and derivative that uses them.

    Arguments go by keyword, because libraries disagree on their order and a swap is silent.

    Args:
        senders: for each edge, the row of x that it reads; int32 or int64, in any order.
        receivers: for each edge, the row of the result that it adds to.
        num_nodes: the rows of the result.
        num_senders: the rows of x, if it has ghost rows; otherwise `num_nodes`.
        check: raise IndexError if an index is out of range, which on CUDA waits for the device.
            If False, such an edge is dropped: it adds nothing and has zero gradient. That is how to pad.
            Indices that torch or jax is tracing cannot be checked, and are treated as if it were False.

    >>> Graph(senders=np.array([0, 1, 1]), receivers=np.array([1, 0, 2]), num_nodes=3)
    Graph(num_nodes=3, num_senders=3, num_edges=3)
    """

    # NumPy and CuPy indices give a Resident. A framework's give the arrays of `walk.packed_shapes`.
    _resident: Resident | None
    _framework: Framework | None
    _walk: tuple[Any, ...]

    def __init__(
        self, *, senders: Any, receivers: Any, num_nodes: int, num_senders: int | None = None, check: bool = True
    ) -> None:
        framework = framework_of(senders)
        if framework is None:
            senders, receivers = adopted("senders", senders), adopted("receivers", receivers)
            device = common_device({"senders": senders, "receivers": receivers})
        else:
            same_place(framework, {"senders": senders, "receivers": receivers})
        _check_indices(framework, senders, receivers)
        nodes = _count(framework, "num_nodes", num_nodes)
        counts = (nodes, nodes if num_senders is None else _count(framework, "num_senders", num_senders))
        check = flag("check", check)
        if framework is None:
            resident = Resident(device, senders, receivers, dict(zip(OWNERS, counts, strict=True)), check)
            self._fill(resident, None, ())
            refused, to_host = resident.refused, device.to_host
        else:
            self._fill(None, framework, framework.sort(OWNERS, (receivers, senders), counts))
            refused, to_host = check and framework.concrete(self._walk[0]), framework.to_host
            refused = refused and to_host(self._walk[0])[-1] < senders.shape[0]
        if refused:
            _raise_first("senders", to_host(senders), "num_nodes" if num_senders is None else "num_senders", counts[1])
            _raise_first("receivers", to_host(receivers), "num_nodes", counts[0])

    @classmethod
    def from_edge_index(
        cls, edge_index: Any, *, num_nodes: int, flow: str = "source_to_target", **options: Any
    ) -> Graph:
        """From PyG's (2, num_edges) array. `options` are the constructor's `num_senders` and `check`.

        Row 0 holds the senders, as in MACE. With `flow="target_to_source"` row 1 does, as in NequIP and SevenNet.
        """
        return cls(**_edges.of_edge_index(edge_index, flow), num_nodes=num_nodes, **options)

    @classmethod
    def from_sparse(cls, matrix: Any) -> Graph:
        """From a SciPy sparse matrix. As in `matrix @ x`, rows are receivers and columns are senders.

        There is an edge for each stored entry, in the order of `matrix.tocoo()`. The values are not used.
        """
        return cls(**_edges.of_sparse(matrix))

    @classmethod
    @untraced
    def from_positions(
        cls, positions: Any, *, cutoff: float, cell: Any = None, periodic: Any = None
    ) -> tuple[Graph, _edges.Edges]:
        """An edge each way between all atoms, and periodic images, that are nearer than `cutoff`. It needs vesin.

        Args:
            positions: (num_nodes, 3), of any library. They are searched on the host, so they cannot be traced.
            cutoff: in their units.
            cell: (3, 3), with a lattice vector in each row. It may be skewed, and atoms may lie outside it.
            periodic: one flag or three; by default, whether there is a cell.

        Returns:
            The graph, and its edges in order: their `senders`, `receivers`, `shifts` and `vectors`, where
            vectors = positions[senders] + shifts @ cell - positions[receivers], with gradients in torch.
        """
        edges = _edges.of_positions(positions, cutoff, cell, periodic)
        nodes = shape_of("positions", positions)[0]
        return cls(senders=edges.senders, receivers=edges.receivers, num_nodes=nodes), edges

    def _fill(self, resident: Resident | None, framework: Framework | None, walk: Sequence[Any]) -> None:
        object.__setattr__(self, "_resident", resident)
        object.__setattr__(self, "_framework", framework)
        object.__setattr__(self, "_walk", tuple(walk))

    @property
    def num_nodes(self) -> int:
        return self._resident.counts[RECEIVER] if self._resident else _last(self._walk[0]) - 1

    @property
    def num_senders(self) -> int:
        return self._resident.counts[SENDER] if self._resident else _last(self._walk[1]) - 1

    @property
    def num_edges(self) -> int:
        """Dropped edges count too: y and w have a row for each."""
        return self._resident.counts[EDGE] if self._resident else _last(self._walk[2])

    def _describe(self) -> str:
        return str(self._resident.device) if self._resident else describe("graph", self._walk[0])

    def to(self, *, like: Any) -> Graph:
        """The same graph for arrays of the library and device of `like`."""
        if describe("like", like) == self._describe():
            own = self._framework
            walk = own.beside(self._walk, like) if own else self._walk
            return _of_arrays(own, walk) if own and walk is not self._walk else self
        state = self._host_arguments()
        if framework := framework_of(like):
            moved = {name: framework.from_host(state[name], like) for name in ("senders", "receivers")}
        else:
            device = device_of("like", adopted("like", like))
            with device.active():
                moved = {name: device.from_host(state[name]) for name in ("senders", "receivers")}
        return Graph(**(state | moved), check=False)

    def _host_arguments(self) -> dict[str, Any]:
        """Constructor arguments for an equal graph, with -1 on dropped edges."""
        if self._resident:
            lookups = self._resident.to_host()
        else:
            assert self._framework
            if len(self._walk[2].shape) != 2 or not self._framework.concrete(self._walk[2]):
                raise TypeError("graph is traced or stacked; expected a single one whose indices can be read")
            rows = self._framework.to_host(self._walk[2])
            lookups = {name: rows[row] for name, (at, row) in packed_places(OWNERS).items() if at == 2}
        state: dict[str, Any] = {"num_nodes": self.num_nodes, "num_senders": self.num_senders}
        for name, owner, index in (("senders", RECEIVER, SENDER), ("receivers", SENDER, RECEIVER)):
            state[name] = np.empty(self.num_edges, np.int32)
            state[name][lookups[lookup_name(owner, EDGE)]] = lookups[lookup_name(owner, index)]
        return state

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a Graph is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete {name}: a Graph is immutable")

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_senders={self.num_senders}, num_edges={self.num_edges})"

    def __copy__(self) -> Graph:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold host memory, so that they open where there is no GPU."""
        state = self._host_arguments()
        if not self._framework:
            return {"format": 1} | state
        state |= {name: bytearray(state[name].astype("<i4")) for name in ("senders", "receivers")}
        return {"format": 2, "framework": self._framework.NAME} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state)
        if (version := arguments.pop("format")) not in _FORMATS:
            raise ValueError(f"the pickled Graph has format {version}; expected 1 or 2: upgrade gpuconv")
        if version == 2:
            framework = named_framework(arguments.pop("framework"))
            for name in ("senders", "receivers"):
                arguments[name] = framework.from_host(np.frombuffer(arguments[name], "<i4"), None)
        Graph.__init__(self, **arguments, check=False)


def _last(array: Any) -> int:
    length: int = array.shape[-1]  # Or a symbol that stands for one.
    return length


def _check_indices(framework: Framework | None, senders: Any, receivers: Any) -> None:
    for name, array in (("senders", senders), ("receivers", receivers)):
        if dtype_name(framework, array) not in ("int32", "int64"):
            raise TypeError(f"{name} has dtype {dtype_name(framework, array)}; expected int32 or int64")
        if len(array.shape) != 1 or not ((framework and framework.symbolic(array.shape[0])) or len(array) <= MAX_COUNT):
            raise ValueError(f"{name} has shape {tuple(array.shape)}; expected one axis of at most {MAX_COUNT} edges")
    if framework.differ(receivers.shape[0], senders.shape[0]) if framework else receivers.shape != senders.shape:
        raise ValueError(
            f"receivers has shape {tuple(receivers.shape)}; expected {tuple(senders.shape)}, as senders has"
        )


def _count(framework: Framework | None, name: str, value: Any) -> Any:
    return value if framework and framework.symbolic(value) else integer(name, value, 0, MAX_COUNT)


def _raise_first(name: str, values: NDArray[Any], bound: str, count: int) -> None:
    outside = np.flatnonzero((values < 0) | (values >= count))
    if outside.size:
        raise IndexError(f"{name}[{outside[0]}] is {values[outside[0]]}; expected 0 <= index < {bound} = {count}")


def _of_arrays(framework: Framework, walk: Sequence[Any]) -> Graph:
    graph = Graph.__new__(Graph)
    graph._fill(None, framework, walk)
    return graph


# Only jax has the last two.
_FIELDS = ("receiver_offsets", "sender_offsets", "positions", "receivers", "senders")
CONTAINERS.append(
    Container(Graph, "gpuconv.Graph", _FIELDS, lambda graph: graph._walk, _of_arrays, lambda graph: graph._framework)
)

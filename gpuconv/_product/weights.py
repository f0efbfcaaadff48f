"""Whatever is passed as w, as the arrays that kernels read."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import dtype_name, same_place
from .._radial.radial import Radial
from .._radial.table import RadialTable, Tabulated
from ..interop import adopted, common_device, hand_back, shape_of, type_name
from ..interop.device import Device
from ..interop.framework import Framework
from ..kernels.runtime.protocols import Queue
from ..kernels.runtime.workspace import MANAGER
from .lowering import ARRAY, Product, Source


class Weights(NamedTuple):
    source: Source
    arrays: dict[str, Any]
    """Those that have gradients, by operand."""
    types: Any = None
    table: RadialTable | None = None
    check: bool = False

    def wanted(self, wrt: tuple[str, ...]) -> tuple[str, ...]:
        """The operands that the letters of `wrt` stand for."""
        return (*wrt[:-1], *self.arrays) if "w" in wrt else wrt

    def check_dtype(self, dtype: str) -> None:
        """Takes that of x."""
        if self.table is not None and dtype in ("float16", "bfloat16"):
            raise TypeError(
                f"x has dtype {dtype}; expected float32 or float64 with a table: 16 bits are too few for a length"
            )
        if self.table is not None:
            self.table._check_range(dtype)

    def on_device(
        self, device: Device, inputs: Mapping[str, Any], rows: tuple[int, ...], capturing: bool, stream: Any = None
    ) -> tuple[Any, ...]:
        """The table or the types, if there are any, for NumPy or CuPy `inputs` with so many `rows`."""
        xp = device.namespace
        if self.table:
            # Tables with the same knots share their checked arguments, and this depends on the values.
            self.table._check_range(inputs["x"].dtype.name)
            if self.check and xp is np:
                _check_lengths(self.table, inputs["lengths"])
            return (device.constant(self.table._numbers, inputs["x"].dtype, capturing).memory,)
        if self.types is None:
            return ()
        types = adopted("types", self.types, stream)
        common_device({"x": inputs["x"], "types": types})
        _check_types(None, types, inputs["hidden"])
        if xp is np:
            _check_range(types, self.source.types)
        known = _known(xp, types, self.source.types, rows).astype(np.int32)
        hand_back("types", self.types, types, stream)
        return (known,)

    def outlive(self, device: Device, queue: Queue, extras: tuple[Any, ...]) -> None:
        """Keep what `on_device` gave until the work sent so far is done."""
        if self.table and queue.asynchronous:
            device.constant(self.table._numbers, extras[0].dtype, queue.capturing).used_on(queue)
        elif self.types is not None:
            MANAGER.hold(queue, extras)

    def in_framework(
        self, framework: Framework, inputs: Mapping[str, Any], rows: tuple[Any, ...]
    ) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The same for torch or jax: more values, and more of the walk."""
        if self.table is not None:
            if self.check and framework.on_host(inputs["lengths"]):
                _check_lengths(self.table, framework.to_host(inputs["lengths"]))
            return {"table": framework.constant(self.table._numbers, inputs["x"])}, ()
        if self.types is None:
            return {}, ()
        same_place(framework, {"x": inputs["x"], "types": self.types})
        _check_types(framework, self.types, inputs["hidden"])
        if framework.on_host(self.types):
            _check_range(framework.to_host(self.types), self.source.types)
        return {}, (framework.astype(_known(framework.namespace, self.types, self.source.types, rows), "int32"),)


def unpack(product: Product, w: Any) -> Weights:
    if not isinstance(w, (Radial, Tabulated, RadialTable)):
        if w is None and (width := product.widths["w"][0]):
            raise TypeError(f"w is None; expected weights, as weight_numel is {width}")
        return Weights(ARRAY, {} if w is None else {"w": w})
    if isinstance(w, RadialTable):
        raise TypeError("w is a RadialTable; expected it to be called on the edges' lengths: table(lengths)")
    width = product.widths["w"][0]
    if product.shared or not width:
        kind = "a Radial" if isinstance(w, Radial) else "from a RadialTable"
        raise TypeError(
            f"w is {kind}; expected {'one vector, as tp has shared_weights' if width else 'None, as tp has no weights'}"
        )
    if isinstance(w, Tabulated):
        if w.table.weight_numel != width:
            raise ValueError(f"w is from a table of {w.table.weight_numel} weights; expected weight_numel, {width}")
        return Weights(w.table._source, {"lengths": w.lengths}, None, w.table, w.check)
    hidden, matrix = shape_of("hidden", w.hidden), shape_of("matrix", w.matrix)
    if w.types is not None:
        shape_of("types", w.types)
    # torch.compile may have made a symbol of any length, and `index` pins it to its value.
    shape = [operator.index(length) for length in matrix]
    if len(shape) != 2 + (w.types is not None) or 0 in shape[:-1]:
        axes = "(width, weight_numel), as there are no types" if w.types is None else "(num_types, width, weight_numel)"
        raise ValueError(f"matrix has shape {tuple(shape)}; expected {axes}, with at least one row")
    if shape[-1] != width:
        right = (*shape[: w.types is not None], *hidden[-1:], width)
        raise ValueError(f"matrix has shape {tuple(shape)}; expected {right}: weight_numel wide")
    return Weights(
        Source(shape[-2], 0 if w.types is None else shape[0]), {"hidden": w.hidden, "matrix": w.matrix}, w.types
    )


def example_of(product: Product, weights: Any) -> Weights:
    """For an argument that only says what kind of weights calls will have."""
    if weights is None:
        return Weights(ARRAY, {})
    if not isinstance(weights, (Radial, Tabulated, RadialTable)):
        raise TypeError(f"weights has type {type_name(weights)}; expected a Radial, a RadialTable or None")
    return unpack(product, Tabulated(weights, None, False) if isinstance(weights, RadialTable) else weights)


def _check_lengths(table: RadialTable, lengths: NDArray[Any]) -> None:
    start = lengths.dtype.type(table.start)
    if not lengths.min(initial=start) >= start:
        at = np.argwhere(~(lengths >= start))[0].tolist()
        raise ValueError(
            f"lengths{at} is {lengths[(*at,)]:g}; expected at least the table's start, {table.start:g}: "
            "fit it from a smaller start, or pass check=False if that edge is padding"
        )


def _check_types(framework: Framework | None, types: Any, hidden: Any) -> None:
    if dtype_name(framework, types) not in ("int32", "int64"):
        raise TypeError(f"types has dtype {dtype_name(framework, types)}; expected int32 or int64")
    right, differ = tuple(hidden.shape[:-1]), framework.differ if framework else operator.ne
    if len(types.shape) != len(right) or any(map(differ, types.shape, right)):
        raise ValueError(f"types has shape {tuple(types.shape)}; expected {right}: one for each row of hidden")


def _check_range(types: NDArray[Any], count: int) -> None:
    if types.min(initial=0) < 0 or types.max(initial=0) >= count:
        at = np.argwhere((types < 0) | (types >= count))[0].tolist()
        raise IndexError(f"types{at} is {types[(*at,)]}; expected 0 <= type < {count}, the matrices in matrix")


def _known(xp: Any, types: Any, count: int, rows: tuple[Any, ...]) -> Any:
    """One axis of types, in which no int64 that is out of range can wrap back into it."""
    return xp.broadcast_to(xp.where((types >= 0) & (types < count), types, -1), rows).reshape((math.prod(rows),))

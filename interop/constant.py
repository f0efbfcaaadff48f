"""Numbers of our own that calls in any library, device and dtype read."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

_ALIVE: WeakValueDictionary[str, Constant] = WeakValueDictionary()


class Constant:
    """One row of float64 numbers, and its copies. A tracer can pass it on by its `key`."""

    def __init__(self, row: NDArray[np.float64], key: str) -> None:
        self.row, self.key = row, key
        self._copies: dict[Hashable, Any] = {}

        def outside_tracing(function: Callable[..., Any], *arguments: Any) -> Any:
            return function(*arguments)

        # torch.compile keeps the result of a function with this mark as a constant, under the function's name.
        outside_tracing.__name__ = f"constant_{key[:16]}"
        outside_tracing.__code__ = outside_tracing.__code__.replace(co_name=outside_tracing.__name__)
        outside_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
        self.outside_tracing = outside_tracing

    def copy(self, place: Hashable, make: Callable[[], Any]) -> Any:
        if place not in self._copies:
            self._copies.setdefault(place, make())
        return self._copies[place]


def constant(numbers: NDArray[np.float64]) -> Constant:
    row = np.array(numbers, np.float64).reshape(1, -1)
    key = hashlib.sha256(row.tobytes()).hexdigest()
    return _ALIVE.setdefault(key, Constant(row, key))


def by_key(key: str) -> Constant:
    return _ALIVE[key]

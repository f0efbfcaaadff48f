"""Read-only numbers, such as a RadialTable's coefficients, with one copy for each library, device and dtype."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .untraced import constant_result

# Not a WeakValueDictionary: a KeyboardInterrupt that arrives during one of its callbacks is lost.
_KNOWN: dict[str, weakref.ref[Constant]] = {}


class Constant:
    """One row of float64 numbers, and its copies. Traced code refers to it by `key`, a hash of the numbers."""

    def __init__(self, row: NDArray[np.float64], key: str) -> None:
        self.row, self.key = row, key
        self._copies: dict[Hashable, Any] = {}

        def outside_tracing(function: Callable[..., Any], *arguments: Any) -> Any:
            return function(*arguments)

        # torch.compile runs a function with this mark as it traces, and stores the result under the function's name.
        # So each Constant needs a function with a name of its own.
        outside_tracing.__name__ = f"constant_{key[:16]}"
        outside_tracing.__code__ = outside_tracing.__code__.replace(co_name=outside_tracing.__name__)
        self.outside_tracing = constant_result(outside_tracing)

    def copy(self, place: Hashable, make: Callable[[], Any]) -> Any:
        """The copy for a library, device and dtype, which `place` names. It is made at first use."""
        if place not in self._copies:
            self._copies.setdefault(place, make())
        return self._copies[place]


def constant(numbers: NDArray[np.float64]) -> Constant:
    """Equal numbers share one Constant, and so its copies."""
    row = np.array(numbers, np.float64).reshape(1, -1)
    key = hashlib.sha256(row.tobytes()).hexdigest()
    for known, reference in _KNOWN.copy().items():
        if (found := reference()) is None:
            _KNOWN.pop(known, None)
        elif known == key:
            return found
    _KNOWN[key] = weakref.ref(new := Constant(row, key))
    return new


def by_key(key: str) -> Constant:
    if (found := _KNOWN[key]()) is None:
        raise KeyError(key)
    return found

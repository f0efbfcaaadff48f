"""Caches in memory, bounded by the bytes that their entries are estimated to hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
V = TypeVar("V")

_ENTRY_BYTES = 512
"""For a key, and the dictionaries' own room."""


class Memo(Generic[V]):
    """Drops its oldest entries first, but always keeps the newest. It takes no lock, which a fork could copy."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.values: dict[Hashable, V] = {}
        self.get = self.values.get
        self._sizes: dict[Hashable, int] = {}
        self._total = 0

    def put(self, key: Hashable, value: V, size: int) -> V:
        self.values[key], self._sizes[key] = value, _ENTRY_BYTES + size
        self._total += _ENTRY_BYTES + size
        if self._total > self.most_bytes:
            # Freeing a quarter at once keeps the time for an entry constant. The recount mends what threads lost.
            sizes = self._sizes.copy()
            self._total = sum(sizes.values())
            for old, old_size in sizes.items():
                if old != key and 4 * self._total > 3 * self.most_bytes:
                    self._sizes.pop(old, None)
                    self.values.pop(old, None)
                    self._total -= old_size
        return value

    def clear(self) -> None:
        self.values.clear()
        self._sizes.clear()
        self._total = 0


def memoized(most_bytes: int, size: Callable[[Any], int]) -> Callable[[Callable[P, V]], Callable[P, V]]:
    """`size` takes the function's result."""

    def decorate(function: Callable[P, V]) -> Callable[P, V]:
        memo = Memo[V](most_bytes)

        @wraps(function)
        def cached(*arguments: P.args, **keywords: P.kwargs) -> V:
            key = (arguments, *keywords.items()) if keywords else arguments
            if (found := memo.get(key)) is None:
                found = function(*arguments, **keywords)
                memo.put(key, found, size(found))
            return found

        return cached

    return decorate


FORMS_BYTES = 64 << 20
"""For each cache of Forms, Plans or code."""

CALLS = Memo[Any](8 << 20)
"""All that is worked out for one set of sizes. Edge counts change from step to step, so most is used once."""

"""Caches in memory, bounded by the bytes that their entries are estimated to hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
V = TypeVar("V")

_ENTRY_BYTES = 512
"""The overhead of an entry: its key, and its place in the dictionaries."""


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
            # Freeing a quarter at once makes the cost amortised constant. Threads race on the total: count again.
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
    """Caches a function. `size` estimates the bytes of a result."""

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
"""The bound on each cache of Forms, Plans or code."""

CALLS = Memo[Any](8 << 20)
"""Calls that are prepared for one set of sizes. It is small, as edge counts change and most are used once."""

"""Settings: the user's choices of how a Form is run."""

from __future__ import annotations

from typing import Any, NamedTuple

from .json_numbers import whole

DEFAULT_LIMIT = 256 << 20
MAX_THREADS = 1024


class Settings(NamedTuple):
    """Exported programs hold these by name, so a new one needs a default that changes nothing."""

    workspace_limit: int | None
    threads: int | None
    deterministic: bool = True
    fusion_limit: int | None = None
    strict: bool = False
    """Whether a workspace limit that equals the default was asked for."""

    @property
    def default_limit(self) -> bool:
        """Whether the limit is only the default, which a call may exceed when it has to."""
        return self.workspace_limit == DEFAULT_LIMIT and not self.strict

    @classmethod
    def from_json(cls, content: Any) -> Settings:
        given = cls(**content)
        counts = given.workspace_limit, given.threads, given.fusion_limit
        limit, threads, fusion_limit = (None if value is None else whole(value) for value in counts)
        threads = threads and min(threads, MAX_THREADS)
        return cls(limit, threads, bool(given.deterministic), fusion_limit, bool(given.strict))

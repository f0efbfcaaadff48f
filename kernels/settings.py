"""Settings: the user's choices of how a Form is run."""

from __future__ import annotations

from typing import Any, NamedTuple

from .cpu.pool import MAX_THREADS
from .text import whole


class Settings(NamedTuple):
    """Exported programs hold these by name, so a new one needs a default that changes nothing."""

    workspace_limit: int | None
    threads: int | None

    @classmethod
    def from_json(cls, content: Any) -> Settings:
        given = cls(**content)
        limit, threads = (None if value is None else whole(value) for value in (given.workspace_limit, given.threads))
        return cls(limit, threads and min(threads, MAX_THREADS))

"""Options: how a call runs."""

from __future__ import annotations

from dataclasses import dataclass

from ._arguments import instance, integer
from .kernels.cpu.pool import MAX_THREADS


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a call runs.

    Args:
        threads: the most CPU threads that a call uses; None for every core that the process may
            run on. It never changes a bit of the result, and CUDA ignores it.
    """

    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None:
            object.__setattr__(self, "threads", integer("threads", self.threads, 1, MAX_THREADS))


_DEFAULT = Options()


def options_or_default(options: Options | None) -> Options:
    return _DEFAULT if options is None else instance("options", options, Options)

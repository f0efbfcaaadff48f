"""Options: how a call runs."""

from __future__ import annotations

from dataclasses import dataclass

from ._arguments import instance, integer
from .kernels.cpu.pool import MAX_THREADS


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a call runs.

    Args:
        workspace_limit: the most bytes of scratch that a call uses; None for no limit. Work is
            tiled to stay under it, which changes rounding only.
        threads: the most CPU threads that a call uses; None for every core that the process may
            run on. It never changes a bit of the result, and CUDA ignores it.
    """

    workspace_limit: int | None = 256 << 20
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, least, most in (("workspace_limit", 0, 1 << 62), ("threads", 1, MAX_THREADS)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, integer(name, getattr(self, name), least, most))

    @property
    def _key(self) -> tuple[int | None, int | None]:
        """The fields of `Settings`."""
        return self.workspace_limit, self.threads


_DEFAULT = Options()


def options_or_default(options: Options | None) -> Options:
    return _DEFAULT if options is None else instance("options", options, Options)

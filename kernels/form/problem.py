"""The Problem: all that decides which kernels are generated, and so the key of the kernel cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from .form import Form

Groups = tuple[tuple[str, ...], ...]
"""The partials that may share a sweep."""


@dataclass(frozen=True)
class Problem:
    """A Form, known by a text that determines it. The Form is built only if no cache knows the text."""

    text: str
    owners: tuple[str, ...]
    dtype: str
    form: Callable[[], Form] = field(compare=False, repr=False)
    atomics: bool = False
    groups: Groups | None = None
    scatters: bool = True

"""Registers the handlers with XLA, under the names that exported programs hold."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import jax

from . import abi, frames, handlers

# What a target takes and gives can never change. Add a name with the next version, and keep these.
OPERATION = "gpuconv_operation_v1"
SORT = "gpuconv_sort_v1"

_HANDLERS = {OPERATION: handlers.operation, SORT: handlers.sort}


@cache
def entry(target: str, platform: str) -> Any:
    """The C function that XLA calls. It lives as long as the process."""
    return abi.Function(partial(frames.answer, partial(_HANDLERS[target], platform)))


def register() -> None:
    for target in _HANDLERS:
        for platform, known_as in (("cpu", "cpu"), ("cuda", "CUDA")):
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(entry(target, platform)), platform=known_as)

"""Accelerates a model for the length of one call, and says so."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.nn import Module

from _gpuconv_hooks.run import note_success, say

from .._models.swap import Role
from ..interop.untraced import untraced
from ..nn._watch import intercepted
from . import versions
from .switch import Switch


class _State:
    def __init__(self) -> None:
        self.structure: list[Any] = []
        """The plain model that `switch` was made for."""
        self.switch: Switch | None = None
        self.calls = 0
        """How many are running, one inside another or in several threads."""


_STATES: WeakKeyDictionary[Module, _State] = WeakKeyDictionary()
_LOCK = threading.RLock()


@contextmanager
def accelerated(model: Module, tool: str, tabulate: bool) -> Iterator[None]:
    if reason := _stays_plain(model):
        say(f"warning: a call of {type(model).__name__} is not accelerated, as {reason}")
        yield
        return
    with _LOCK:
        state = _STATES.setdefault(model, _State())
        if not state.calls:
            _prepare(state, model, tool, tabulate)
        state.calls += 1
    try:
        _turn(state, 0)
        yield
    finally:
        _turn(state, -1)


def _stays_plain(model: Module) -> str | None:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()):  # type: ignore[attr-defined,no-untyped-call]
        return "it is being traced, and the trace must not need gpuconv"
    if getattr(model, "_is_replica", False):
        return "DataParallel copies the model for each call: use DistributedDataParallel"
    return None


@untraced
def _turn(state: _State, more_calls: int) -> None:
    with _LOCK:
        state.calls += more_calls
        if state.switch is not None:
            state.switch.turn(state.calls > 0)


@untraced
def _prepare(state: _State, model: Module, tool: str, tabulate: bool) -> None:
    """Make a Switch if this is the first call, or if the program has changed the model since the last."""
    structure = [(ref(module), type(module), intercepted(module)) for module in model.modules()]
    if structure == state.structure:
        return
    state.structure, state.switch, name = [], None, type(model).__name__
    if any(isinstance(module, Role) for module in model.modules()):
        say(f"{name} is already accelerated, and is left as it is")
        note_success()
    else:
        try:
            versions.check(tool)
            # What is made here outlives the call, which may be in inference mode.
            with torch.inference_mode(False):
                state.switch = Switch(model, tabulate)
        except ValueError as error:
            say(f"warning: {name} is not accelerated: {error}")
        else:
            parts = ", ".join(f"{count} with {what}" for what, count in state.switch.replaced.items())
            say(f"accelerated {name} of {tool} {versions.version(tool)}, replacing modules: {parts}")
            note_success()
    state.structure = structure

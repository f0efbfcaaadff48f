"""Hides probes from the caller's transforms, and undoes what they change in live modules."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch.nn import Module

from ...interop.torch import private
from ..call import version

# Attributes that are never restored, because another thread may be setting them.
_SHARED = ("_gpuconv_table", "training")


class Snapshot:
    """The attributes and buffers of some modules, and the state of the random numbers."""

    def __init__(self, modules: Sequence[Module], device: torch.device) -> None:
        # A scripted module keeps its state elsewhere.
        own = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
        self._groups: list[dict[str, Any]] = [*map(vars, own), *(module._buffers for module in own if module._buffers)]
        self._copies = list(map(dict, self._groups))
        buffers = [one for group in self._groups[len(own) :] for one in group.values() if one is not None]
        self._buffers = [(one, version(one), one.detach().clone()) for one in buffers]
        self._device, self._states = device, [torch.get_rng_state()]
        if device.type == "cuda":
            self._states.append(torch.cuda.get_rng_state(device))
        self.random = False
        """To be set if the modules draw random numbers. If not, the generator is left alone for other threads."""

    def changed(self) -> bool:
        return bool(self._differences()) or any(version(one) != before for one, before, _ in self._buffers)

    def _differences(self) -> list[tuple[dict[str, Any], dict[str, Any], str]]:
        now, before = (list(chain.from_iterable(map(dict.values, side))) for side in (self._groups, self._copies))
        if len(now) == len(before) and all(map(operator.is_, now, before)):
            return []
        return [
            (group, copy, name)
            for group, copy in zip(self._groups, self._copies, strict=True)
            for name in {*group, *copy}.difference(_SHARED)
            if group.get(name, self) is not copy.get(name, self)
        ]

    def restore(self) -> None:
        if self.changed():
            for group, copy, name in self._differences():
                if name in copy:
                    group[name] = copy[name]
                else:
                    del group[name]
            for buffer, _, values in self._buffers:
                buffer.data.copy_(values)
        if self.random:
            torch.set_rng_state(self._states[0])
            if self._device.type == "cuda":
                torch.cuda.set_rng_state(self._states[1], self._device)


@contextmanager
def isolated(modules: Sequence[Module], device: torch.device) -> Iterator[Snapshot]:
    """A context for probes: autograd is on, and the tensors that it saves are hidden from activation checkpointing."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    with (
        private.no_transforms(),
        torch.inference_mode(False),
        torch.enable_grad(),
        hooks if private.saved_tensors_hooks(False) else nullcontext(),
    ):
        snapshot = Snapshot(modules, device)
        try:
            yield snapshot
        finally:
            snapshot.restore()

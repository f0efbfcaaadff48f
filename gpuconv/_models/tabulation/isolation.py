"""Hides probes from the caller's transforms, and undoes what they change in live modules and in what those hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from operator import is_, setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ...interop.torch import private
from ..call import version
from .reach import UNSET, Reach, read

# Attributes that are never restored, because another thread may be setting them.
_SHARED = ("_gpuconv_table", "training")


class Snapshot:
    """The state that Python can reach from some modules, and that of the random numbers."""

    def __init__(self, modules: Sequence[Module], device: torch.device) -> None:
        reach = Reach(modules)
        self.custom = reach.custom
        self._groups, self._copies = reach.dicts, list(map(dict, reach.dicts))
        self._collections = [(one, list(one)) for one in reach.collections]
        self._fields = [(owner, name, read(owner, name)) for owner, name in reach.fields]
        self._tensors = [(one, version(one), one.detach().clone()) for one in reach.arrays if isinstance(one, Tensor)]
        self._arrays = [(one, one.copy()) for one in reach.arrays if isinstance(one, np.ndarray)]
        self._device, self._states = device, [torch.get_rng_state()]
        if device.type == "cuda":
            self._states.append(torch.cuda.get_rng_state(device))
        self.random = False
        """To be set if the modules may draw random numbers. If not, the generator is left alone for other threads."""

    def changed(self) -> bool:
        # Only its values show an edit of a tensor through `.data`. Reading them waits for a GPU: spare stock models.
        return any(self._repairs(by_value=bool(self.custom)))

    def _repairs(self, by_value: bool) -> Iterator[Callable[[], object]]:
        """A function that undoes each change."""
        now, before = (list(chain.from_iterable(map(dict.values, side))) for side in (self._groups, self._copies))
        if not _identical(now, before):
            for group, copy in zip(self._groups, self._copies, strict=True):
                for key in {*group, *copy}.difference(_SHARED):
                    if group.get(key, UNSET) is not (value := copy.get(key, UNSET)):
                        yield partial(group.pop, key) if value is UNSET else partial(setitem, group, key, value)
        for collection, items in self._collections:
            if not _identical(collection, items):
                yield partial(_refill, collection, items)
        for owner, name, value in self._fields:
            if read(owner, name) is not value:
                yield partial(delattr, owner, name) if value is UNSET else partial(setattr, owner, name, value)
        for array, numbers in self._arrays:
            if array.tobytes() != numbers.tobytes():
                yield partial(np.copyto, array, numbers)
        for tensor, edits, values in self._tensors:
            if version(tensor) != edits or (by_value and not _same_values(tensor, values)):
                yield partial(_overwrite, tensor, values)

    def restore(self) -> None:
        for repair in list(self._repairs(by_value=True)) if self.changed() else ():
            repair()
        if self.random:
            torch.set_rng_state(self._states[0])
            if self._device.type == "cuda":
                torch.cuda.set_rng_state(self._states[1], self._device)


def _identical(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _same_values(now: Tensor, before: Tensor) -> bool:
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return False
    return torch.equal(now, before) or torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        tensor.data.copy_(values)
    else:
        tensor.data = values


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

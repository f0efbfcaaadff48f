"""Notices when tensors that a module has read once get other values, as by `copy_` or DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..interop.torch import concrete


def version(tensor: Tensor) -> int:
    """Rises with each edit in place, but for those through `.data` or in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


class Watch:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._stamps = _stamps(tensors)
        self._values = [tensor.detach().clone() for tensor in tensors]

    def changed(self, tensors: Sequence[Tensor]) -> bool:
        """Values are read only after an edit. A broadcast is one on every step, and seldom changes them."""
        if (stamps := _stamps(tensors)) == self._stamps or not all(map(concrete, tensors)):
            return False
        pairs = zip(tensors, self._values, strict=False)
        if len(tensors) != len(self._values) or any(
            old.is_meta or not torch.equal(new, old.to(new)) for new, old in pairs
        ):
            return True
        self._stamps = stamps
        return False


def _stamps(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(id(tensor), version(tensor)) for tensor in tensors]

"""A torch module whose pickles say which format they have."""

from __future__ import annotations

from typing import Any

import torch

from .._immutable import check_format

_FORMAT = 1


class Versioned(torch.nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        check_format(self, rest.pop("_format"), _FORMAT)
        super().__setstate__(rest)  # type: ignore[no-untyped-call]

"""A torch module whose pickles say which format they have."""

from __future__ import annotations

from typing import Any

import torch

_FORMAT = 1


class Versioned(torch.nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        if (version := rest.pop("_format")) != _FORMAT:
            name = type(self).__name__
            raise ValueError(f"the pickled {name} has format {version}; expected {_FORMAT}: upgrade gpuconv")
        super().__setstate__(rest)  # type: ignore[no-untyped-call]

"""The shapes of the operator's results, where lengths may be symbolic or depend on data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.form.operation import Operation
from . import private


def of_results(operation: Operation, values: Sequence[Tensor], csr: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """The shapes. This also tells the tracer which lengths are equal, as it must see that gradients fit values."""
    axes = values[0].ndim - 2
    # torch broadcasts the batch axes: the Operation would test `length == 1`, which fails if that depends on data.
    batch = torch.broadcast_shapes(*(tensor.shape[:axes] for tensor in (*values, *csr)))  # type: ignore[no-untyped-call]
    members = [value.shape[axes:] for value in values], [array.shape[axes:] for array in csr]
    counts, form = operation.counts(*members), operation.form
    for name, shape in zip(form.inputs, members[0], strict=True):
        expect(name, shape, (counts[form[name].index], form[name].width))
    return [(*batch, *shape) for shape in operation.result_shapes(*members)]


def expect(name: str, shape: Sequence[Any], right: Sequence[Any]) -> None:
    def message() -> str:
        return f"{name} has shape {tuple(shape)}; expected {tuple(right)}"

    private.check(len(shape) == len(right), message)
    for length, expected in zip(shape, right, strict=True):
        private.check(length == expected, message)

"""What a Form means: a slow float64 NumPy evaluator that shares nothing with the generator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .form import EDGE, Form, Operand

_EDGES_AT_ONCE = 512


def evaluate(
    form: Form,
    values: Mapping[str, NDArray[Any]],
    indices: Mapping[str, NDArray[Any]],
    counts: Mapping[str, int],
) -> dict[str, NDArray[np.float64]]:
    """Return each wanted partial. `indices` hold one row number per edge, all within `counts`."""
    results = {name: np.zeros((counts[form[name].index], form[name].width)) for name in form.wanted}
    for first in range(0, counts[EDGE], _EDGES_AT_ONCE):
        edges = np.arange(first, min(first + _EDGES_AT_ONCE, counts[EDGE]))
        rows = {EDGE: edges} | {name: index[edges] for name, index in indices.items()}
        gathered = {name: values[name][rows[form[name].index]].astype(np.float64) for name in form.inputs}
        for name in form.wanted:
            np.add.at(results[name], rows[form[name].index], _per_edge(form, name, gathered, len(edges)))
    return results


def _per_edge(form: Form, name: str, gathered: Mapping[str, NDArray[Any]], edges: int) -> NDArray[np.float64]:
    result = np.zeros((edges, form[name].width))
    for path in form.paths:
        for at, slot in enumerate(path.slots):
            if slot.operand != name:
                continue
            target = segment_view(form[name], slot.segment, result)
            others = [
                (position, segment_view(form[other.operand], other.segment, gathered[other.operand]))
                for position, other in enumerate(path.slots)
                if position != at
            ]
            for components, value in path.coefficients:
                term = np.full((edges, form.channels(path)), value)
                for position, factor in others:
                    term *= factor[:, :, components[position]]
                target[:, :, components[at]] += term.sum(axis=1, keepdims=True) if form[name].broadcast else term
    return result


def segment_view(operand: Operand, number: int, rows: NDArray[Any]) -> NDArray[Any]:
    """One segment of `rows`, as [row, channel, component]."""
    channels, components = operand.segments[number]
    flat = rows[:, operand.offsets[number] : operand.offsets[number + 1]]
    if operand.interleaved:
        return flat.reshape(len(rows), channels, components)
    return flat.reshape(len(rows), components, channels).swapaxes(1, 2)

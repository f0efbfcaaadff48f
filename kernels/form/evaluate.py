"""What a Form means: a slow float64 NumPy evaluator that shares nothing with the generator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .form import EDGE, SHARED, Form, Operand
from .terms import TYPES, Term

_NUMBERS_AT_ONCE = 1 << 22

Rows = NDArray[np.float64]
"""An operand's row for each edge, or one row that all share."""


def evaluate(
    form: Form, values: Mapping[str, NDArray[Any]], indices: Mapping[str, NDArray[Any]], counts: Mapping[str, int]
) -> dict[str, Rows]:
    """Return each wanted partial. `indices` hold one row number per edge, all within `counts`, and TYPES if needed."""
    counts = {**counts, SHARED: 1}
    results = {name: np.zeros((counts[form[name].index], form[name].width)) for name in form.wanted}
    at_once = max(1, min(512, _NUMBERS_AT_ONCE // max(1, *(operand.width for operand in form.operands))))
    for first in range(0, counts[EDGE], at_once):
        edges = np.arange(first, min(first + at_once, counts[EDGE]))
        rows = {EDGE: edges, SHARED: 0 * edges[:1]} | {name: index[edges] for name, index in indices.items()}
        known = {name: values[name][rows[form[name].index]].astype(np.float64) for name in form.inputs}
        sums = {name: np.zeros((len(rows[form[name].index]), form[name].width)) for name in form.active}
        for name, definition in form.defined.items():
            known[name] = np.zeros((len(edges), form[name].width))
            for term in definition.terms if name in form.read else ():
                _add_partial(term, definition.result(term), known[name], known, rows.get(TYPES))
        _add_paths(form, known, sums, len(edges))
        for name, definition in reversed(form.defined.items()):
            for term, at in form.active_sources(definition):
                _add_partial(term, at, sums[term.spans[at].operand], known | {name: sums[name]}, rows.get(TYPES))
        for name in form.wanted:
            np.add.at(results[name], rows[form[name].index], sums[name])
    return results


def _add_paths(form: Form, known: Mapping[str, Rows], sums: Mapping[str, Rows], edges: int) -> None:
    for path in form.paths:
        for at, slot in enumerate(path.slots):
            if slot.operand not in sums:
                continue
            target = segment_view(form[slot.operand], slot.segment, sums[slot.operand])
            others = [
                (position, segment_view(form[other.operand], other.segment, known[other.operand]))
                for position, other in enumerate(path.slots)
                if position != at
            ]
            for components, value in path.coefficients:
                term = np.full((edges, form.channels(path)), value)
                for position, factor in others:
                    term *= factor[:, :, components[position]]
                target[:, :, components[at]] += _summed_to(term, target.shape[:2])


def _summed_to(array: Rows, shape: tuple[int, ...]) -> Rows:
    return np.asarray(array.sum(axis=tuple(axis for axis, length in enumerate(shape) if length == 1), keepdims=True))


def _add_partial(term: Term, at: int, target: Rows, known: Mapping[str, Rows], types: NDArray[Any] | None) -> None:
    # Only the span `at` can be unknown, and only if the term is linear in it: then just its shape is used.
    arrays = [known.get(span.operand, target) for span in term.spans]
    places = [(np.arange(len(a))[:, None, None], term.elements(n, a.shape[1], types)) for n, a in enumerate(arrays)]
    shared = len(target) == len(places[at][1]) == 1
    value = term.partial(at, [array[place] for array, place in zip(arrays, places, strict=True)], shared)
    np.add.at(target, places[at], value.sum(axis=0, keepdims=True) if shared else value)


def segment_view(operand: Operand, number: int, rows: NDArray[Any]) -> NDArray[Any]:
    """One segment of `rows`, as [row, channel, component]."""
    channels, components = operand.segments[number]
    flat = rows[:, operand.offsets[number] : operand.offsets[number + 1]]
    if operand.interleaved:
        return flat.reshape(len(rows), channels, components)
    return flat.reshape(len(rows), components, channels).swapaxes(1, 2)

"""What a Form means: a slow float64 NumPy evaluator that shares nothing with the generator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .form import EDGE, SHARED, Form, Operand
from .terms import TYPES, Mix, Spline, Spread, Term

_NUMBERS_AT_ONCE = 1 << 22

Rows = NDArray[np.float64]
"""One for each edge, or one for all."""


def evaluate(
    form: Form,
    values: Mapping[str, NDArray[Any]],
    indices: Mapping[str, NDArray[Any]],
    counts: Mapping[str, int],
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
                _add_partial(term, definition.own(term), known[name], known, rows.get(TYPES))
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
    def columns(number: int, width: int) -> NDArray[np.intp]:
        """[edge, channel, component]"""
        span = term.spans[number]
        channels, components = np.ogrid[: span.channels, : term.length(number)]
        found = (span.offset + channels * span.channel_stride + components * span.component_stride)[None]
        if isinstance(term, Mix) and term.types and number == 1 and types is not None:
            return found + (types * (width // term.types))[:, None, None]  # type: ignore[no-any-return]
        return found  # type: ignore[no-any-return]

    def read(number: int) -> Rows:
        rows = known[term.spans[number].operand]
        return rows[np.arange(len(rows))[:, None, None], columns(number, rows.shape[1])]

    where = columns(at, target.shape[1])
    if isinstance(term, Mix):
        if at == 1 and len(target) == len(where) == 1:
            value = np.tensordot(read(0), read(2), ([0, 2], [0, 2]))[None]
        elif at == 1:
            value = read(0) @ read(2).swapaxes(1, 2)
        else:
            value = read(1) @ read(2) if at == 0 else read(1).swapaxes(1, 2) @ read(0)
    elif isinstance(term, Spread):
        members = _members(term)
        value, where = (read(1)[:, members], where) if at == 0 else (read(0), where[:, members])
    else:
        value = _spline(term, term.order + (at == 2), read(1)[0], read(2)[:, 0, 0])[:, :, None]
        for number in range(3, len(term.spans)):
            value = value if number == at else value * read(number)
        value = (value * read(0)).sum(axis=1, keepdims=True) if at else value
    if len(target) == len(where) == 1:
        value = value.sum(axis=0, keepdims=True)
    np.add.at(target, (np.arange(len(target))[:, None, None], where), value)


def _members(term: Spread) -> NDArray[np.intp]:
    if term.pattern == "same":
        return np.arange(term.spans[0].channels)
    pairs = np.triu_indices(term.sides[0], 1) if term.triangular else np.indices(term.sides).reshape(2, -1)
    return np.asarray(pairs[int(term.pattern == "second")])


def _spline(term: Spline, order: int, table: Rows, lengths: Rows) -> Rows:
    """By differences of the coefficients, and de Boor's algorithm."""
    degree, bounds, intervals = term.knots
    result = np.where((lengths >= bounds[0])[:, None], 0.0, np.full((1, table.shape[1]), np.nan))
    first = 0
    for begin, end, count in zip(bounds, bounds[1:], intervals, strict=False):
        inside = (begin <= lengths) & (lengths <= end)
        place = (lengths[inside] - begin) * count / (end - begin)
        cell = np.minimum(place.astype(int), count - 1)
        points = np.diff(table[first + cell[:, None] + np.arange(degree + 1)], order, axis=1)
        for left in range(degree - order, 0, -1):
            share = (((place - cell)[:, None] + np.arange(left - 1, -1, -1)) / left)[:, :, None]
            points = (1 - share) * points[:, :-1] + share * points[:, 1:]
        result[inside] = points.sum(axis=1) * (count / (end - begin)) ** order
        first += count + degree
    return result


def segment_view(operand: Operand, number: int, rows: NDArray[Any]) -> NDArray[Any]:
    """One segment of `rows`, as [row, channel, component]."""
    channels, components = operand.segments[number]
    flat = rows[:, operand.offsets[number] : operand.offsets[number + 1]]
    if operand.interleaved:
        return flat.reshape(len(rows), channels, components)
    return flat.reshape(len(rows), components, channels).swapaxes(1, 2)

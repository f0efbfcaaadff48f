"""A table's spline as one polynomial for each interval, which NumPy evaluates in a few steps."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._radial.fitting import Reals
from ...kernels.form.terms import Knots, basis_polynomials

Pieces = tuple[Reals, Reals]
"""Where each interval starts, and (intervals, powers of the distance from there, values and then slopes)."""


def pieces(knots: Knots, coefficients: Reals) -> Pieces:
    """The polynomials of a spline. An extra one, which is zero, starts just past the cutoff."""
    starts, blocks, first, powers = [], [], 0, np.arange(knots.degree + 1)
    for (begin, end), count in zip(pairwise(knots.bounds), knots.intervals, strict=True):
        windows = sliding_window_view(coefficients[first : first + count + knots.degree], len(powers), axis=0)
        values = windows @ (np.array(basis_polynomials(knots.degree, 0)) * (count / (end - begin)) ** powers)
        blocks.append(np.concatenate([values, np.roll(values * powers, -1, axis=2)], axis=1).swapaxes(1, 2))
        starts.append(np.linspace(begin, end, count, endpoint=False))
        first += count + knots.degree
    beyond = np.nextafter(knots.bounds[-1:], np.inf)
    return np.concatenate([*starts, beyond]), np.concatenate([*blocks, np.zeros_like(blocks[0][:1])])


def values_and_slopes(knots: Knots, coefficients: Reals, lengths: Reals) -> Reals:
    """(2, lengths, weights), from the start to the cutoff. One matrix product is faster than gathering wide rows."""
    sections = np.reshape(knots.entry()[1:], (-1, 4))
    begin, scale, first, last = sections[sections[1:, 0].searchsorted(lengths, side="right")].T
    place = (lengths - begin) * scale
    cell = np.clip(np.floor(place), 0, last)
    rows = (first + cell).astype(int)[:, None] + np.arange(knots.degree + 1)
    basis = np.zeros((2, len(lengths), knots.rows))
    for order in (0, 1):
        powers = np.vander(place - cell, knots.degree + 1 - order, increasing=True) * scale[:, None] ** order
        np.put_along_axis(basis[order], rows, powers @ np.transpose(basis_polynomials(knots.degree, order)), axis=1)
    return basis @ coefficients


def evaluate(spline: Pieces, lengths: Reals) -> Reals:
    starts, polynomials = spline
    at = starts[1:].searchsorted(lengths, side="right")
    powers = np.vander(lengths - starts[at], polynomials.shape[1], increasing=True)
    rows: Reals = np.einsum("lp,lpw->lw", powers, polynomials[at])
    return rows

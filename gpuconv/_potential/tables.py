"""Tables of a potential's radial functions, for the pairs of species that are present.

A table reaches down to the length 0, so atoms in a collision need no other code. Rows that no edge uses cost no cache.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from .._radial import fitting
from .._radial.fitting import Curve, Fit, Reals
from ..kernels.form.terms import Knots
from ..kernels.memo import FORMS_BYTES, Memo
from ..kernels.runtime import disk
from .radial import RadialFunction

ACCURACY = {"float32": (5, 2e-6), "float64": (7, 2e-9)}
"""The splines' degree, and their error over the largest value or slope of each stretch of lengths."""

# Functions are often far larger at short lengths. Each stretch, in cutoffs, is as accurate as its own size asks.
_STRETCHES = (0.15, 0.3)
_RANK_STEP, _SAMPLES = 16, 256

_fits = Memo[Fit](FORMS_BYTES)


def fits_of(radial: RadialFunction, pairs: Sequence[tuple[int, int]], dtype: str) -> list[Fit]:
    """A spline of the function's features for each (sender, receiver). Pairs of one kind get one and the same."""
    digest, kinds = hashlib.sha256(pickle.dumps(radial)).hexdigest(), dict[Hashable, Fit]()
    for pair in pairs:
        if (kind := radial.kind(*pair)) not in kinds:
            if (fit := _fits.get(key := f"radial {digest} {kind} {ACCURACY[dtype]}")) is None:
                fit = pickle.loads(disk.cached(key, partial(_pickled_fit, radial, *pair, dtype)))
                _fits.put(key, fit, fit.coefficients.nbytes)
            kinds[kind] = fit
    return [kinds[radial.kind(*pair)] for pair in pairs]


def _pickled_fit(radial: RadialFunction, sender: int, receiver: int, dtype: str) -> bytes:
    *kinks, cutoff = radial.bounds(sender, receiver)
    (degree, tolerance), sizes = ACCURACY[dtype], np.linalg.norm(radial.matrix, axis=1)
    # A feature counts for as much as it moves the result.
    sizes = np.maximum(sizes, 1e-3 * sizes.max()) if sizes.any() else np.ones_like(sizes)
    ends = [
        0.0,
        *(share * cutoff for share in _STRETCHES if all(abs(share * cutoff - k) > 0.01 * cutoff for k in kinks)),
    ]
    parts = []
    for begin, end in pairwise([*ends, cutoff]):
        bounds = begin, *(kink for kink in kinks if begin < kink < end), end
        curve = Curve(lambda lengths: radial.features(lengths, sender, receiver) * sizes, bounds, samples=_SAMPLES)
        try:
            parts += fitting.fit([curve], tolerance, (degree,))
        except ValueError as error:
            raise ValueError(
                f"a radial function of the model cannot be tabulated in {dtype} from {begin:g} to {end:g} Å; expected "
                "it to be finite and smooth: gpuconv.accelerate runs a model with no tables"
            ) from error
    bounds = (0.0, *(length for part in parts for length in part.knots.bounds[1:]))
    knots = Knots(degree, bounds, tuple(count for part in parts for count in part.knots.intervals))
    return pickle.dumps(Fit(knots, np.concatenate([part.coefficients for part in parts]) / sizes, tolerance, tolerance))


def narrowed(fits: Sequence[Fit], groups: Sequence[slice], dtype: str) -> list[Reals] | None:
    """For each group of columns, fewer orthonormal rows that span it as accurately as it is fitted, if there are any.

    Smooth functions of one length have a low rank, however many channels they fill.
    """
    bases, rank = [], 0
    for columns in groups:
        rows = np.concatenate([rows for fit in fits for rows in _normalized(fit.knots, fit.coefficients[:, columns])])
        basis = np.linalg.svd(rows, full_matrices=False)[2]
        left_out = np.sqrt(np.cumsum((rows @ basis[::-1].T) ** 2, axis=1).max(axis=0))
        rank = max(rank, 1, int(np.count_nonzero(left_out > ACCURACY[dtype][1])))
        bases.append(basis)
    rank += -rank % _RANK_STEP
    return [basis[:rank] for basis in bases] if all(rank < len(basis) for basis in bases) else None


def _normalized(knots: Knots, coefficients: Reals) -> list[Reals]:
    """The values and the slopes of each section, each over its largest."""
    sections = np.split(coefficients, np.cumsum([count + knots.degree for count in knots.intervals])[:-1])
    both = (rows for section in sections for rows in (section, np.diff(section, axis=0)))
    return [rows / (np.linalg.norm(rows, axis=1).max() or 1.0) for rows in both]

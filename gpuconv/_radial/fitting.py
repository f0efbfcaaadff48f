"""Fits uniform B-splines to a function, and measures how far they are from it.

Slopes decide the size of a table, so the fit minimises their error, by least squares on the differences between
neighbouring samples. It passes through the function at the ends of each section, so that no energy jumps there.
Errors are measured on four times as many points as were fitted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.form.terms import Knots, basis_polynomials

Reals = NDArray[np.float64]

DEGREES = (5, 7)
# The higher degree costs two more multiply-adds for each weight. It is tried only if the table is too large to stay in
# a core's cache, and is kept only if it saves a good share of the rows.
_CACHED_BYTES = 512 << 10
_WORTHWHILE = 0.3
_MOST_INTERVALS = 1024
_FITTED, _MEASURED = 4, 16
"""Samples in each interval."""
# The largest error may lie between samples.
_MARGIN = 1.1
# One kink spoils a few intervals. A function that fails in this many sixteenths of a section has no one place to blame.
_WIDESPREAD = 6
_NUMBERS_AT_ONCE = 1 << 20
_LEAST_VALUE = 1e-303


class Curve(NamedTuple):
    """A function to fit."""

    function: Callable[[Reals], Any]
    bounds: tuple[float, ...]
    """The start, the breaks and the cutoff."""
    name: str = "function"
    samples: int = 2048
    """The fewest at which each section is measured. A function that is known to be smooth needs fewer."""


class Fit(NamedTuple):
    knots: Knots
    coefficients: Reals
    value_error: float
    slope_error: float


class _Section(NamedTuple):
    coefficients: Reals
    value_error: float
    slope_error: float
    worst: float
    """The length at which the slope is furthest off."""
    roughness: Reals
    """In each sixteenth of the section, the most that the slope's error changes from one sample to the next.

    The error itself would not tell where a fault is: with both ends pinned, one jump tilts the whole spline.
    """

    @property
    def error(self) -> float:
        return max(self.value_error, self.slope_error)


class _Unfitted(ValueError):
    pass


def fit(curves: Sequence[Curve], tolerance: float, degrees: Sequence[int] = DEGREES) -> list[Fit]:
    """A spline for each curve, all of one degree."""
    targets = [_Target(curves[0])]
    targets += [_Target(curve, targets[0].width) for curve in curves[1:]]
    best: list[Fit] = []
    failure = None
    for degree in degrees:
        try:
            found = [_spline(target, degree, tolerance) for target in targets]
        except _Unfitted as error:
            failure = failure or error
            continue
        if not best or _size(found) <= (1 - _WORTHWHILE) * _size(best):
            best = found
        if 4 * _size(best) <= _CACHED_BYTES:
            break
    if not best:
        raise ValueError(str(failure))
    for one, target in zip(best, targets, strict=True):
        if not math.isfinite(largest_number(one.knots, one.coefficients) * target.unit):
            raise ValueError(
                f"{target.name} reaches {target.value * target.unit:.1e}, at which its spline or the slopes overflow "
                "float64; expected smaller weights: scale them down"
            )
        one.coefficients[:] *= target.unit
    return best


def _spline(target: _Target, degree: int, tolerance: float) -> Fit:
    # What overflows shows as an error that is not finite.
    with np.errstate(all="ignore"):
        sections = [_refined(target, section, degree, tolerance) for section in pairwise(target.bounds)]
    knots = Knots(degree, target.bounds, tuple(len(section.coefficients) - degree for section in sections))
    errors = max(section.value_error for section in sections), max(section.slope_error for section in sections)
    return Fit(knots, np.concatenate([section.coefficients for section in sections]), *errors)


def _size(fits: Sequence[Fit]) -> int:
    return sum(one.coefficients.size for one in fits)


def largest_number(knots: Knots, coefficients: Reals) -> float:
    """A bound on what a kernel meets as it computes values and slopes. It is NaN if a coefficient is."""
    scale = max(
        count / (end - begin) for count, (begin, end) in zip(knots.intervals, pairwise(knots.bounds), strict=True)
    )
    return float(np.abs(coefficients).max(initial=1.0)) * max(1.0, 2 * scale)


class _Target:
    """The function, checked, with its largest value and slope."""

    def __init__(self, curve: Curve, width: int = 0) -> None:
        self._function, self.bounds, self.name, self.samples = curve
        bounds, self.width, self.single = curve.bounds, width, True
        self.unit = 1.0
        """A power of two that values are divided by, so that the fit of a huge function does not overflow."""
        self(np.array([bounds[0], (bounds[0] + bounds[1]) / 2]))
        self.value = self.slope = float(np.finfo(float).tiny)
        self.varies = False
        """Whether it takes many values, as a function with a few steps does not."""
        zero = True
        for section in pairwise(bounds):
            for lengths in self.runs(_lengths(section, np.linspace(0, 1, self.samples + 1))):
                values = self(lengths)
                self.value, zero = max(self.value, float(np.abs(values).max())), zero and not values.any()
                unit = 2.0 ** max(0, math.frexp(self.value)[1] - 1)
                self.unit, self.value, values = self.unit * unit, self.value / unit, values / unit
                self.varies |= bool(np.diff(values, axis=0).any(axis=1).mean() > 0.5)
                self.slope = max(self.slope / unit, float(np.abs(_slopes(lengths, values)).max()))
        if not zero and self.value < _LEAST_VALUE:
            raise ValueError(
                f"{self.name} stays below {_LEAST_VALUE:g}; expected larger weights: its errors would underflow"
            )
        # Errors are relative to the largest slope, which needs a floor where the function is nearly constant.
        self.slope = max(self.slope, 1e-3 * self.value / (bounds[-1] - bounds[0]))

    def __call__(self, lengths: Reals) -> Reals:
        with np.errstate(all="ignore"):
            values = np.asarray(self._function(lengths.copy()))
        if values.dtype.kind not in "fiub":
            raise TypeError(f"{self.name} returned dtype {values.dtype}; expected float64")
        width = self.width or (values.shape[1] if values.ndim == 2 else 0)
        if values.shape != (len(lengths), width) or not width:
            right = f"({len(lengths)}, {width or 'weight_numel'})"
            raise ValueError(f"{self.name} returned shape {values.shape} for {len(lengths)} lengths; expected {right}")
        with np.errstate(over="ignore"):
            values = values.astype(np.float64, copy=False)
            self.width, self.single = width, self.single and bool((values.astype(np.float32) == values).all())
        if len(bad := lengths[~np.isfinite(values).all(axis=1)]):
            raise ValueError(
                f"{self.name} is not finite at length {bad[0]:.6g}; expected finite weights: {self._remedy(bad[0])}"
            )
        scaled: Reals = values / self.unit
        return scaled

    def _remedy(self, bad: float) -> str:
        lengths = np.linspace(self.bounds[0], self.bounds[-1], 64)
        with np.errstate(all="ignore"):
            finite = np.isfinite(np.asarray(self._function(lengths.copy()))).all(axis=-1)
        if not finite.any():
            return "it has none at any length that was tried"
        if not finite[lengths < bad].any():
            return "pass a larger `start`"
        if not finite[lengths > bad].any():
            return "pass a smaller `cutoff`"
        return "it is finite on both sides, so mend it there"

    def runs(self, lengths: Reals) -> Iterator[Reals]:
        """Each starts with the last of the one before."""
        step = max(64, _NUMBERS_AT_ONCE // self.width)
        return (lengths[first : first + step + 1] for first in range(0, len(lengths) - 1, step))


def _lengths(section: tuple[float, float], shares: Reals) -> Reals:
    """The ends lie just inside: the function may jump at either."""
    begin, end = section
    return np.clip(begin + (end - begin) * shares, np.nextafter(begin, end), np.nextafter(end, begin))


def _shares(intervals: int, samples: int) -> Reals:
    """Evenly from 0 to 1, and closer together at the ends, where a spline's errors are largest."""
    ends = 0.25 ** np.arange(1, 3) / (intervals * samples)
    return np.sort(np.concatenate([np.linspace(0, 1, intervals * samples + 1), ends, 1 - ends]))


def _slopes(lengths: Reals, values: Reals) -> Reals:
    return np.diff(values, axis=0) / np.diff(lengths)[:, None]


def _basis(section: tuple[float, float], intervals: int, degree: int, lengths: Reals) -> tuple[slice, Reals]:
    """The B-splines that are not zero at some sorted lengths, and their values."""
    place = (lengths - section[0]) * (intervals / (section[1] - section[0]))
    cell = np.minimum(place.astype(int), intervals - 1)
    values = np.zeros((len(lengths), cell[-1] - cell[0] + degree + 1))
    for number, polynomial in enumerate(basis_polynomials(degree, 0)):
        values[np.arange(len(lengths)), cell - cell[0] + number] = np.polyval(polynomial[::-1], place - cell)
    return slice(cell[0], cell[-1] + degree + 1), values


def _section(target: _Target, section: tuple[float, float], intervals: int, degree: int) -> _Section:
    lengths = _lengths(section, _shares(intervals, _FITTED))
    values = np.concatenate([target(lengths[:1]), *(target(run[1:]) for run in target.runs(lengths))])
    basis = _basis(section, intervals, degree, lengths)[1]
    pin = 1e4 * intervals / (section[1] - section[0])
    # The B-splines at the ends barely reach into the section, so the normal equations would lose too many digits.
    orthogonal, triangle = np.linalg.qr(system := np.concatenate([pin * basis[[0, -1]], _slopes(lengths, basis)]))
    wanted = np.concatenate([pin * values[[0, -1]], _slopes(lengths, values)])
    coefficients = np.linalg.solve(triangle, orthogonal.T @ wanted)
    # The heavy rows that pin the ends magnify rounding to some 1e-12. Solving again for the residual removes that.
    coefficients += np.linalg.solve(triangle, orthogonal.T @ (wanted - system @ coefficients))

    lengths = _lengths(section, _shares(intervals, max(_MEASURED, target.samples // intervals)))
    value_errors, slope_errors = [], []
    for run in target.runs(lengths):
        rows, basis = _basis(section, intervals, degree, run)
        errors = basis @ coefficients[rows] - target(run)
        value_errors.append(np.abs(errors).max(axis=1))
        slope_errors.append(np.abs(_slopes(run, errors)).max(axis=1))
    # Python's `max` and every comparison would pass over a NaN.
    values, slopes = (
        np.nan_to_num(np.concatenate(one), nan=np.inf, posinf=np.inf) for one in (value_errors, slope_errors)
    )
    return _Section(
        coefficients,
        float(_MARGIN * values.max() / target.value),
        float(_MARGIN * slopes.max() / target.slope),
        lengths[slopes.argmax() :][:2].mean(),
        np.array([part.max() for part in np.array_split(np.abs(np.diff(slopes)), 16)]) / target.slope,
    )


def _refined(target: _Target, section: tuple[float, float], degree: int, tolerance: float) -> _Section:
    intervals, tried = 2, []
    while (found := _section(target, section, intervals, degree)).error >= tolerance:
        tried.append(found)
        if intervals == _MOST_INTERVALS:
            raise _Unfitted(_advice(target, section, found, min(one.error for one in tried), tolerance))
        growth = min(2.0, 1.02 * (found.error / tolerance) ** (1 / degree))
        # A function that is not smooth converges more slowly than its degree promises.
        least = 1.5 if len(tried) > 12 else 1.0
        intervals = min(_MOST_INTERVALS, math.floor(intervals * max(growth, least)) + 1)
    # The last step may have gone too far.
    fewer = math.ceil(intervals * 1.02 * (found.error / tolerance) ** (1 / degree))
    if 2 <= fewer < intervals and (smaller := _section(target, section, fewer, degree)).error < tolerance:
        return smaller
    return found


def _noise(target: _Target, section: tuple[float, float], last: _Section) -> float:
    """The noise around the worst length, over the largest value, if that is enough to explain the error there.

    High differences cancel what is smooth, and their median passes over a kink or a jump.
    """
    step = (section[1] - section[0]) / (_MOST_INTERVALS * _MEASURED)
    middle = min(max(last.worst, section[0] + 65 * step), section[1] - 65 * step)
    differences = np.abs(np.diff(target(middle + step * np.arange(-64, 65)), 7, axis=0)).max(axis=1)
    # For noise of deviation 1, the median seventh difference is 40, and the worst slope is off by 100 / step.
    noise = float(np.median(differences)) / 40
    return noise / target.value if 1000 * noise / step >= last.slope_error * target.slope else 0.0


def _advice(target: _Target, section: tuple[float, float], last: _Section, least: float, tolerance: float) -> str:
    near = 4 * (section[1] - section[0]) / _MOST_INTERVALS
    if target.single and target.varies:
        advice = "it computes in less than float64, and rounding hides its slopes"
    elif noise := _noise(target, section, last):
        advice = (
            f"it has noise of about {noise:.0e} of its largest value, which hides its slopes: "
            "compute all of it in float64, with no rounding or randomness, or pass a larger `tolerance`"
        )
    elif np.count_nonzero(last.roughness >= tolerance) >= _WIDESPREAD:
        advice = "it has noise, kinks or fast oscillations in many places: smooth it, or pass a larger `tolerance`"
    elif last.worst < target.bounds[0] + near:
        advice = "pass a larger `start`"
    elif last.worst > target.bounds[-1] - near:
        advice = "pass a smaller `cutoff`"
    else:
        advice = f"if it has a kink or a jump within {near:.1g} of there, pass that exact length in `breaks`"
    return (
        f"{target.name} cannot be fitted near length {last.worst:.4g}: the error is still {least:.1e} with "
        f"{_MOST_INTERVALS} intervals; expected under the tolerance, {tolerance:g}: {advice}"
    )

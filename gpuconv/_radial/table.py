"""RadialTable: per-edge weights as a spline in the edge's length."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Iterable
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments import flag, real
from .._immutable import Immutable
from ..interop import shape_of, type_name
from ..interop.constant import Constant, constant
from ..interop.untraced import untraced
from ..kernels.form.terms import Knots
from . import fitting

_MOST_BREAKS = 30
_LEAST_TOLERANCE = 1e-10
# The shortest section between breaks, as a share of the range. Below it, float32 rounding would swamp the slopes.
_LEAST_SECTION = 1e-3
# The shortest range, as a share of the cutoff and as a length. Below it, float64 could not tell the samples apart.
_LEAST_RANGE, _LEAST_LENGTH = 1e-9, 1e-200
_LARGEST = {dtype: float(np.finfo(dtype).max) for dtype in ("float32", "float64")}


class Tabulated(NamedTuple):
    """What `table(lengths)` returns, to stand for w."""

    table: RadialTable
    lengths: Any
    check: bool


def table_pitch(width: int) -> int:
    """The length of a table's rows: an odd number of cache lines, so that a column spreads over all cache sets."""
    return (-(-width // 16) | 1) * 16


class RadialTable(Immutable):
    """Weights that are a fixed, smooth function of each edge's length. Make one with `fit`.

    `table(lengths)` stands for w. It is immutable and picklable, and serves every library and device.

    Attributes:
        start, cutoff, breaks, tolerance: as given to `fit`.
        value_error, slope_error: the largest measured errors, relative to the largest value and the largest slope.
        error: the larger of the two.
        weight_numel: the weights for each length.
        degree: of the spline. It has `degree - 1` continuous derivatives, except at the breaks.
        nbytes: its size in float32.
    """

    start: float
    cutoff: float
    breaks: tuple[float, ...]
    tolerance: float
    value_error: float
    slope_error: float
    error: float
    weight_numel: int
    degree: int
    nbytes: int
    _knots: Knots
    _knots_text: str
    """The Knots as JSON, which torch.compile takes for one constant."""
    _numbers: Constant
    _overflows: tuple[str, ...]
    """The dtypes that cannot hold its weights and slopes. Not a float, for which torch.compile would trace twice."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError("RadialTable is called; expected RadialTable.fit(function, cutoff)")

    @classmethod
    @untraced
    def fit(
        cls,
        function: Callable[[NDArray[np.float64]], Any],
        cutoff: float,
        *,
        start: float = 0.0,
        breaks: Iterable[float] = (),
        tolerance: float = 1e-5,
    ) -> RadialTable:
        """A spline, refined until its measured errors in values and slopes are both under `tolerance`.

        Args:
            function: takes (n,) NumPy lengths and returns (n, weight_numel), computed in float64.
            cutoff: the longest length. Past it, the weights are zero.
            start: the shortest length.
            breaks: the lengths at which `function` is not smooth.
            tolerance: relative to the largest value, and to the largest slope.

        Raises:
            ValueError: with the length at which it cannot be fitted.

        >>> table = RadialTable.fit(lambda r: np.cos(r[:, None] * [1, 2, 3]), 5.0)
        >>> table.weight_numel, table.error < 1e-5
        (3, True)
        """
        if not callable(function):
            raise TypeError(f"function has type {type_name(function)}; expected one from (n,) to (n, weight_numel)")
        start, cutoff, tolerance = real("start", start), real("cutoff", cutoff), real("tolerance", tolerance)
        if not start < cutoff:
            raise ValueError(f"cutoff is {cutoff}; expected more than start, which is {start}")
        resolved = max(_LEAST_RANGE * max(abs(start), abs(cutoff)), _LEAST_LENGTH)
        if cutoff - start < resolved:
            raise ValueError(f"cutoff is {cutoff}; expected at least {resolved:.2g} more than start, which is {start}")
        if not _LEAST_TOLERANCE <= tolerance < 1:
            raise ValueError(f"tolerance is {tolerance}; expected at least {_LEAST_TOLERANCE}, and less than 1")
        if isinstance(breaks, str) or not isinstance(breaks, Iterable):
            raise TypeError(f"breaks is {reprlib.repr(breaks)}; expected a list of lengths")
        inner = sorted({real(f"breaks[{n}]", length) for n, length in enumerate(islice(breaks, 2 * _MOST_BREAKS + 1))})
        if len(inner) > _MOST_BREAKS or not all(start <= length <= cutoff for length in inner):
            raise ValueError(
                f"breaks is {reprlib.repr(inner)}; expected at most {_MOST_BREAKS}, from {start} to {cutoff}"
            )
        bounds, least = tuple(sorted({start, *inner, cutoff})), max(_LEAST_SECTION * (cutoff - start), resolved)
        for first, second in pairwise(bounds):
            if second - first < least:
                raise ValueError(f"breaks puts knots at {first} and {second}; expected them at least {least:.2g} apart")
        found = fitting.fit(function, bounds, tolerance)
        table = cls.__new__(cls)
        table._fill(found.knots, found.coefficients, tolerance, found.value_error, found.slope_error)
        return table

    def _fill(self, knots: Knots, coefficients: NDArray[np.float64], tolerance: float, *errors: float) -> None:
        rows, width = coefficients.shape
        padded = np.pad(coefficients, ((0, 0), (0, table_pitch(width) - width)))
        largest = fitting.largest_number(knots, coefficients)
        self._set(
            start=knots.bounds[0],
            cutoff=knots.bounds[-1],
            breaks=knots.bounds[1:-1],
            tolerance=tolerance,
            value_error=errors[0],
            slope_error=errors[1],
            error=max(errors),
            weight_numel=width,
            degree=knots.degree,
            nbytes=4 * rows * table_pitch(width),
            _knots=knots,
            _knots_text=json.dumps(knots),
            _numbers=constant(padded),
            _overflows=tuple(dtype for dtype, most in _LARGEST.items() if not largest <= most),
        )

    @property
    def _coefficients(self) -> NDArray[np.float64]:
        return self._numbers.row.reshape(self._knots.rows, -1)[:, : self.weight_numel]

    def _check_range(self, dtype: str) -> None:
        if dtype in self._overflows:
            largest, most = fitting.largest_number(self._knots, self._coefficients), _LARGEST[dtype]
            raise ValueError(
                f"the table's weights or slopes reach {largest:.1e}; expected at most {most:.1e}, as x has "
                f"dtype {dtype}: {'use float64, or ' * (dtype == 'float32')}fit smaller weights"
            )

    def __call__(self, lengths: Any, *, check: bool = True) -> Tabulated:
        """What stands for w, given (num_edges,) float32 or float64 lengths. Its gradient has their shape.

        A length below `start`, or NaN, raises ValueError on the CPU. Where it cannot be checked (on CUDA, under
        tracing, or with `check=False`) its weights are NaN, and so is all that its edge touches unless it is dropped.
        """
        shape_of("lengths", lengths)
        return Tabulated(self, lengths, flag("check", check))

    def __repr__(self) -> str:
        return (
            f"RadialTable({self.weight_numel} weights from {self.start:g} to {self.cutoff:g} | degree {self.degree}, "
            f"{sum(self._knots.intervals)} intervals, {self.nbytes / 1e3:,.0f} kB | "
            f"errors: {self.value_error:.1e} in values, {self.slope_error:.1e} in slopes)"
        )

    def _save(self) -> dict[str, Any]:
        """The coefficients are those of uniform B-splines, as bytes, which torch's `weights_only` admits."""
        return {
            "knots": tuple(self._knots),
            "coefficients": bytearray(self._coefficients.astype("<f8").tobytes()),
            "errors": (self.tolerance, self.value_error, self.slope_error),
        }

    def _load(self, state: dict[str, Any], version: int) -> None:
        knots = Knots(*state["knots"])
        self._fill(knots, np.frombuffer(state["coefficients"], "<f8").reshape(knots.rows, -1), *state["errors"])

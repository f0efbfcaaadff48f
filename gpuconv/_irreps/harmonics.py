"""Real spherical harmonics, in e3nn's basis."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._arguments import choice, common_dtype, flag, integer
from ..interop import adopted, device_of, framework_of
from ..interop.framework import Framework
from ..interop.untraced import constant_result
from . import MAX_DEGREE, parse_irreps


def spherical_harmonics(
    degrees: object, vectors: Any, *, normalize: bool = True, normalization: str = "component"
) -> Any:
    """The harmonics of `vectors`, (..., 3), with those of each degree side by side on the last axis.

    Args:
        degrees: one l, a list of them, or irreps such as "0e+1o+2e".
        vectors: a float32 or float64 array.
        normalize: use the vectors' directions. If False, degree l grows as the length to the power l.
            A zero vector gives zeros for every l > 0.
        normalization: the squares of degree l sum to 2l + 1 ("component"), 1 ("norm") or
            (2l + 1) / 4 pi ("integral", which is e3nn's default).

    >>> spherical_harmonics([0, 1], np.array([0.0, 2.0, 0.0]), normalization="norm")
    array([1., 0., 1., 0.])
    """
    wanted = _degrees(degrees)
    normalize = flag("normalize", normalize)
    choice("normalization", normalization, ("component", "norm", "integral"))
    framework = framework_of(vectors)
    if framework:
        (vectors,) = framework.promoted([vectors])
        return _harmonics(framework.namespace, framework.astype, framework, vectors, wanted, normalize, normalization)
    vectors = adopted("vectors", vectors)
    device = device_of("vectors", vectors)
    with device.active():
        return _harmonics(device.namespace, _astype, None, vectors, wanted, normalize, normalization)


def _astype(array: Any, dtype: str) -> Any:
    return array.astype(dtype)


def _harmonics(
    xp: Any,
    astype: Callable[[Any, str], Any],
    framework: Framework | None,
    vectors: Any,
    wanted: Sequence[int],
    normalize: bool,
    normalization: str,
) -> Any:
    dtype = common_dtype({"vectors": vectors}, framework)
    if tuple(vectors.shape[-1:]) != (3,):
        raise ValueError(f"vectors has shape {tuple(vectors.shape)}; expected (..., 3)")
    # The recurrences run in float64, so that a float32 result is rounded once.
    x, y, z = (astype(vectors[..., axis : axis + 1], "float64") for axis in range(3))
    one = xp.ones_like(x)
    if normalize:
        # A zero vector, as on a padding edge, is divided by 1: its derivatives of every order are then finite.
        square = x * x + y * y + z * z
        least = 1e-24  # torch.compile would make a symbol of a global float, and then trace twice.
        length = xp.sqrt(xp.where(square == 0, one, xp.where(square < least, one * least, square)))
        x, y, z = x / length, y / length, z / length
    columns = {}
    for degree, order, value in _solid_harmonics(x, y, z, one, max([-1, *wanted])):
        if degree in wanted:
            norm = {"component": 2 * degree + 1, "norm": 1, "integral": (2 * degree + 1) / (4 * math.pi)}
            columns[degree, order] = astype(value * math.sqrt(norm[normalization]), dtype)
    ordered = [columns[degree, order] for degree in wanted for order in range(-degree, degree + 1)]
    return xp.concatenate(ordered or [vectors[..., :0]], axis=-1)


def _solid_harmonics(x: Any, y: Any, z: Any, one: Any, most: int) -> Iterable[tuple[int, int, Any]]:
    """(l, m, polynomial), with unit norm on the sphere for each l. The polar axis is y."""
    square = x * x + y * y + z * z
    cosine, sine = one, 0.0  # The real and imaginary parts of (z + ix)^m.
    diagonal = 1.0
    for order in range(most + 1):
        if order:
            cosine, sine = cosine * z - sine * x, cosine * x + sine * z
            diagonal *= math.sqrt((2 * order - 1) / (2 * order)) if order > 1 else 1.0
        previous, polar = 0.0, diagonal
        for degree in range(order, most + 1):
            if degree > order:
                lower = math.sqrt((degree - 1) ** 2 - order**2) * square * previous
                previous, polar = polar, ((2 * degree - 1) * y * polar - lower) / math.sqrt(degree**2 - order**2)
            yield degree, order, polar * cosine
            if order:
                yield degree, -order, polar * sine


def _degrees(degrees: Any) -> Sequence[int]:
    # torch.compile may have made a symbol of any int, and `index` pins it to its value.
    if isinstance(degrees, numbers.Number):
        return [operator.index(integer("degrees", degrees, 0, MAX_DEGREE))]
    if type(degrees) in (list, tuple, range) or (isinstance(degrees, np.ndarray) and degrees.ndim == 1):
        return [operator.index(integer(f"degrees[{n}]", degree, 0, MAX_DEGREE)) for n, degree in enumerate(degrees)]
    return _degrees_of_irreps(degrees)


@constant_result
def _degrees_of_irreps(degrees: object) -> tuple[int, ...]:
    irreps = parse_irreps("degrees", degrees)
    # Harmonics of a vector have parity (-1)^l, and those of a pseudovector are all even.
    if not any(all(term.ir.p == parity**term.ir.l for term in irreps) for parity in (-1, 1)):
        raise ValueError(f"degrees is {reprlib.repr(str(irreps))}; expected parities as in '0e+1o+2e' or '0e+1e+2e'")
    return tuple(term.ir.l for term in irreps for _ in range(term.mul))

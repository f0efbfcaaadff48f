"""Keeps fitted tables in the disk cache, under a key of what the network computes.

The key is a hint and no proof: the caller tests what is loaded against the live network, as it does a new fit.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable

import numpy as np

from ..._radial.fitting import Fit, Reals
from ...kernels.form.terms import Knots
from ...kernels.runtime import disk

# Values count to this many bits of the largest: well past a table's error, and well short of float64's rounding,
# which differs with the number of threads.
_BITS = 30


def stored(settings: object, values: Reals, fit: Callable[[], Fit]) -> Fit | None:
    """What `fit` gives, now or in an earlier process where the network had these values. None if that is damaged."""
    if not np.isfinite(values).all():
        return None
    exponent = math.frexp(np.abs(values).max())[1]
    digest = hashlib.sha256(np.rint(np.ldexp(values, _BITS - exponent)).astype("<i8").tobytes()).hexdigest()
    content = disk.cached(f"table {settings!r} {exponent} {digest}", lambda: _encoded(fit()))
    try:
        return _decoded(content)
    except (ValueError, TypeError):
        return None


def _encoded(fit: Fit) -> bytes:
    head = json.dumps([fit.knots, fit.value_error, fit.slope_error])
    return head.encode() + b"\n" + fit.coefficients.astype("<f8").tobytes()


def _decoded(content: bytes) -> Fit:
    head, _, numbers = content.partition(b"\n")
    (degree, bounds, intervals), value_error, slope_error = json.loads(head)
    knots = Knots(degree, tuple(bounds), tuple(intervals))
    return Fit(knots, np.frombuffer(numbers, "<f8").reshape(knots.rows, -1), value_error, slope_error)

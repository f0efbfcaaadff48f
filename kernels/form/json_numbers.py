"""Checks the numbers in a stored Form, which will be printed into code and used as addresses."""

from __future__ import annotations

import math
import reprlib
from typing import Any


def whole(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= 1 << 62:
        raise ValueError(f"{reprlib.repr(value)} is not a count")
    return value


def real(value: Any) -> float:
    if type(value) is not float or not math.isfinite(value):
        raise ValueError(f"{reprlib.repr(value)} is not a coefficient")
    return value

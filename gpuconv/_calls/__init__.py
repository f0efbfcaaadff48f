"""The one way of a call: a public function builds a Request, and one of two runners takes it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..interop import framework_of
from . import eager, traced
from .request import Request


def run(request: Request) -> list[Any]:
    """An array for each operand that the request wants, of the library, device and dtype of x."""
    x = request.arrays["x"]
    framework = None if type(x) is np.ndarray else framework_of(x)
    return eager.run(request) if framework is None else traced.run(request, framework)

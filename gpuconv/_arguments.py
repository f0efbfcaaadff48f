"""Checks of the arguments that several public functions share."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations, permutations
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from .interop import describe, framework_of, type_name
from .interop.framework import Framework
from .kernels.dtypes import STORED_SIZES

T = TypeVar("T")

_FLOATS = "float16, bfloat16, float32 or float64"


def integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {reprlib.repr(value)}; expected an integer, not a {type_name(value)}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; expected an integer from {least} to {most}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {reprlib.repr(value)}; expected True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {reprlib.repr(value)}; expected one of {', '.join(map(repr, choices))}")
    return str(value)


def instance(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} has type {type_name(value)}; expected a gpuconv.{kind.__name__}")
    return value


def float_dtype(name: str, value: Any) -> str:
    with suppress(TypeError, ValueError, SyntaxError):
        # NumPy knows "bfloat16" only once ml_dtypes has been imported.
        found = value if value is None or (isinstance(value, str) and value in STORED_SIZES) else str(np.dtype(value))
        if found in STORED_SIZES:
            return str(found)
    raise TypeError(f"{name} is {reprlib.repr(value)}; expected {_FLOATS}")


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not -1e30 <= cast(float, value) <= 1e30:
        raise ValueError(f"{name} is {reprlib.repr(value)}; expected a number of magnitude at most 1e30")
    return float(value)


def dtype_name(framework: Framework | None, array: Any) -> str:
    return framework.dtype_name(array) if framework else str(array.dtype)


def index_dtype(name: str, array: Any, framework: Framework | None = None) -> None:
    if (dtype := dtype_name(framework, array)) not in ("int32", "int64"):
        raise TypeError(f"{name} has dtype {dtype}; expected int32 or int64")


def refuse_out_of_range(name: str, indices: NDArray[Any], count: int, bound: str) -> None:
    """Raise for the first index that is not below `count`, if there is one. `bound` says so in the caller's words."""
    if indices.min(initial=0) < 0 or indices.max(initial=-1) >= count:
        at = np.argwhere((indices < 0) | (indices >= count))[0].tolist()
        raise IndexError(f"{name}{at} is {indices[(*at,)]}; expected 0 <= {bound}")


def common_dtype(arrays: Mapping[str, Any], framework: Framework | None = None) -> str:
    """The one floating-point type of all `arrays`, which are keyed by argument name."""
    first = next(iter(arrays))
    dtype = dtype_name(framework, arrays[first])
    if dtype not in STORED_SIZES:
        raise TypeError(f"{first} has dtype {dtype}; expected {_FLOATS}")
    for name, array in arrays.items():
        if array.dtype != arrays[first].dtype:
            raise TypeError(f"{name} has dtype {dtype_name(framework, array)}; expected {dtype}, as {first} has")
    return dtype


def same_place(framework: Framework, arrays: Mapping[str, Any]) -> str:
    """The description that all `arrays` have to share with the first, which is the framework's."""
    first = next(iter(arrays))
    place = framework.describe(arrays[first])
    for name, array in arrays.items():
        if framework_of(array) is not framework or framework.describe(array) != place:
            raise TypeError(f"{name} is {describe(name, array)}; expected {place}, as {first} is")
    return place


_GRADIENTS = {
    "".join(order): subset
    for size in (1, 2, 3)
    for subset in combinations("xyw", size)
    for order in permutations(subset)
}


def gradient_names(wrt: Any) -> tuple[str, ...]:
    """The operands that `wrt` names, in the order x, y, w."""
    if not isinstance(wrt, str) or wrt not in _GRADIENTS:
        raise ValueError(f"wrt is {reprlib.repr(wrt)}; expected one or more of the letters 'xyw', each at most once")
    return _GRADIENTS[wrt]

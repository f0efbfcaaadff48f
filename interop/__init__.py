"""Private: finds the device that arrays are on, whatever their library."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from . import cupy, numpy
from .device import Device

RECOGNISERS: list[Callable[[Any], Device | None]] = [numpy.recognise, cupy.recognise]


def device_of(name: str, array: Any) -> Device:
    for recognise in RECOGNISERS:
        if device := recognise(array):
            return device
    raise TypeError(f"{name} has type {type_name(array)}; expected a NumPy or CuPy array")


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def common_device(arrays: Mapping[str, Any]) -> Device:
    """The one device of all `arrays`, which are keyed by argument name."""
    (first, device), *others = ((name, device_of(name, array)) for name, array in arrays.items())
    for name, other in others:
        if other != device:
            raise TypeError(f"{name} is {other}; expected {device}, as {first} is")
    return device


def named_device(name: str) -> Device:
    """The CPU, or the current CUDA device."""
    return numpy.host_device() if name == "cpu" else cupy.current_device()

"""The tensor products of real models."""

from __future__ import annotations

import json
from functools import cache
from importlib.resources import files
from typing import Any

from .._arguments import choice
from .._tensor_product import TensorProduct


@cache
def table() -> dict[str, dict[str, Any]]:
    return json.loads(files(__package__).joinpath("problems.json").read_text(encoding="utf-8"))  # type: ignore[no-any-return]


def supported() -> list[str]:
    """The problems that are made of "uvu" paths."""
    return [name for name, entry in table().items() if all(path[3] == "uvu" for path in entry["instructions"])]


def problem(name: str) -> TensorProduct:
    entry = table()[choice("problem", name, list(table()))]
    if name not in supported():
        raise NotImplementedError(f"problem {name!r} has 'uvw' paths; expected one of {', '.join(supported())}")
    return TensorProduct(entry["in1"], entry["in2"], entry["out"], entry["instructions"])

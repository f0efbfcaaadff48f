"""What NequIP's model modifier `enable_gpuconv` does."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from .._models import accelerate
from . import versions


def enable(model: Any, tabulate: bool) -> Any:
    versions.check("nequip")
    if import_module("nequip.scripts._workflow_utils").get_workflow_state() == "compile":
        raise ValueError(
            "nequip-compile was given the modifier enable_gpuconv; expected it to be left out, "
            "as a compiled model cannot call gpuconv"
        )
    return accelerate(model, tabulate=tabulate)

"""The versions of the training tools whose models are known."""

from __future__ import annotations

from importlib import import_module

# MACE's third number counts releases with new features. The others' counts fixes.
_KNOWN = {"sevenn": "0.13", "nequip": "0.19", "mace": "0.3.17"}


def version(tool: str) -> str:
    return str(getattr(import_module(tool), "__version__", "unknown"))


def check(tool: str) -> None:
    known = _KNOWN[tool].split(".")
    if version(tool).partition("+")[0].split(".")[: len(known)] != known:
        raise ValueError(
            f"{tool} has version {version(tool)}, which gpuconv does not know; expected {_KNOWN[tool]}: "
            "install that, or upgrade gpuconv"
        )

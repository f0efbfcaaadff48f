"""Finds the model in a calculator and its family's reader, and checks what that reader gives."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import torch

from ..._potential.checks import check
from ..._potential.layers import Linear, Model
from ...interop import type_name
from ..swap import own_class
from . import mace, nequip, sevennet
from .comparison import compare
from .twin import ADVICE, Refusal, twin_of

_READERS = {"sevenn": sevennet.read, "mace": mace.read, "nequip": nequip.read}
_CALCULATORS = {"sevenn": "SevenNetCalculator", "mace": "MACECalculator", "nequip": "NequIPCalculator"}


def convert(given: object, head: str | None) -> Model:
    if head is not None and not isinstance(head, str):
        raise TypeError(f"head has type {type_name(head)}; expected a name, or None")
    if isinstance(given, str | os.PathLike):
        raise TypeError(f"model is {given!r}; expected a loaded model: `gpuconv convert` takes a name or a path")
    try:
        model, calculator = _unwrapped(given)
        package = _package(own_class(model))
        if package is None or isinstance(model, torch.jit.ScriptModule):
            scripted = " (TorchScript)" * isinstance(model, torch.jit.ScriptModule)
            raise TypeError(
                f"model has type {type_name(model)}{scripted}; expected SevenNet's, MACE's or NequIP's own model, "
                f"not compiled or exported, or its ASE calculator. {ADVICE}"
            )
        # The twin shares the model's TorchScript code, which must not be specialised for these calls.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        ):
            reading = _READERS[package](twin_of(model), head, calculator)
            result = _checked(_scaled(reading.model, float(getattr(calculator, "energy_units_to_eV", 1.0))))
            compare(reading)
        return result
    except Refusal as error:
        raise ValueError(f"{error}{'' if str(error).endswith('?') else '.'} {ADVICE}") from None
    except (AttributeError, LookupError, NameError, RuntimeError) as error:
        raise ValueError(
            f"model is a {type_name(given)} that is not built as the stock one is ({type(error).__name__}: {error}); "
            f"expected the modules of sevenn 0.13, mace-torch 0.3.17 or nequip 0.19. {ADVICE}"
        ) from error


def _package(kind: type) -> str | None:
    """`torch.package` puts a name of its own in front of a module's."""
    return next((name for name in _READERS if name in kind.__module__.split(".")[:2]), None)


def _unwrapped(given: Any) -> tuple[Any, Any]:
    """The model, and its calculator if it came in one."""
    calculator = None
    if not isinstance(given, torch.nn.Module) and _CALCULATORS.get(_package(type(given)) or "") == type(given).__name__:
        calculator, models = given, given.models if hasattr(given, "models") else [given.model]
        if len(models) != 1:
            raise Refusal(f"the calculator has a committee of {len(models)} models; expected one: convert each alone")
        if getattr(given, "model_type", "MACE") != "MACE":
            raise Refusal(f"the calculator has model_type {given.model_type!r}; expected 'MACE'")
        if (unit := getattr(given, "length_units_to_A", 1.0)) != 1:
            raise Refusal(
                f"the calculator has length_units_to_A={unit}; expected 1: it divides forces by that but does not "
                "scale positions, so its forces are not the slope of its energy"
            )
        given = models[0]
    # What torch.compile wraps.
    return getattr(given, "_orig_mod", given), calculator


def _scaled(model: Model, unit: float) -> Model:
    *earlier, last = model.layers
    assert isinstance(last, Linear)
    links = tuple(replace(link, matrix=unit * link.matrix) for link in last.links)
    biases = tuple(replace(bias, values=unit * bias.values) for bias in last.biases)
    return replace(model, layers=(*earlier, replace(last, links=links, biases=biases)))


def _checked(model: Model) -> Model:
    try:
        check(model)
    except ValueError as error:
        raise Refusal(f"the model is past the limits of a potential: {error}") from None
    return model

"""Measures what a live e3nn module computes."""

from __future__ import annotations

import importlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._instructions import Instruction
from ._lowering import Product, forward_form
from .interop import type_name
from .kernels.evaluate import evaluate
from .kernels.form import EDGE

_ROWS_PER_PATH = 8
_PATHS_AT_ONCE = 32
_SNAP = 1e-6
_RESIDUAL = 1e-5


def describe(module: Any) -> tuple[object, object, object, list[tuple[Any, ...]]]:
    """The module's irreps, and its instructions without their path weights."""
    needed = ("irreps_in1", "irreps_in2", "irreps_out", "instructions", "shared_weights", "buffers")
    if not callable(module) or not all(hasattr(module, name) for name in needed):
        raise TypeError(f"module has type {type_name(module)}; expected an e3nn.o3.TensorProduct")
    if module.shared_weights and module.weight_numel:
        raise NotImplementedError("module has shared_weights=True; expected False: only per-edge weights are supported")
    return module.irreps_in1, module.irreps_in2, module.irreps_out, [tuple(path[:5]) for path in module.instructions]


def measure(module: Any, plain: Product) -> list[Instruction]:
    """The instructions of `plain`, with the path weights that make it agree with the module."""
    instructions = []
    for first in range(0, len(plain.instructions), _PATHS_AT_ONCE):
        numbers = range(first, min(first + _PATHS_AT_ONCE, len(plain.instructions)))
        values = _probe(plain, numbers)
        for at, (number, measured) in enumerate(
            zip(numbers, np.split(_call(module, values), len(numbers)), strict=True)
        ):
            rows = {name: np.split(array, len(numbers))[at] for name, array in values.items()}
            ratio = _ratio(plain, number, rows, measured)
            # The module's own instruction holds its scale in float64; its coefficients may be float32.
            if ratio != 1.0 and math.isclose(
                abs(ratio), stated := module.instructions[number].path_weight / plain.scales[number], rel_tol=_SNAP
            ):
                ratio = math.copysign(1.0 if math.isclose(stated, 1.0, rel_tol=1e-14) else stated, ratio)
            instructions.append(plain.instructions[number]._replace(path_weight=ratio * abs(ratio)))
    return instructions


def _probe(plain: Product, numbers: range) -> dict[str, NDArray[np.float32]]:
    """Random rows, in runs of which each has weights on one path alone."""
    random = np.random.default_rng(0)
    rows = _ROWS_PER_PATH * len(numbers)
    values = {name: random.standard_normal((rows, plain.widths[name][0]), dtype=np.float32) for name in "xyw"}
    offsets = forward_form(plain)["w"].offsets
    for number, run in zip(numbers, np.split(values["w"], len(numbers)), strict=True):
        run[:, : offsets[number]] = run[:, offsets[number + 1] :] = 0
    return values


def _call(module: Any, values: dict[str, NDArray[np.float32]]) -> NDArray[np.float64]:
    torch = importlib.import_module("torch")
    like = next(buffer for buffer in module.buffers() if buffer.is_floating_point())
    if like.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"module has dtype {like.dtype}; expected float32 or float64")
    if like.is_meta:
        raise ValueError("module is on the meta device; expected one with coefficients to measure")
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        result = module(*(torch.from_numpy(values[name]).to(like) for name in "xyw"))
    return np.asarray(result.cpu().numpy(), dtype=np.float64)


def _ratio(plain: Product, number: int, rows: dict[str, NDArray[np.float32]], measured: NDArray[np.float64]) -> float:
    """The module's result on one path, over ours."""
    form = forward_form(plain, (EDGE,) * 4)
    form = replace(form, paths=tuple(path for path in form.paths if ("w", number) in path.slots))
    if not form.paths:
        return 1.0
    ours = evaluate(form, rows, {}, {EDGE: _ROWS_PER_PATH})["z"]
    ratio = float(np.vdot(ours, measured) / np.vdot(ours, ours))
    residual, size = np.abs(measured - ratio * ours).max(), np.abs(measured).max()
    if not residual <= _RESIDUAL * size:
        raise ValueError(
            f"module differs from every multiple of the Clebsch-Gordan product by {residual / size:.1e} "
            f"on {form.paths[0].label}; expected at most {_RESIDUAL}: are its coefficients damaged, or is TF32 on?"
        )
    return ratio

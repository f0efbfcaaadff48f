"""Checks the arguments of a symmetric contraction and runs it, on the arrays of any library.

torch.compile traces the part for frameworks, so that keeps to plain Python.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments import common_dtype, dtype_name, same_place
from .._calls.traced import Calls, calls_of, pinned, summed
from .._graph.resident import sort_edges
from .._options import Options
from ..interop import adopted, common_device, framework_of
from ..interop.framework import Framework
from ..kernels.form.csr import MAX_COUNT, offsets_name
from ..kernels.form.form import EDGE
from ..kernels.form.problem import Problem
from ..kernels.form.settings import Settings
from ..kernels.memo import FORMS_BYTES, memoized
from ..kernels.runtime.call import Call
from ..kernels.runtime.workspace import MANAGER
from ..kernels.schedule.storage import partial_name
from .form import NODE, OWNERS, SPECIES, Polynomial, contraction_form


def run(
    polynomial: Polynomial, wrt: str, x: Any, w: Any, species: Any, dz: Any, check: bool, options: Options
) -> tuple[Any, Any]:
    """(dx, dw), with None for those not in `wrt`; or (z, None) if that is empty."""
    joined = not isinstance(w, (list, tuple))
    if not joined and len(w) != len(polynomial.blocks):
        raise ValueError(f"w has {len(w)} arrays; expected {len(polynomial.blocks)}, one for each of path_counts")
    weights = {"w": w} if joined else {f"w{at}": block for at, block in enumerate(w)}
    arrays = {"x": x, **weights, "dz": dz} if wrt else {"x": x, **weights}
    wanted = (*(["x"] if "x" in wrt else []), *(weights if "w" in wrt else []))
    if framework := framework_of(x):
        results = _in_framework(framework, polynomial, wanted, arrays, species, check, options)
    else:
        results = _on_device(polynomial, wanted, arrays, species, check, options)
    first = None if wrt == "w" else results.pop(0)
    return first, None if "w" not in wrt else results[0] if joined else results


def _label(name: str) -> str:
    return f"w[{name[1:]}]" if name[1:].isdigit() else name


def _labelled(arrays: dict[str, Any]) -> dict[str, Any]:
    return {_label(name): array for name, array in arrays.items()}


def _shapes(
    framework: Framework | None, polynomial: Polynomial, arrays: dict[str, Any], species: Any
) -> dict[str, tuple[Any, ...]]:
    """The checked shape of each operand."""
    if dtype_name(framework, species) not in ("int32", "int64"):
        raise TypeError(f"species has dtype {dtype_name(framework, species)}; expected int32 or int64")
    if len(species.shape) != 1:
        raise ValueError(f"species has shape {tuple(species.shape)}; expected one axis, with an entry for each node")
    first = "w" if "w" in arrays else "w0"
    if len(arrays[first].shape) != 3:
        raise ValueError(f"{_label(first)} has shape {tuple(arrays[first].shape)}; expected (species, paths, channels)")
    nodes, count, channels = species.shape[0], arrays[first].shape[0], polynomial.channels
    paths = [block.paths for block in polynomial.blocks]
    shapes: dict[str, tuple[Any, ...]] = {f"w{at}": (count, length, channels) for at, length in enumerate(paths)}
    shapes["w"] = (count, sum(paths), channels)
    shapes["x"] = (nodes, channels, sum(polynomial.inputs))
    shapes["z"] = shapes["dz"] = (nodes, channels * sum(polynomial.outputs))
    for name, array in arrays.items():
        shape, right = tuple(array.shape), shapes[name]
        if len(shape) != len(right) or (any(map(framework.differ, shape, right)) if framework else shape != right):
            axes = {"x": "channels, components", "dz": "irreps_out.dim"}
            reason = f"one row per entry of species, {axes[name]}" if name in axes else "species, paths, channels"
            raise ValueError(f"{_label(name)} has shape {shape}; expected {right}: {reason}")
    return shapes


def _rows(shape: Sequence[Any]) -> tuple[Any, Any]:
    return shape[0], shape[1] * shape[2] if len(shape) == 3 else shape[1]


def _out_of_range(species: NDArray[Any], count: int) -> IndexError:
    at = np.flatnonzero((species < 0) | (species >= count))[0]
    return IndexError(f"species[{at}] is {species[at]}; expected 0 <= index < {count}, the rows of w")


def _in_framework(
    framework: Framework,
    polynomial: Polynomial,
    wanted: tuple[str, ...],
    arrays: dict[str, Any],
    species: Any,
    check: bool,
    options: Options,
) -> list[Any]:
    same_place(framework, {**_labelled(arrays), "species": species})
    arrays = dict(zip(arrays, framework.promoted(list(arrays.values())), strict=True))
    common_dtype(_labelled(arrays), framework)
    shapes = _shapes(framework, polynomial, arrays, species)
    nodes = framework.namespace.ones_like(species).cumsum(0) - 1
    walk = framework.sort(OWNERS, (species, nodes), (shapes["w"][0], species.shape[0]))
    if check and framework.concrete(walk[0]) and framework.to_host(walk[0])[-1] < species.shape[0]:
        raise _out_of_range(framework.to_host(species), shapes["w"][0])
    values = {name: array.reshape(_rows(shapes[name])) for name, array in arrays.items()}
    calls = _constant(polynomial.pickled, "w" in arrays, wanted, pinned(options._key))
    return summed(framework, calls, values, walk, [shapes[name] for name in wanted or ("z",)])


def _constant(*arguments: Any) -> Calls:
    return _operations(*arguments)


# This is all that `torch.compiler.assume_constant_result` does, and torch may not be imported.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]


@memoized(FORMS_BYTES, lambda calls: sum(len(call[0]) for call in calls))
def _operations(pickled: bytes, joined: bool, wanted: tuple[str, ...], settings: tuple[Any, ...]) -> Calls:
    return calls_of(contraction_form(pickle.loads(pickled), joined, wanted), OWNERS, settings)


def problem(polynomial: Polynomial, joined: bool, wanted: tuple[str, ...], dtype: str) -> Problem:
    form = partial(contraction_form, polynomial, joined, wanted)
    return Problem(f"contraction {wanted} {joined} {polynomial.digest}", OWNERS, dtype, form)


def _on_device(
    polynomial: Polynomial, wanted: tuple[str, ...], arrays: dict[str, Any], species: Any, check: bool, options: Options
) -> list[Any]:
    arrays, species = {name: adopted(_label(name), a) for name, a in arrays.items()}, adopted("species", species)
    device, dtype = common_device({**_labelled(arrays), "species": species}), common_dtype(_labelled(arrays))
    shapes = _shapes(None, polynomial, arrays, species)
    counts = {EDGE: shapes["x"][0], NODE: shapes["x"][0], SPECIES: shapes["w"][0]}
    if max(counts.values()) > MAX_COUNT:
        raise ValueError(f"there are {counts[EDGE]} nodes and {counts[SPECIES]} species; expected at most {MAX_COUNT}")
    with device.active() as queue:
        indices = {SPECIES: species, NODE: device.namespace.arange(counts[NODE], dtype=np.int32)}
        views = sort_edges(device, queue, indices, {owner: counts[owner] for owner in OWNERS})
        offsets = views[offsets_name(SPECIES)].owner
        if check and not queue.capturing and device.to_host(offsets[-1:])[0] < counts[EDGE]:
            raise _out_of_range(device.to_host(species), counts[SPECIES])
        results = {name: device.empty(_rows(shapes[name]), arrays["x"].dtype) for name in wanted or ("z",)}
        if all(counts.values()) and any(block.size for block in polynomial.blocks):
            rows = {name: device.view(array.reshape(_rows(shapes[name]))) for name, array in arrays.items()}
            rows |= {partial_name(name): device.view(result) for name, result in results.items()}
            strides, settings = {name: view.stride for name, view in rows.items()}, Settings(*options._key)
            own = problem(polynomial, "w" in arrays, wanted, dtype)
            call = Call(device.runtime, own, counts, strides, settings, queue.capturing)
            views |= rows
            call.run(queue, [views[name].address for name in call.plan.addresses[:-1]])
        else:
            for result in results.values():
                result.fill(0)
        MANAGER.hold(queue, views)
        return [result.reshape(shapes[name]) for name, result in results.items()]

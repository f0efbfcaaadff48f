"""The names that jax offers to extensions with no promise that they stay, all in one place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

try:
    from jax._src.xla_bridge import backends, backends_are_initialized
    from jax.extend.core import Primitive
    from jax.interpreters.ad import Zero, is_undefined_primal, primitive_jvps, primitive_transposes
    from jax.interpreters.batching import primitive_batchers
    from jax.interpreters.mlir import lower_fun, register_lowering
    from jax.interpreters.partial_eval import dce_rules
    from jax.interpreters.xla import apply_primitive
except ImportError as error:
    raise ImportError(
        f"jax is {jax.__version__}; expected 0.10 or 0.11, as gpuconv cannot extend it: {error}"
    ) from error

Rule = Callable[..., Any]

is_undefined: Callable[[Any], bool] = is_undefined_primal


def primitive(
    name: str,
    *,
    types: Rule,
    lower: Rule,
    batch: Rule,
    jvp: Rule,
    transpose: Rule | None = None,
    prune: Rule | None = None,
) -> Any:
    """One with several results. `lower` is a traceable function that takes the platform first."""
    made: Any = Primitive(name)
    made.multiple_results = True
    made.def_impl(partial(apply_primitive, made))
    made.def_abstract_eval(types)
    for platform in ("cpu", "cuda"):
        register_lowering(made, lower_fun(partial(lower, platform), multiple_results=True), platform=platform)
    primitive_batchers[made] = batch
    primitive_jvps[made] = jvp
    if transpose:
        primitive_transposes[made] = transpose
    if prune:
        dce_rules[made] = prune
    return made


def is_zero(tangent: Any) -> bool:
    return type(tangent) is Zero


def zero_tangent(array: Any) -> Any:
    return Zero(jax.typeof(array).to_tangent_aval())


def result_type(like: Any, shape: Sequence[Any], dtype: Any) -> Any:
    """A type that varies over the same axes of a `shard_map` as the type `like` does."""
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())  # type: ignore[no-untyped-call]
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=whole)


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside a `shard_map`, cast each to vary over the axes that any does. The cast's transpose sums over shards."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*axes)
    return [
        array if own == union else jax.lax.pcast(array, tuple(sorted(union - own, key=str)), to="varying")
        for array, own in zip(arrays, axes, strict=True)
    ]


def started_cpus() -> list[Any]:
    """This process's CPU devices, found without starting a backend."""
    return list(backends()["cpu"].local_devices()) if backends_are_initialized() and "cpu" in backends() else []

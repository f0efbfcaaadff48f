"""The primitive that runs a Sum, with its rules for derivatives, batches and dead code.

Its parameter `batch` is the shape of the results' batch axes. The operands alone would not give it: a derivative, or
what is left once results are dropped, may read none of those that are batched.

Its walk has a graph's unsorted indices after the sorted ones. A shard of the edges sorts those for itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ...kernels.form.form import EDGE
from ...kernels.form.operation import Operation, Summand
from . import internals, lowering, sharding, sorting
from .sharding import Placement
from .sums import Sum, sum_of

Shape = tuple[Any, ...]
Arrays = dict[int, Any]
"""By position. One that is missing is zero, or is not read."""


def apply(operation: Operation, values: Sequence[Any], walk: Sequence[Any]) -> list[Any]:
    batch = operation.result_shapes(_shapes(values), _shapes(walk))[0][:-2]
    return list(_bind(sum_of(operation), dict(enumerate(values)), walk, batch).values())


def _shapes(arrays: Iterable[Any]) -> list[Shape]:
    return [array.shape for array in arrays]


def _bind(of: Sum, arrays: Mapping[int, Any], walk: Sequence[Any], batch: Shape) -> Arrays:
    if not of.terms:
        return {}
    operands = internals.varying_alike([*(arrays[at] for at in of.reads), *walk])
    placement = sharding.place(operands, _signature(of, batch, operands)) if sharding.is_explicit(operands) else None
    return dict(zip(of.results, PRIMITIVE.bind(*operands, of=of, batch=batch, placement=placement), strict=True))


def _signature(of: Sum, batch: Shape, operands: Sequence[Any]) -> sharding.Signature:
    def rows(index: str) -> sharding.Labels:
        return EDGE if index == EDGE else None, None

    values: dict[int, sharding.Labels] = {}
    results: dict[int, sharding.Labels] = {}
    for term in of.terms:
        form = term.operation.form
        values |= {at: rows(form[name].index) for at, name in zip(term.values, form.inputs, strict=True)}
        results |= {at: rows(form[name].index) for at, name in zip(term.results, form.wanted, strict=True)}
    owners = len(of.operation.owners)
    labels: list[sharding.Labels] = [*(values[at] for at in of.reads), *[(None,)] * owners]
    labels += [(None, None)] * bool(owners)
    labels += [(EDGE,)] * (len(operands) - len(labels))
    return sharding.Signature(
        tuple(
            (*sharding.batch_labels(array.shape[: len(batch)]), *own)
            for array, own in zip(operands, labels, strict=True)
        ),
        tuple((*sharding.batch_labels(batch), *results[at]) for at in of.results),
    )


def _unpack(of: Sum, operands: Sequence[Any]) -> tuple[Arrays, Sequence[Any]]:
    return dict(zip(of.reads, operands, strict=False)), operands[len(of.reads) :]


def _own(term: Summand, arrays: Mapping[int, Any]) -> Arrays:
    """Those that a Summand takes, by its own positions."""
    return {own: arrays[at] for own, at in enumerate(term.values) if at in arrays}


def _add(totals: Arrays, places: Sequence[int], parts: Mapping[int, Any]) -> None:
    for own, part in parts.items():
        at = places[own]
        totals[at] = totals[at] + part if at in totals else part


def _with_directions(operation: Operation, values: Arrays, directions: Arrays) -> Arrays:
    return values | dict(enumerate(directions.values(), len(operation.form.inputs)))


def _types(*operands: Any, of: Sum, batch: Shape, placement: Placement | None) -> list[Any]:
    values, walk = _unpack(of, operands)
    types = {}
    for term in of.terms:
        shapes = term.operation.result_shapes(_shapes(_own(term, values).values()), _shapes(walk))
        for at, shape in zip(term.results, shapes, strict=True):
            types[at] = internals.result_type(operands[0], (*batch, *shape[-2:]), operands[0].dtype)
    whole = [types[at] for at in of.results]
    return sharding.typed(whole, _signature(of, batch, operands), placement) if placement else whole


def _lower(target: internals.Target, *operands: Any, of: Sum, batch: Shape, placement: Placement | None) -> list[Any]:
    local = partial(_lower_shard, target.platform, of, batch)
    if placement:
        return sharding.explicit(placement, local, _signature(of, batch, operands), operands)
    if target.automatic:
        identity = repr([(term.operation.text, term.values, term.results) for term in of.terms])
        return sharding.automatic(target, local, identity, _signature(of, batch, operands), operands)
    return local({}, *operands)


def _lower_shard(platform: str, of: Sum, batch: Shape, shards: Mapping[Any, int], *operands: Any) -> list[Any]:
    values, walk = _unpack(of, operands)
    owners, batch = of.operation.owners, sharding.batch_of_shard(batch, shards)
    count = len(owners)
    if owners:
        ordered, indices, types = walk[: count + 1], walk[count + 1 : 2 * count + 1], walk[2 * count + 1 :]
        if EDGE in shards:
            counts = [offsets.shape[-1] - 1 for offsets in walk[:count]]
            ordered = sorting.lowered(platform, owners, jnp.broadcast_arrays(*indices), counts)
        walk = [*ordered, *types]
    totals: Arrays = {}
    for term in of.terms:
        results = lowering.operation(platform, term.operation, list(_own(term, values).values()), walk)
        _add(totals, term.results, dict(enumerate(results)))
    return [jnp.broadcast_to(totals[at], (*batch, *totals[at].shape[-2:])) for at in of.results]


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, of: Sum, batch: Shape, **_: Any
) -> tuple[list[Any], list[Any]]:
    values, walk = _unpack(of, operands)
    moving = {at: tangent for at, tangent in _unpack(of, tangents)[0].items() if not internals.is_zero(tangent)}
    results = _bind(of, values, walk, batch)
    totals: Arrays = {}
    for term in of.terms:
        if moved := _own(term, moving):
            arrays = _with_directions(term.operation, _own(term, values), moved)
            _add(totals, term.results, _bind(sum_of(term.operation, tuple(moved)), arrays, walk, batch))
    changes = [
        sharding.moved(totals[at], jax.typeof(result).sharding) if at in totals else internals.zero_tangent(result)
        for at, result in results.items()
    ]
    return list(results.values()), changes


def _transpose(cotangents: Sequence[Any], *operands: Any, of: Sum, batch: Shape, **_: Any) -> list[Any]:
    values, walk = _unpack(of, operands)
    linear = {at: value.aval for at, value in values.items() if internals.is_undefined(value)}
    known = {at: value for at, value in values.items() if at not in linear}
    seeds = {at: seed for at, seed in zip(of.results, cotangents, strict=True) if not internals.is_zero(seed)}
    first_tangent = len(of.operation.form.inputs)
    totals: Arrays = {}
    if all(at >= first_tangent for at in linear):
        wrt = [of.moved[at - first_tangent] for at in linear]
        _add(totals, list(linear), _gradients(of.operation, known, seeds, wrt, walk, batch))
    else:
        for term in of.terms:
            own_seeds = {own: seeds[at] for own, at in enumerate(term.results) if at in seeds}
            wrt = list(_own(term, linear))
            gradients = _gradients(term.operation, _own(term, known), own_seeds, wrt, walk, batch)
            _add(totals, [term.values[own] for own in wrt], gradients)
    summed = [_summed_to(linear[at], totals[at]) if at in totals else None for at in of.reads]
    return [*summed, *[None] * len(walk)]


def _gradients(
    operation: Operation, known: Arrays, seeds: Arrays, wrt: Sequence[int], walk: Sequence[Any], batch: Shape
) -> Arrays:
    """By position in `wrt`."""
    arrays = _with_directions(operation, known, seeds)
    totals: Arrays = {}
    for term in operation.vjp(tuple(seeds), tuple(wrt)) if seeds and wrt else ():
        if not arrays.keys() >= set(term.values):
            names = ", ".join(operation.form.inputs[at] for at in wrt)
            raise ValueError(f"the product is transposed in {names} at once; expected arguments that it is linear in")
        _add(totals, term.results, _bind(sum_of(term.operation), _own(term, arrays), walk, batch))
    return totals


def _summed_to(kind: Any, gradient: Any) -> Any:
    axes = [axis for axis, length in enumerate(kind.shape) if length != gradient.shape[axis]]
    return sharding.moved(gradient.sum(axes, keepdims=True) if axes else gradient, kind.sharding)


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, of: Sum, batch: Shape, **_: Any
) -> tuple[list[Any], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    fronted = [operand[None] if axis is None else jnp.moveaxis(operand, axis, 0) for operand, axis in pairs]
    return list(_bind(of, *_unpack(of, fronted), (size, *batch)).values()), [0] * len(of.results)


def _prune(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    if all(used) or not any(used):
        return [any(used)] * len(equation.invars), equation if any(used) else None
    before = equation.params["of"]
    after = sum_of(before.operation, before.moved, tuple(_kept(before.results, used)))
    read = [at in after.reads for at in before.reads] + [True] * (len(equation.invars) - len(before.reads))
    return read, equation.replace(
        invars=_kept(equation.invars, read),
        outvars=_kept(equation.outvars, used),
        params=equation.params | {"of": after},
    )


def _kept(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


PRIMITIVE = internals.primitive(
    "gpuconv_sum", types=_types, lower=_lower, batch=_batch, jvp=_jvp, transpose=_transpose, prune=_prune
)

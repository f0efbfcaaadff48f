"""The operator's derivatives, in reverse and forward mode. They are calls of the same operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ...kernels.form.operation import MOST_CSR_ARRAYS, MOST_RESULTS, Operation, Summand, parse
from . import launch, private, shapes, slots
from .tensors import same


class _Call(NamedTuple):
    operation: Operation
    walk: Sequence[Tensor]
    """Not saved as the values are, so that a graph built in inference mode can be trained on."""
    keys: Any
    grad: bool
    forward_grad: bool


@private.uncompiled
def record(keys: Any, text: str, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """The operator's Autograd kernel. torch.func enters it once for each of its levels."""
    values, walk = slots.values_and_walk(tensors)
    call = _Call(
        parse(text), walk, keys & private.AFTER_AUTOGRAD, torch.is_grad_enabled(), private.forward_grad_enabled()
    )
    allowed = private.single_level_allowed()
    private.allow_single_level(True)
    try:
        return slots.padded(GpuconvForm.apply(call, *values), MOST_RESULTS)
    finally:
        private.allow_single_level(allowed)


class GpuconvForm(private.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, *values: Tensor) -> tuple[Tensor, ...]:
        if call.keys.highestPriorityTypeId() in private.BACKENDS:
            # Nothing lies between here and the kernel, so a second trip through the dispatcher is saved.
            results = launch.run(call.operation, values, call.walk)
        else:
            # A Function turns both modes off, and the outer levels of torch.func need them.
            with (
                torch.set_grad_enabled(call.grad),
                private.set_forward_grad(call.forward_grad),
                private.below_autograd(),
            ):
                walk = slots.padded(call.walk, MOST_CSR_ARRAYS)
                results = slots.filled(slots.FORM.redispatch(call.keys, call.operation.text, *walk, *values))
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*values)
        ctx.save_for_forward(*values)
        return tuple(results)

    @staticmethod
    @private.uncompiled
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        values = ctx.saved_tensors
        seeded, wrt = _present(cotangents), _needed(ctx)
        gradients: list[Tensor | None] = [None] * len(values)
        if seeded and wrt:
            terms = ctx.call.operation.vjp(seeded, wrt)
            totals = _sum(terms, [*values, *slots.filled(cotangents)], ctx.call.walk)
            for at, total in totals.items():
                gradients[wrt[at]] = _unbroadcast(total, values[wrt[at]])
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        values, operation, walk = ctx.saved_tensors, ctx.call.operation, ctx.call.walk
        # Forward mode stays on for the outer levels of jacfwd(jacfwd), so this level's tangents have to come off.
        with private.set_forward_grad(True):
            primals = [unpack_dual(value, level=0).primal for value in values]  # type: ignore[no-untyped-call]
            totals = _sum(operation.jvp(_present(tangents)), [*primals, *slots.filled(tangents)], walk)
            # A Summand that skips some value lacks the batch axes that only that value has.
            return tuple(
                totals[at].expand(shape) if at in totals else primals[0].new_zeros(shape)
                for at, shape in enumerate(shapes.of_results(operation, values, walk))
            )

    _compiled_autograd_key = staticmethod(private.compiled_autograd_key)


def _present(tensors: Sequence[Tensor | None]) -> tuple[int, ...]:
    return tuple(at for at, tensor in enumerate(tensors) if tensor is not None)


def _sum(terms: Sequence[Summand], arrays: Sequence[Tensor], walk: Sequence[Tensor]) -> dict[int, Tensor]:
    totals: dict[int, Tensor] = {}
    for operation, values, results in terms:
        for at, result in zip(results, slots.apply(operation.text, [arrays[at] for at in values], walk), strict=True):
            totals[at] = totals[at] + result if at in totals else result
    return totals


def _unbroadcast(gradient: Tensor, value: Tensor) -> Tensor:
    # `sum_to_size` cannot be traced where a length depends on data.
    axes = [axis for axis in range(value.ndim - 2) if same(value.shape[axis], 1) and not same(gradient.shape[axis], 1)]
    return gradient.sum(axes, keepdim=True) if axes else gradient


def _needed(ctx: Any) -> tuple[int, ...]:
    """The values whose gradients this backward pass uses. `needs_input_grad` holds all that any pass might."""
    wrt = tuple(at for at, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
    # The engine knows nothing of a node that is called by hand, or by compiled autograd.
    if len(wrt) < 2 or private.current_node() is not ctx:
        return wrt
    nodes = ctx.next_functions
    return tuple(at for at in wrt if _will_execute(nodes[at][0]))


def _will_execute(node: Any) -> bool:
    try:
        return bool(private.will_execute(node))
    except RuntimeError:
        # torch refuses to answer for a leaf whose gradient `autograd.grad` was asked for.
        return True

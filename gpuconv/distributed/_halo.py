"""The halo exchange and its adjoint on `torch.distributed`, each of which is the other's backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._agreement import NO_CAUSE, agree
from ._part import Part


class _Step(NamedTuple):
    part: Part
    group: dist.ProcessGroup | None
    adjoint: bool
    number: int


@torch.compiler.disable  # type: ignore[untyped-decorator]
def exchange(x: Tensor, part: Part, group: dist.ProcessGroup | None) -> Tensor:
    agreement = agree(x, part, group, NO_CAUSE)
    # If the others are going to send this rank gradients, its backward pass has to come here too.
    link = x.new_empty(0, requires_grad=True) if agreement.requires_grad and not x.requires_grad else None
    return _recorded(_Step(part, group, False, agreement.number), x, link)


def _recorded(step: _Step, x: Tensor, link: Tensor | None) -> Tensor:
    result: Tensor = GpuconvExchange.apply(step, x, link)[0]  # type: ignore[no-untyped-call]
    return result


class GpuconvExchange(torch.autograd.Function):
    """Its second result is an empty tensor that links a derivative to it.

    A cotangent may be a constant on one rank alone, such as one with no edges. The link keeps that rank's next backward
    pass from skipping an exchange that the others wait in.
    """

    @staticmethod
    def forward(ctx: Any, step: _Step, x: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.step, link = step, x.new_empty(0)
        ctx.save_for_backward(link)
        return (_summed if step.adjoint else _extended)(x, step), link

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, _: Tensor) -> tuple[None, Tensor, None]:
        # A checkpoint repeats the forward pass as this is read, so it has to come before the agreement.
        (link,) = ctx.saved_tensors
        return None, _derivative(ctx.step, not ctx.step.adjoint, cotangent, link), None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: Tensor | None) -> tuple[Tensor, Tensor]:
        return _derivative(ctx.step, ctx.step.adjoint, tangent, None), tangent.new_empty(0)


def _derivative(of: _Step, adjoint: bool, x: Tensor, link: Tensor | None) -> Tensor:
    cause = 2 * of.number + adjoint
    return _recorded(of._replace(adjoint=adjoint, number=agree(x, of.part, of.group, cause).number), x, link)


def _extended(x: Tensor, step: _Step) -> Tensor:
    route = step.part._route
    result = x.new_empty((step.part.graph.num_senders, *x.shape[1:]))
    result[: len(x)] = x
    sent = result.index_select(0, torch.as_tensor(route.rows, device=x.device))
    _swap(sent, route.sent, result[len(x) :], route.received, step)
    return result


def _summed(x: Tensor, step: _Step) -> Tensor:
    route, count = step.part._route, step.part.graph.num_nodes
    result, sent = (x.new_empty(rows.shape).copy_(rows) for rows in (x[:count], x[count:]))
    received = x.new_empty((len(route.rows), *x.shape[1:]))
    _swap(sent, route.received, received, route.sent, step)
    rows = torch.as_tensor(route.rows, device=x.device)
    # No row occurs twice for one rank, so the order of each sum is that of the ranks, even on CUDA.
    start = 0
    for count in route.sent.values():
        result.index_add_(0, rows[start : start + count], received[start : start + count])
        start += count
    return result


def _swap(
    sent: Tensor, to_each: Mapping[int, int], received: Tensor, from_each: Mapping[int, int], step: _Step
) -> None:
    """Rows travel as bytes, so that no backend has to know their dtype."""
    size = math.prod(sent.shape[1:]) * sent.element_size()
    received, sent = (tensor.view(-1).view(torch.uint8) for tensor in (received, sent))
    lengths = [0] * step.part.num_parts, [0] * step.part.num_parts
    for by_rank, counts in zip(lengths, (from_each, to_each), strict=True):
        for rank, rows in counts.items():
            by_rank[rank] = size * rows
    dist.all_to_all_single(received, sent, *lengths, step.group)

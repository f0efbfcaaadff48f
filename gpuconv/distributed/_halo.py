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


class _Spec(NamedTuple):
    """One exchange. The `adjoint` sends ghost rows back, and adds each to the row that it is a copy of."""

    part: Part
    group: dist.ProcessGroup | None
    adjoint: bool
    number: int


@torch.compiler.disable  # type: ignore[untyped-decorator]
def exchange(x: Tensor, part: Part, group: dist.ProcessGroup | None) -> Tensor:
    agreement = agree(x, part, group, NO_CAUSE)
    # If any rank needs gradients then all must take part in the backward pass, so give autograd a reason to visit.
    link = x.new_empty(0, requires_grad=True) if agreement.requires_grad and not x.requires_grad else None
    return _recorded(_Spec(part, group, False, agreement.number), x, link)


def _recorded(spec: _Spec, x: Tensor, link: Tensor | None) -> Tensor:
    result: Tensor = GpuconvExchange.apply(spec, x, link)[0]  # type: ignore[no-untyped-call]
    return result


class GpuconvExchange(torch.autograd.Function):
    """The exchange, with an empty tensor, the *link*, as a second result that its backward pass depends on.

    A cotangent may be a constant on one rank alone, such as one with no edges. Without the link, that rank's double
    backward would skip an exchange in which the other ranks wait for it.
    """

    @staticmethod
    def forward(ctx: Any, spec: _Spec, x: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.spec, link = spec, x.new_empty(0)
        ctx.save_for_backward(link)
        return (_summed if spec.adjoint else _extended)(x, spec), link

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, _: Tensor) -> tuple[None, Tensor, None]:
        # Under activation checkpointing, reading this repeats the forward exchange, so it must come before `agree`.
        (link,) = ctx.saved_tensors
        return None, _derivative(ctx.spec, not ctx.spec.adjoint, cotangent, link), None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: Tensor | None) -> tuple[Tensor, Tensor]:
        return _derivative(ctx.spec, ctx.spec.adjoint, tangent, None), tangent.new_empty(0)


def _derivative(of: _Spec, adjoint: bool, x: Tensor, link: Tensor | None) -> Tensor:
    cause = 2 * of.number + adjoint
    return _recorded(of._replace(adjoint=adjoint, number=agree(x, of.part, of.group, cause).number), x, link)


def _extended(x: Tensor, spec: _Spec) -> Tensor:
    route = spec.part._route
    result = x.new_empty((spec.part.graph.num_senders, *x.shape[1:]))
    result[: len(x)] = x
    sent = result.index_select(0, torch.as_tensor(route.rows, device=x.device))
    _swap(sent, route.sent, result[len(x) :], route.received, spec)
    return result


def _summed(x: Tensor, spec: _Spec) -> Tensor:
    route, count = spec.part._route, spec.part.graph.num_nodes
    result, sent = (x.new_empty(rows.shape).copy_(rows) for rows in (x[:count], x[count:]))
    received = x.new_empty((len(route.rows), *x.shape[1:]))
    _swap(sent, route.received, received, route.sent, spec)
    rows = torch.as_tensor(route.rows, device=x.device)
    # No row occurs twice for one rank, so the order of each sum is that of the ranks, even on CUDA.
    start = 0
    for count in route.sent.values():
        result.index_add_(0, rows[start : start + count], received[start : start + count])
        start += count
    return result


def _swap(
    sent: Tensor, to_each: Mapping[int, int], received: Tensor, from_each: Mapping[int, int], spec: _Spec
) -> None:
    """Rows travel as bytes, so that no backend has to know their dtype."""
    size = math.prod(sent.shape[1:]) * sent.element_size()
    received, sent = (tensor.view(-1).view(torch.uint8) for tensor in (received, sent))
    lengths = [0] * spec.part.num_parts, [0] * spec.part.num_parts
    for by_rank, counts in zip(lengths, (from_each, to_each), strict=True):
        for rank, rows in counts.items():
            by_rank[rank] = size * rows
    dist.all_to_all_single(received, sent, *lengths, spec.group)

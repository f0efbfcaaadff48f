"""Checks that all ranks are making the same exchange, by comparing a small header before any rows are sent.

Backends do not check that ranks agree on sizes. If they differ, gloo ends the process or leaves rows unwritten, and
NCCL may hang.
"""

from __future__ import annotations

import itertools
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..interop import type_name
from ._part import Part

NO_CAUSE = -1
"""The `cause` of an exchange that the user called, and that is no derivative of another."""

_DTYPES = {zlib.crc32(str(kind).encode()): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
_CODES = {kind: code for code, kind in _DTYPES.items()}
_MOST_AXES = 5
_numbers = itertools.count()


class _Header(NamedTuple):
    refused: int
    """Whether this rank's own arguments are wrong."""
    cause: int
    """Twice the number of the exchange that this one is a derivative of, plus one if this one is an adjoint."""
    number: int = 0
    fingerprint: int = 0
    requires_grad: int = 0
    dtype: int = 0
    row: tuple[int, ...] = (-1,) * (_MOST_AXES - 1)
    """The other axes' lengths, padded with -1."""

    def describe_x(self) -> str:
        lengths = "".join(f", {length}" for length in self.row if length >= 0) or ","
        return f"shape (rows{lengths}) and dtype {_DTYPES.get(self.dtype)}"

    def describe_step(self) -> str:
        return "a new exchange" if self.cause == NO_CAUSE else f"a derivative of exchange {self.cause // 2}"


class Agreement(NamedTuple):
    number: int
    """Identifies this exchange, and is the same on all ranks."""
    requires_grad: bool
    """Whether x requires a gradient on any rank."""


def agree(x: Any, part: Any, group: dist.ProcessGroup | None, cause: int) -> Agreement:
    """Compare headers with the other ranks. It raises on every rank, or on none."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group lacks this process; expected one in which it has a rank")
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    refusal = _refusal(x, part, rank, size, devices) if cause == NO_CAUSE else None
    if refusal:
        mine = _Header(True, cause)
    else:
        row = (*x.shape[1:], *[-1] * (_MOST_AXES - x.ndim))
        requires_grad = x.requires_grad and torch.is_grad_enabled()
        mine = _Header(False, cause, next(_numbers), part._route.fingerprint, requires_grad, _CODES[x.dtype], row)
    movable = isinstance(x, Tensor) and x.device.type in devices
    numbers = torch.tensor([*mine[:-1], *mine.row], dtype=torch.int64, device=x.device if movable else devices[0])
    # One reduction gives each field's greatest and least value, in a size that does not grow with the ranks.
    extremes = torch.stack([numbers, -numbers])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    greatest, negated = extremes.tolist()
    most, least = _header(greatest), _header([-number for number in negated])
    if not most.refused and most == least._replace(number=most.number, requires_grad=most.requires_grad):
        return Agreement(most.number, bool(most.requires_grad))
    gathered = numbers.new_empty((size, len(numbers)))
    dist.all_gather(list(gathered), numbers, group)
    raise refusal or _mismatch([_header(row) for row in gathered.tolist()], rank)


def _header(numbers: list[int]) -> _Header:
    fixed = len(_Header._fields) - 1
    return _Header._make([*numbers[:fixed], tuple(numbers[fixed:])])


def _mismatch(headers: list[_Header], rank: int) -> Exception:
    mine = headers[rank]
    for other, header in enumerate(headers):
        if header.refused:
            return ValueError(
                f"x or part is wrong on rank {other}, whose error says how; expected both to fit its rank"
            )
    for other, header in enumerate(headers):
        if header.cause != mine.cause:
            return RuntimeError(
                f"rank {other} is in {header.describe_step()}; expected {mine.describe_step()}, as on rank {rank}: "
                "every rank has to make the same exchanges, and to differentiate the same ones"
            )
        if header.fingerprint != mine.fingerprint:
            return ValueError(f"part on rank {other} is of another partition; expected the same as on rank {rank}")
        if (header.dtype, header.row) != (mine.dtype, mine.row):
            break
    return (ValueError if header.dtype == mine.dtype else TypeError)(
        f"x has {header.describe_x()} on rank {other}; expected {mine.describe_x()}, as on rank {rank}"
    )


def _refusal(x: Any, part: Any, rank: int, size: int, devices: list[str]) -> Exception | None:
    if not isinstance(part, Part):
        return TypeError(f"part has type {type_name(part)}; expected a gpuconv.distributed.Part")
    if (part.index, part.num_parts) != (rank, size):
        return ValueError(f"part is {part.index} of {part.num_parts}; expected {rank} of {size}, as this rank is")
    if not isinstance(x, Tensor):
        return TypeError(f"x has type {type_name(x)}; expected a torch tensor")
    if x.layout != torch.strided or x.is_nested or x.device.type not in devices:
        return TypeError(f"x is a {x.layout} tensor on {x.device}; expected a dense one on {' or '.join(devices)}")
    if not 1 <= x.ndim <= _MOST_AXES or x.shape[0] != part.graph.num_nodes:
        return ValueError(
            f"x has shape {tuple(x.shape)}; expected ({part.graph.num_nodes}, ...): "
            f"one row for each of part.nodes, and at most {_MOST_AXES} axes"
        )
    return None

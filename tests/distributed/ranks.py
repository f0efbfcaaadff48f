"""What each process of `test_exchange` runs: `python -m tests.distributed.ranks FOLDER RANK`. A check raises."""

import os
import pickle
import re
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gpuconv
import gpuconv.nn
from gpuconv.distributed import exchange, partition

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "scaling.md").read_text()
WORLD = 4
NODES = 12
TP = gpuconv.TensorProduct("3x0e+3x1o", "0e+1o", "3x0e+3x1o", [(0, 1, 1, "uvu", True), (1, 1, 0, "uvu", True)])

_random = np.random.default_rng(0)
POSITIONS, FEATURES, TARGETS = (torch.tensor(_random.standard_normal((NODES, width))) for width in (3, 12, 3))
# Nodes 0 to 7 are one cluster and 8 and 9 another. Node 10 only sends, and node 11 is alone.
_pairs = [(s, r) for s in range(8) for r in range(8) if s != r and _random.random() < 0.6] + [(8, 9), (9, 8), (10, 0)]
SENDERS, RECEIVERS = torch.tensor(_random.permutation(_pairs)).T
GRAPH = gpuconv.Graph(senders=SENDERS, receivers=RECEIVERS, num_nodes=NODES)
ROUND_ROBIN = np.arange(NODES) % WORLD
# Part 1 has no ghosts, part 2 no edges and part 3 no nodes.
DEGENERATE = [0] * 8 + [1, 1, 2, 2]


class Potential(torch.nn.Module):
    """Two layers, so that features travel as well as positions."""

    def __init__(self):
        super().__init__()
        self.matrices = torch.nn.Parameter(torch.tensor(np.random.default_rng(1).standard_normal((2, 2, 6))))
        self.conv = gpuconv.nn.TensorProductConv(TP)

    def energy(self, positions, x, senders, receivers, extend, convolve):
        vectors = extend(positions)[senders] - positions[receivers]
        squares = vectors.square().sum(1, keepdim=True)
        y = torch.cat([torch.ones_like(squares), vectors], 1)
        for matrix in self.matrices:
            x = torch.tanh(x + convolve(extend(x), y, torch.cat([squares.sin(), (-squares).exp()], 1) @ matrix))
        return x.square().sum()

    def forces(self, positions, *arguments):
        positions = positions.clone().requires_grad_()
        return -torch.autograd.grad(self.energy(positions, *arguments), positions, create_graph=True)[0]

    def forward(self, part, group):
        def extend(x):
            return exchange(x, part, group=group)

        def convolve(x, y, w):
            return self.conv(x, y, w, part.graph)

        return self.forces(POSITIONS[part.nodes], FEATURES[part.nodes], part.senders, part.receivers, extend, convolve)


def own_part(group=None, **how):
    return partition(GRAPH, dist.get_world_size(group), **how)[dist.get_rank(group)].to(like=POSITIONS)


def assert_close(result, right, whole=None):
    size = float((right if whole is None else whole).abs().max())
    assert np.isfinite(size)
    torch.testing.assert_close(result, right, rtol=0, atol=1e-12 * size)


def forces_and_their_loss(expected, group, **how):
    part, size = own_part(group, **how), dist.get_world_size(group)
    model = torch.nn.parallel.DistributedDataParallel(Potential(), process_group=group)
    runs = []
    for _ in range(3):
        model.zero_grad()
        forces = model(part, group)
        (size * (forces - TARGETS[part.nodes]).square().sum()).backward()
        assert_close(forces.detach(), expected["forces"][part.nodes], expected["forces"])
        assert_close(model.module.matrices.grad, expected["gradient"])
        runs.append(forces.detach())
    assert all(torch.equal(run, runs[0]) for run in runs)


def every_order_and_mode():
    part = own_part(assignment=ROUND_ROBIN)
    rows = torch.cat([part.nodes, part.ghosts])
    copies = torch.ones(NODES, dtype=torch.float64)
    for sender, _ in {(s, r % WORLD) for s, r in _pairs if s % WORLD != r % WORLD}:
        copies[sender] += 1
    x = POSITIONS[part.nodes].requires_grad_()
    right = copies[part.nodes, None] * x.detach().exp()
    total = checkpoint(lambda x: exchange(x, part).exp(), x, use_reentrant=False)
    for _ in range(4):
        (total,) = torch.autograd.grad(total.sum(), x, create_graph=True)
        assert_close(total.detach(), right)
    with forward_ad.dual_level():
        dual = exchange(forward_ad.make_dual(POSITIONS[part.nodes], TARGETS[part.nodes]), part)
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, TARGETS[rows])
    compiled = torch.compile(lambda x: 2 * exchange(x + 1, part), backend="eager")
    assert torch.equal(compiled(POSITIONS[part.nodes]), 2 * (POSITIONS[rows] + 1))

    numbers = torch.arange(NODES)
    for whole in (numbers, numbers > 5, FEATURES.bfloat16(), FEATURES.reshape(NODES, 4, 3), FEATURES[:, :0]):
        assert torch.equal(exchange(whole[part.nodes], pickle.loads(pickle.dumps(part))), whole[rows])
    assert torch.equal(exchange(FEATURES[part.nodes].T.contiguous().T[:, ::2], part), FEATURES[rows, ::2])


def sums_go_in_the_order_of_the_ranks():
    star = gpuconv.Graph(senders=np.zeros(WORLD, int), receivers=np.arange(WORLD), num_nodes=WORLD)
    rank = dist.get_rank()
    x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    time.sleep(0.05 * (WORLD - rank))  # So that they arrive in the other order.
    rows = exchange(x, partition(star, WORLD, assignment=np.arange(WORLD))[rank])
    (rows[-1] * [1.0, 2.0**60, -(2.0**60), 3.0][rank]).backward()
    assert x.grad.item() == (3 if rank == 0 else 0)


def only_ghost_rows_travel():
    rank, part = dist.get_rank(), own_part(assignment=ROUND_ROBIN)
    crossing = {(s, r % WORLD) for s, r in _pairs if s % WORLD != r % WORLD}
    lent, taken = sum(s % WORLD == rank for s, _ in crossing), sum(taker == rank for _, taker in crossing)
    x = torch.ones(len(part.nodes), 1000, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        exchange(x, part).sum().backward()
    sent = [(event.name, event.input_shapes) for event in profile.events() if event.name.startswith("gloo:")]
    header = ("gloo:all_reduce", [[2, 10]])
    assert sent == [header, ("gloo:all_to_all", [[4000 * lent]]), header, ("gloo:all_to_all", [[4000 * taken]])], sent


def constants_on_one_rank():
    """Without care, rank 2 would leave the others waiting in the first backward pass, and rank 3 in the second."""
    rank, part = dist.get_rank(), own_part(assignment=DEGENERATE)
    x = POSITIONS[part.nodes].requires_grad_(rank != 2)
    exchange(x, part).sum().backward()
    assert x.grad is None if rank == 2 else torch.equal(x.grad, torch.ones_like(x))

    x = POSITIONS[part.nodes].requires_grad_()
    rows = exchange(x, part)
    (gradient,) = torch.autograd.grad(rows.sum() if rank == 3 else rows.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(gradient.sum(), x)
    assert torch.equal(second, 2 + 2.0 * (part.nodes == 10)[:, None].expand(x.shape).double())


def wrong_arguments_raise_everywhere():
    rank, part = dist.get_rank(), own_part(assignment=ROUND_ROBIN)
    x, other = FEATURES[part.nodes], own_part(assignment=(ROUND_ROBIN + 1) % WORLD)
    theirs = ValueError, "x or part is wrong on rank 1"
    cases = [
        (x[1:], part, (ValueError, r"x has shape \(2, 12\); expected \(3, ...\)"), theirs),
        (x.numpy(), part, (TypeError, "x has type numpy.ndarray; expected a torch tensor"), theirs),
        (x.to("meta"), part, (TypeError, "on meta; expected a dense one on cpu"), theirs),
        (x, None, (TypeError, "part has type NoneType"), theirs),
        (x, partition(GRAPH, WORLD, assignment=ROUND_ROBIN)[0], (ValueError, "part is 0 of 4; expected 1"), theirs),
        (x, other, *[(ValueError, "is of another partition")] * 2),
        (x[:, 1:], part, *[(ValueError, r"shape \(rows, 11\)")] * 2),
        (x.reshape(3, 3, 4), part, *[(ValueError, r"shape \(rows, 3, 4\)")] * 2),
        (x.long(), part, *[(TypeError, "dtype torch.int64")] * 2),
    ]
    for *wrong, own, others in cases:
        error, message = own if rank == 1 else others
        with pytest.raises(error, match=message):
            exchange(*(wrong if rank == 1 else (x, part)))

    x.requires_grad_()
    first, second = exchange(x, part), exchange(x, part)
    with pytest.raises(RuntimeError, match=r"is in a derivative of exchange \d+; expected a derivative of"):
        (first if rank == 1 else second).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="a new exchange"):
        exchange(x, part) if rank == 1 else second.sum().backward()
    assert torch.equal(exchange(x, part), FEATURES[torch.cat([part.nodes, part.ghosts])])


def the_code_in_the_docs():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    assert names["forces"].shape == (len(names["part"].nodes), 3) and names["forces"].abs().sum() > 0


def a_rank_that_never_comes():
    part, group = own_part(assignment=ROUND_ROBIN), dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    if dist.get_rank() != 1:
        with pytest.raises(RuntimeError):
            exchange(FEATURES[part.nodes], part, group=group)
    dist.barrier()


def a_rank_that_dies():
    """After the header, when the others already count on its rows."""
    part = own_part(assignment=ROUND_ROBIN)
    if dist.get_rank() == 1:
        with mock.patch.object(dist, "all_to_all_single", lambda *_: os._exit(9)):
            exchange(FEATURES[part.nodes], part)
    with pytest.raises(RuntimeError):
        exchange(FEATURES[part.nodes], part)


def main(folder, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=120))
    expected = torch.load(folder / "expected.pt")
    pairs = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    with pytest.raises(ValueError, match="group lacks this process"):
        exchange(FEATURES, None, group=pairs[1 - rank % 2])
    forces_and_their_loss(expected, pairs[rank % 2], positions=POSITIONS)
    for how in ({"positions": POSITIONS}, {"assignment": ROUND_ROBIN}, {"assignment": DEGENERATE}):
        forces_and_their_loss(expected, None, **how)
    every_order_and_mode()
    sums_go_in_the_order_of_the_ranks()
    only_ghost_rows_travel()
    constants_on_one_rank()
    wrong_arguments_raise_everywhere()
    the_code_in_the_docs()
    a_rank_that_never_comes()
    a_rank_that_dies()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    # A group that has lost a rank cannot be shut down in order.
    os._exit(0)

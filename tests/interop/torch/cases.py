"""One tiny convolution, computed by gpuconv and by e3nn."""

import functools
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuconv
import gpuconv.nn
from gpuconv.kernels.form.operation import parse

from ...oracle import default_dtype, module_of, sample

ROOT = Path(__file__).resolve().parents[3]
TP = gpuconv.TensorProduct.channelwise("2x0e+3x1o", "0e+1o", keep="0e+1o+1e")


@functools.cache
def e3nn_product(tp=TP):
    """As plain Python, which torch.func can transform and TorchScript's executor cannot slow down."""
    import e3nn

    previous = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_mode="eager")
    try:
        with default_dtype(torch.float64):
            return module_of.__wrapped__(tp)
    finally:
        e3nn.set_optimization_defaults(**previous)


class Case:
    def __init__(self, nodes=4, edges=9, seed=0, senders=None, tp=TP):
        drawn = sample(tp, nodes, edges, seed, senders)
        self.tp, self.nodes = tp, nodes
        self.senders, self.receivers = torch.tensor(drawn.senders), torch.tensor(drawn.receivers)
        self.x, self.y, self.w, self.dz = map(torch.tensor, (drawn.x, drawn.y, drawn.w, drawn.dz))
        self.inputs = self.x, self.y, self.w

    @functools.cached_property
    def graph(self):
        return gpuconv.Graph(
            senders=self.senders, receivers=self.receivers, num_nodes=self.nodes, num_senders=len(self.x)
        )

    def leaves(self):
        return [tensor.clone().requires_grad_() for tensor in self.inputs]

    def ours(self, x, y, w):
        return gpuconv.conv(self.tp, x, y, w, self.graph)

    def theirs(self, x, y, w):
        return plain(x, y, w, self.receivers, self.senders, self.nodes, self.tp)


def plain(x, y, w, receivers, senders, nodes=None, tp=TP):
    messages = e3nn_product(tp)(x[senders], y, w)
    return messages.new_zeros(len(x) if nodes is None else nodes, messages.shape[-1]).index_add(0, receivers, messages)


def assert_close(results, expected, tolerance=1e-11):
    """Each tensor against its own largest value."""
    for result, right in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert result.shape == right.shape
        if right.numel():
            error, size = (result - right).abs().max(), right.abs().max()
            assert error <= tolerance * size < torch.inf, f"error {error:.2e} beside values of {size:.2e}"


def with_gradients(function, inputs, dz):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    z = function(*leaves)
    return z, *torch.autograd.grad(z, leaves, dz)


class Calls(TorchDispatchMode):
    """Notes the partials that each call of the operator computes."""

    def __init__(self):
        super().__init__()
        self.wanted = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.gpuconv.form_v1.default:
            self.wanted.append(parse(args[0]).form.wanted)
        return function(*args, **(kwargs or {}))


def in_a_fresh_process(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

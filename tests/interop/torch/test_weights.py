"""Every kind of product and of weights through torch, to third order."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from e3nn import o3
from torch.fx.experimental.proxy_tensor import make_fx

import gpuconv
import gpuconv.nn
from gpuconv import Radial

from ...oracle import default_dtype, random_mixture
from .cases import TP, Calls, Case, assert_close, e3nn_product, plain, with_gradients

RATES = torch.linspace(0.5, 2, TP.weight_numel, dtype=torch.float64)
TABLE = gpuconv.RadialTable.fit(lambda r: np.sin(r[:, None] * RATES.numpy()), 5.0, tolerance=1e-10)


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def derivatives(function, inputs, orders):
    """The result, and gradients of ever higher order, each of a square of the last."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    found = [[function(*leaves)]]
    for order in range(orders):
        loss = sum(((tensor + noise(*tensor.shape, seed=order)) ** 2).mean() for tensor in found[-1] if tensor.numel())
        found.append(torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True))
    return found


@pytest.mark.parametrize("seed", [0, 1, 2, 5])
def test_every_mode(seed):
    case = Case(tp=random_mixture(seed), seed=seed)
    orders = 2 + (seed == 0)
    assert_close(derivatives(case.ours, case.inputs, orders), derivatives(case.theirs, case.inputs, orders))


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_every_mode_with_no_graph(seed):
    case = Case(tp=random_mixture(seed), seed=seed)
    inputs = case.x[:, None], case.y[None], case.w if case.tp.shared_weights else case.w[None]
    assert_close(derivatives(case.tp, inputs, 2), derivatives(e3nn_product(case.tp), inputs, 2))


@pytest.mark.parametrize("seed", range(8))
def test_the_module_takes_the_state_of_e3nns_in_every_mode(seed):
    state = dict(random_mixture(seed)._state)
    del state["layout"]
    with default_dtype(torch.float64):
        theirs = o3.TensorProduct(**state, _optimize_einsums=False)
    ours, case = gpuconv.nn.TensorProduct(**state).double(), Case(tp=random_mixture(seed))
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    inputs = (case.x[case.senders], case.y) if theirs.internal_weights else (case.x[case.senders], case.y, case.w)
    assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize(("typed", "limit", "orders"), [(False, None, 3), (True, None, 2), (False, 0, 2)])
def test_a_radial(typed, limit, orders):
    case, types = Case(), torch.arange(9) % 2
    inputs = case.x, case.y, noise(9, 5), noise(2, 5, TP.weight_numel) if typed else noise(5, TP.weight_numel)

    def ours(x, y, hidden, matrix):
        w = Radial(hidden, matrix, types=types if typed else None)
        return gpuconv.conv(TP, x, y, w, case.graph, options=gpuconv.Options(fusion_limit=limit))

    def theirs(x, y, hidden, matrix):
        return case.theirs(x, y, (hidden[:, None] @ (matrix[types] if typed else matrix))[:, 0])

    assert_close(derivatives(ours, inputs, orders), derivatives(theirs, inputs, orders), 1e-12)


def test_nothing_as_wide_as_the_weights_is_saved_and_forces_skip_the_matrix():
    case, saved = Case(), []
    leaves = [tensor.requires_grad_() for tensor in (case.y, noise(9, 5), noise(5, TP.weight_numel))]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t), Calls() as calls:
        z = gpuconv.conv(TP, case.x, case.y, Radial(leaves[1] * 1, leaves[2] * 1), case.graph)
        torch.autograd.grad(z, leaves[:2], case.dz, create_graph=True)
    assert saved and (9, TP.weight_numel) not in saved and calls.wanted == [("z",), ("y", "hidden")]


def tabulated(case):
    def ours(x, y, lengths):
        return gpuconv.conv(TP, x, y, TABLE(lengths), case.graph)

    def theirs(x, y, lengths):
        return case.theirs(x, y, torch.sin(lengths[:, None] * RATES))

    return ours, theirs, (case.x, case.y, torch.linspace(0.3, 4.7, len(case.y), dtype=torch.float64))


def test_a_table():
    ours, theirs, inputs = tabulated(Case())
    # Each derivative of a spline is less accurate than the one before.
    found = zip(derivatives(ours, inputs, 3), derivatives(theirs, inputs, 3), (1e-10, 1e-9, 1e-7, 1e-4), strict=True)
    for arguments in found:
        assert_close(*arguments)
    assert torch.autograd.gradgradcheck(ours, [tensor.requires_grad_() for tensor in inputs], check_fwd_over_rev=True)


def test_a_table_under_transforms():
    ours, theirs, (x, y, lengths) = tabulated(Case())
    hessians = [torch.func.hessian(lambda r, f=f: f(x, y, r).square().sum())(lengths) for f in (ours, theirs)]
    assert_close(*hessians, 1e-7)
    assert_close(
        make_fx(ours, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x, y, lengths)(x, y, lengths),
        theirs(x, y, lengths),
        1e-10,
    )
    with pytest.raises(ValueError, match=r"lengths\[0\] is -0.3; expected at least the table's start"):
        ours(x, y, -lengths)


class Layer(torch.nn.Module):
    """Uses each kind of term that a stored program can hold."""

    def __init__(self):
        super().__init__()
        self.matrix, self.table = torch.nn.Parameter(noise(2, 5, TP.weight_numel)), TABLE
        self.dense = gpuconv.TensorProduct(
            "2x0e+3x1o", "2x0e", "2x1o+1x0e", [(1, 0, 0, "uvw", True), (0, 0, 1, "uvu<v", False)], shared_weights=True
        )

    def forward(self, x, y, lengths, receivers, senders, convolve=None):
        graph = gpuconv.Graph(senders=senders, receivers=receivers, num_nodes=x.shape[0])
        hidden, types, shared = torch.cos(lengths[:, None] * self.matrix[0, :, 0]), senders % 2, self.matrix[0, 0, :12]
        if convolve:
            kinds = (hidden[:, None] @ self.matrix[types])[:, 0], torch.sin(lengths[:, None] * RATES)
            return *(convolve(TP, x, y, w) for w in kinds), convolve(self.dense, x, y[:, :2], shared)
        kinds = Radial(hidden, self.matrix, types=types), self.table(lengths)
        return *(gpuconv.conv(TP, x, y, w, graph) for w in kinds), gpuconv.conv(self.dense, x, y[:, :2], shared, graph)


def arguments_of(nodes, edges):
    case = Case(nodes, edges)
    return case.x, case.y, torch.linspace(0.3, 4.7, edges, dtype=torch.float64), case.receivers, case.senders


def assert_is_layer(function):
    for size in ((7, 19), (9, 30)):
        *_, receivers, senders = arguments = arguments_of(*size)
        right = Layer()(*arguments, lambda tp, x, y, w, r=receivers, s=senders: plain(x, y, w, r, s, tp=tp))
        assert_close(function(*arguments), right, 1e-10)


def exported():
    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    return torch.export.export(Layer(), arguments_of(4, 9), dynamic_shapes=[{0: nodes}, *[{0: edges}] * 4])


def test_one_compilation_serves_all_sizes():
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    assert_is_layer(torch.compile(Layer(), fullgraph=True, dynamic=True, backend=counter))
    assert counter.frame_count == 1


def test_two_tables_as_arguments_of_a_compiled_function():
    torch.compiler.reset()
    case, double = (
        Case(),
        gpuconv.RadialTable.fit(lambda r: 2 * np.sin(r[:, None] * RATES.numpy()), 5.0, tolerance=1e-10),
    )
    _, theirs, inputs = tabulated(case)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def both(first, second, x, y, lengths, graph):
        return [gpuconv.conv(TP, x, y, table(lengths), graph) for table in (first, second)]

    z = theirs(*inputs)
    assert_close(both(TABLE, double, *inputs, case.graph), [z, 2 * z], 1e-10)
    assert_close(both(double, TABLE, *inputs, case.graph), [2 * z, z], 1e-10)


def test_vmap_over_the_hidden_layer_alone():
    case, hidden, matrix = Case(), noise(3, 9, 5), noise(5, TP.weight_numel)
    found = torch.vmap(lambda w: case.ours(case.x, case.y, w), (Radial(0, None),))(Radial(hidden, matrix))
    assert_close(found, torch.stack([case.theirs(case.x, case.y, one @ matrix) for one in hidden]))


def test_export_and_a_stored_program():
    torch.export.save(exported(), saved := io.BytesIO())
    for source in (saved, Path(__file__).parent / "stored" / "weights-v1.pt2"):
        assert_is_layer(torch.export.load(source).module())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits(dtype):
    case = Case()
    inputs = [tensor.to(dtype) for tensor in (*case.inputs, case.dz)]
    results = with_gradients(case.ours, inputs[:3], inputs[3])
    expected = with_gradients(case.theirs, [tensor.double() for tensor in inputs[:3]], inputs[3].double())
    assert all(result.dtype == dtype for result in results)
    assert_close([result.double() for result in results], list(expected), torch.finfo(dtype).eps / 2)


def test_a_sender_with_100000_edges():
    edges = 100_000
    graph = gpuconv.Graph(senders=torch.zeros(edges, dtype=int), receivers=torch.arange(edges) % 50, num_nodes=50)
    x, y, w, dz = (
        torch.full((rows, like.shape[1]), 0.1)
        for rows, like in zip((50, edges, edges, 50), (*Case().inputs, Case().dz), strict=True)
    )
    one = with_gradients(lambda *inputs: e3nn_product()(*inputs), [t[:1].double() for t in (x, y, w)], dz[:1].double())
    assert_close(
        with_gradients(lambda *inputs: gpuconv.conv(TP, *inputs, graph), (x, y, w), dz)[1][:1], edges * one[1], 1e-6
    )


def test_a_change_of_layout_has_gradients():
    def convert(x):
        return gpuconv.convert_layout(x, "2x0e+3x1o", source="mul_ir", target="ir_mul")

    assert convert(torch.arange(11)).tolist() == [0, 1, 2, 5, 8, 3, 6, 9, 4, 7, 10]
    assert torch.autograd.gradcheck(convert, Case().x.requires_grad_())

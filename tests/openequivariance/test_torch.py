"""The torch modules, against e3nn."""

import copy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import gpuconv.openequivariance as oeq
from gpuconv.kernels.form.operation import parse

from .. import oracle
from . import cases
from .cases import CASE, ORDER, TP, assert_close, problem


def tensors(case=CASE):
    return [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in cases.inputs(case)]


def with_gradients(conv, case=CASE, **keywords):
    given = tensors(case)
    z = conv(*given, **keywords)
    return z, *torch.autograd.grad(z, given[:3], torch.tensor(case.dz))


def test_a_convolution_takes_weights_in_openequivariances_order():
    conv = oeq.TensorProductConv(problem(), torch_op=True, deterministic=False, use_opaque=False)
    assert_close(with_gradients(conv), cases.expected())
    assert conv.weight_numel == TP.weight_numel and not conv.state_dict()


def test_a_deterministic_one_takes_sorted_edges_and_their_permutation():
    case = CASE.edges(np.lexsort((CASE.senders, CASE.receivers)))
    sender_perm = torch.tensor(np.lexsort((case.receivers, case.senders)))
    conv = oeq.TensorProductConv(problem(), deterministic=True)
    assert_close(with_gradients(conv, case, sender_perm=sender_perm), cases.expected(case))


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_the_operator(deterministic):
    graph = make_fx(oeq.TensorProductConv(problem(), deterministic=deterministic))
    calls = [node for node in graph(*tensors()).graph.nodes if "form_v1" in str(node.target)]
    assert [parse(node.args[0]).settings.deterministic for node in calls] == [deterministic]


def test_kahan_rounds_only_once():
    x, y, w, rows, cols = tensors()
    z = oeq.TensorProductConv(problem(), deterministic=True, kahan=True)(x.float(), y.float(), w.float(), rows, cols)
    assert torch.equal(z, torch.tensor(cases.expected()[0]).float())


def test_a_product_of_reordered_shared_weights_is_e3nns():
    arguments = "3x1o", "2x1o", "33x0e", [(0, 0, 0, "uvw", True)]
    tp, right = oeq.TensorProduct(oeq.TPProblem(*arguments)), oracle.e3nn_module(*arguments, shared_weights=True)
    x, y, w = (torch.randn(shape, dtype=torch.float64) for shape in ((5, 9), (5, 6), (198,)))
    assert_close([tp(x=x, y=y, W=tp.reorder_weights_from_e3nn(w, has_batch_dim=False))], [right(x, y, w)])


def test_a_problem_is_read_as_it_is_when_the_module_is_built():
    changed = problem()
    changed.layout, changed.shared_weights = "ir_mul", True
    conv = oeq.TensorProductConv(changed)
    changed.layout = "mul_ir"
    case = replace(CASE, w=CASE.w[:1].repeat(9, axis=0))
    x, y, w, rows, cols = tensors(case)
    x, y = (oeq.transpose_irreps(a, ir, "mul_ir", "ir_mul") for a, ir in ((x, TP.irreps_in1), (y, TP.irreps_in2)))
    assert torch.equal(y, torch.tensor(CASE.y[:, [0, 1, 4, 2, 5, 3, 6]])) and conv.config.layout == "ir_mul"
    assert_close([conv(x, y, w[0], rows, cols)], cases.expected(case)[:1])


def test_a_force_loss():
    def gradients(function):
        x, y, w, rows, cols = tensors()
        (force,) = torch.autograd.grad(function(x, y, w, rows, cols).square().sum(), y, create_graph=True)
        return torch.autograd.grad(force.square().sum(), w)

    def right(x, y, w, rows, cols):
        messages = oracle.module_of(TP)(x[cols], y, w[:, np.argsort(ORDER)])
        return x.new_zeros(CASE.dz.shape).index_add(0, rows, messages)

    assert_close(gradients(oeq.TensorProductConv(problem())), gradients(right))


def test_it_compiles_once_for_all_sizes():
    counter = CompileCounterWithBackend("eager")
    conv = torch.compile(oeq.TensorProductConv(problem()), fullgraph=True, dynamic=True, backend=counter)
    for case in (CASE, oracle.sample(TP, nodes=6, edges=13)):
        assert_close(with_gradients(conv, case), cases.expected(case))
    assert counter.frame_count == 1


def test_it_exports_for_all_sizes():
    shapes, case = [{0: Dim.DYNAMIC}] * 5, oracle.sample(TP, nodes=6, edges=13)
    program = torch.export.export(oeq.TensorProductConv(problem()), tuple(tensors()), dynamic_shapes=shapes)
    assert_close(with_gradients(program.module(), case), cases.expected(case))


def test_casts_and_copies():
    given = problem()
    conv = oeq.TensorProductConv(given, deterministic=True)
    parent = torch.nn.Sequential(conv).to("cpu", torch.float64)
    twin = copy.deepcopy(parent)[0]
    assert conv.float() is conv and conv.config.irrep_dtype is given.irrep_dtype is np.float32
    assert twin.config.irrep_dtype is twin.config.weight_dtype is oeq.torch_to_oeq_dtype(torch.float64) is np.float64
    assert twin.deterministic
    assert_close([twin(*tensors())], cases.expected()[:1])


def test_a_saved_module_opens_with_weights_only_and_no_jax(tmp_path):
    torch.save((oeq.TensorProductConv(problem()), tensors()), path := tmp_path / "saved.pt")
    code = "import torch, gpuconv.openequivariance\nconv, given = torch.load({0!r})\ntorch.save(conv(*given), {0!r})"
    cases.without("jax", code.format(str(path)))
    assert_close([torch.load(path)], cases.expected()[:1])


def test_stored_modules_still_open():
    conv, tp = torch.load(Path(__file__).parent / "stored/modules-1.pt")
    assert (conv.deterministic, conv.kahan, conv.config.label) == (True, False, "stored")
    assert_close([conv(*tensors())], cases.expected()[:1])
    assert np.array_equal(tp.reorder_weights_from_e3nn(CASE.w), CASE.w[:, ORDER])


@pytest.mark.parametrize(
    ("at", "change", "error", "message"),
    [
        (0, lambda x: x[0], ValueError, r"X has shape \(104,\); expected two axes"),
        (1, lambda y: y.float(), TypeError, "y has dtype float32; expected float64"),
        (2, lambda w: w[:, 1:], ValueError, r"W has shape \(9, 69\); expected \(..., 70\)"),
        (3, lambda rows: rows.numpy(), TypeError, "rows has type numpy.ndarray; expected a torch tensor"),
        (3, lambda rows: rows + 4, IndexError, r"receivers\[0\] is"),
        (4, lambda cols: cols.to("meta"), TypeError, "cols is on meta; expected cpu, as X is"),
    ],
)
def test_bad_calls(at, change, error, message):
    given = tensors()
    given[at] = change(given[at])
    with pytest.raises(error, match=message):
        oeq.TensorProductConv(problem())(*given)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript cannot call gpuconv's TensorProductConv"):
        torch.jit.script(torch.nn.Sequential(oeq.TensorProductConv(problem())))


@pytest.mark.thorough
def test_nequips_own_wrapper(monkeypatch):
    from e3nn import o3
    from nequip.nn._tp_scatter_base import TensorProductScatter
    from nequip.nn._tp_scatter_oeq import OpenEquivarianceTensorProductScatter

    monkeypatch.setitem(sys.modules, "openequivariance", oeq)
    tp = oracle.small()
    irreps = [o3.Irreps(str(side)) for side in (tp.irreps_in1, tp.irreps_in2, tp.irreps_out)]
    arguments, case = (*irreps, [tuple(path) for path in tp.instructions]), oracle.sample(tp)
    with oracle.default_dtype(torch.float64):
        ours, stock = OpenEquivarianceTensorProductScatter(*arguments, False), TensorProductScatter(*arguments)
    given = [torch.tensor(array) for array in (case.x, case.y, case.w, case.receivers, case.senders)]
    assert_close([ours(*given)], [stock(*given)])

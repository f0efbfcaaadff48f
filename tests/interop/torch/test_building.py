"""Products, modules and graphs that are built inside a compiled function."""

import pytest
import torch
from e3nn import o3
from torch._dynamo.testing import CompileCounter

import gpuconv
import gpuconv.nn
from gpuconv import Options, SymmetricContraction, TensorProduct

from .cases import assert_close

ARGUMENTS = "2x1o", "1o", "2x0e", [(0, 0, 0, "uvu", True)]
IRREPS = o3.Irreps("2x1o")
THEIRS = o3.TensorProduct(*ARGUMENTS).double()
X, Y, W = (torch.randn(4, n, dtype=torch.float64, generator=torch.Generator().manual_seed(n)) for n in (6, 3, 2))
LOOPS = torch.arange(4)
SPECIES = torch.zeros(4, dtype=torch.int64)
MESSAGE = r"gpuconv's [\w.]+ runs on the host: call it outside the compiled function"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def convolved(tp, x, y, w, threads=1):
    module = gpuconv.nn.TensorProductConv(tp, options=Options(threads=threads))
    return module(x, y, w.expand(4, 2), LOOPS, LOOPS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, w: convolved(TensorProduct(*ARGUMENTS), x, y, w),
        lambda x, y, w: TensorProduct.channelwise(str(IRREPS), [(y.shape[1] // 3, "1o")], keep={"0e"})(x, y, w),
        lambda x, y, w: TensorProduct.fully_connected("2x1o", "1o", "2x0e")(x, y, 2**0.5 * w.diag().flatten()),
        lambda x, y, w: TensorProduct.from_e3nn(THEIRS)(x, y, w),
        lambda x, y, w: gpuconv.nn.TensorProduct(*ARGUMENTS)(x, y, w),
    ],
    ids=["constructor", "channelwise", "fully_connected", "from_e3nn", "module"],
)
def test_a_product(function):
    with pytest.raises(torch._dynamo.exc.Unsupported, match=MESSAGE):
        torch.compile(function, fullgraph=True, backend="eager")(X, Y, W[0])
    counter = CompileCounter()
    compiled = torch.compile(function, dynamic=True, backend=counter)
    # e3nn's coefficients were rounded to float32.
    assert_close(compiled(X, Y, W[0]), THEIRS(X, Y, W[0]), 1e-6)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(X, Y, W[1])
    assert counter.frame_count


def test_options_a_convolution_and_the_methods_of_irreps_need_no_break():
    tp = TensorProduct(*ARGUMENTS)

    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def function(x, y, w, threads):
        irreps = (tp.irreps_out + tp.irreps_in1[:1]).regroup()
        return convolved(tp, x, y, w, threads)[:, irreps.slices()[0]] * irreps.count("1o") * ("1o" in irreps)

    assert_close(function(X, Y, W[0], 2), 2 * THEIRS(X, Y, W[0]), 1e-6)


def contracted(x):
    return SymmetricContraction("0e", "0e", 2)(x[:, :1, None], x.new_ones(1, 2, 1), SPECIES)


def contracted_by_a_module(x):
    module = gpuconv.nn.SymmetricContraction("0e", "0e", 2, 1).double()
    module.weight.data.fill_(1)
    return module(x[:, :1, None], SPECIES)


@pytest.mark.parametrize("function", [contracted, contracted_by_a_module])
def test_a_contraction(function):
    with pytest.raises(torch._dynamo.exc.Unsupported, match=MESSAGE):
        torch.compile(function, fullgraph=True, backend="eager")(X)
    assert_close(torch.compile(function, backend="eager")(X).detach(), (X + X * X)[:, :1])


def test_a_graph_from_positions():
    def function(y):
        return gpuconv.Graph.from_positions(y, cutoff=100)[1].vectors.square().sum()

    assert_close(torch.compile(function, backend="eager")(Y), torch.cdist(Y, Y).square().sum())


def test_the_warning_names_the_caller():
    with pytest.warns(DeprecationWarning) as caught:
        gpuconv.nn.TensorProduct(*ARGUMENTS, normalization="norm")
    assert caught[0].filename == __file__

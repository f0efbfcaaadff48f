"""The derivatives of spherical_harmonics, and Harmonics in place of y, against e3nn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from e3nn import o3

import gpuconv
from gpuconv import Harmonics, Options, Radial, RadialTable, TensorProduct

from ..oracle import DTYPES, TOLERANCES, assert_segments, module_of, sample

TP = TensorProduct.channelwise("5x0e+3x1o", "0e+1o+2e", "0e+1o")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32).astype(np.float64)


def assert_close(found, right, tolerance=1e-12):
    for number, (ours, theirs) in enumerate(zip(found, right, strict=True)):
        ours, theirs = (np.asarray(one.detach() if hasattr(one, "detach") else one) for one in (ours, theirs))
        assert_segments(f"result {number}", ours, theirs, [theirs.shape[-1]], tolerance)


def theirs(degrees, vectors, normalize=True, normalization="component"):
    return o3.spherical_harmonics(degrees, vectors, normalize, normalization)


def two_derivatives(function, arrays, dtype=torch.float64):
    """The result, its gradients, and the gradients of those."""
    leaves = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]
    result = function(*leaves)
    leaves.append(torch.tensor(noise(*result.shape, seed=1), dtype=dtype, requires_grad=True))
    first = torch.autograd.grad(result, leaves[:-1], leaves[-1], create_graph=True)
    seeds = [torch.tensor(noise(*one.shape, seed=2), dtype=dtype) for one in first]
    return result, *first, *torch.autograd.grad(first, leaves, seeds, materialize_grads=True)


@pytest.mark.parametrize(
    ("degrees", "normalize", "dtype"),
    [([0, 1, 2, 3], True, "float32"), ([6, 2], True, "float32"), ([12], True, "float32"), ([0, 3], False, "float64")],
)
def test_the_gradient(device, degrees, normalize, dtype):
    # More rows than a task has, and not a whole number of vectors' lanes.
    vectors, dy = noise(3, 91, 3), noise(3, 91, sum(2 * degree + 1 for degree in degrees), seed=1)
    leaf = torch.tensor(vectors, requires_grad=True)
    right = torch.autograd.grad(theirs(degrees, leaf, normalize), leaf, torch.tensor(dy))
    # Column slices of wider arrays.
    given = [device.from_host(np.pad(one, [(0, 0), (0, 0), (1, 1)]).astype(dtype))[..., 1:-1] for one in (vectors, dy)]
    found = gpuconv.spherical_harmonics_vjp(degrees, *given, normalize=normalize)
    assert_close([device.to_host(found)], right, TOLERANCES[dtype])


@pytest.mark.parametrize(("degrees", "dtype"), [([0, 1, 6], "float32"), ([8], "float32"), ([0, 3], "float64")])
def test_second_derivatives(degrees, dtype):
    vectors = [noise(40, 3)]
    found = two_derivatives(lambda v: gpuconv.spherical_harmonics(degrees, v), vectors, getattr(torch, dtype))
    assert_close(found, two_derivatives(lambda v: theirs(degrees, v), vectors), TOLERANCES[dtype])


def test_zero_huge_and_tiny_vectors_in_float32():
    vectors = np.array([[0, 0, 0], [0, 3e37, 4e37], [0, 3e-11, 4e-11]], np.float32)
    right = theirs([0, 1, 2, 3], torch.tensor(vectors, dtype=torch.float64))
    assert_close([gpuconv.spherical_harmonics([0, 1, 2, 3], vectors)], [right], 2e-6)
    dy = np.arange(48, dtype=np.float32).reshape(3, 16)
    assert_close([gpuconv.spherical_harmonics_vjp([0, 1, 2, 3], vectors, dy)[0]], [3**0.5 * dy[0, 1:4]], 2e-6)


def test_degrees_with_no_gradient():
    assert gpuconv.spherical_harmonics_vjp(0, np.ones((2, 3)), np.ones((2, 1))).tolist() == [[0, 0, 0]] * 2
    assert gpuconv.spherical_harmonics_vjp([], np.ones((1, 3)), np.ones((1, 0))).tolist() == [[0, 0, 0]]
    assert gpuconv.spherical_harmonics([], np.ones((2, 3))).shape == (2, 0)


def expected(case, vectors, **keywords):
    """z, dx, the gradient by the vectors, and dw."""
    leaf = torch.tensor(vectors, requires_grad=True)
    y = theirs(str(case.tp.irreps_in2), leaf, **keywords)
    z, dx, dy, dw = replace(case, y=y.detach().numpy()).expected()
    return z, dx, torch.autograd.grad(y, leaf, torch.tensor(dy))[0], dw


@pytest.mark.parametrize("dtype", DTYPES)
def test_in_a_convolution_in_tiles_with_a_dropped_edge(device, dtype):
    case, vectors = sample(TP, edges=700), noise(700, 3)
    right = expected(case.edges(slice(1, None)), vectors[1:])
    case.senders[0], vectors[0] = -1, np.nan
    tp, x, _, w, graph, dz = case.on(device, dtype, check=False)
    y = Harmonics(device.from_host(vectors.astype(dtype)))
    sizes = {"num_nodes": 7, "num_edges": 700, "dtype": dtype, "target": "cpu" if device.namespace is np else "sm_80"}
    whole = gpuconv.explain(tp, **sizes, derivative=1, harmonics=y).workspace_bytes
    options = Options(workspace_limit=int(0.8 * whole))
    found = gpuconv.conv(tp, x, y, w, graph), *gpuconv.conv_vjp(tp, x, y, w, graph, dz, options=options)
    z, dx, dvectors, dw = map(device.to_host, found)
    assert_close([z, dx, dvectors[1:], dw[1:]], right, TOLERANCES[dtype])
    assert not dvectors[0].any()


def test_y_and_dy_are_not_stored_for_all_edges():
    sizes = [{"num_nodes": 100, "num_edges": edges, "derivative": 1} for edges in (10**6, 10**7)]
    small, large = (gpuconv.explain(TP, **one, harmonics=Harmonics(None)).workspace_bytes for one in sizes)
    assert small == large < 4 * 9 * 10**6 / 4


@pytest.mark.parametrize("shared", [False, True])
def test_wide_harmonics_dense_weights_and_another_layout(shared):
    irreps, keywords = ("3x1o", "2x1o+5x0e", "2x0e+4x1o"), {"normalize": False, "normalization": "norm"}
    case, vectors = sample(TensorProduct.fully_connected(*irreps, shared_weights=shared)), noise(60, 3)
    z, _, dvectors, _ = expected(case, vectors, **keywords)
    tp = TensorProduct.fully_connected(*irreps, shared_weights=shared, layout="ir_mul")
    x, z, dz = (
        gpuconv.convert_layout(array, irreps[at], source="mul_ir", target="ir_mul")
        for array, at in ((case.x, 0), (z, 2), (case.dz, 2))
    )
    graph = gpuconv.Graph(senders=case.senders, receivers=case.receivers, num_nodes=7)
    arguments, out = (tp, x, Harmonics(vectors, **keywords), case.w, graph), np.empty((60, 3))
    gpuconv.conv_vjp(*arguments, dz, wrt="y", out=(None, out, None))
    assert_close([gpuconv.conv(*arguments), out], [z, dvectors])


def test_with_no_graph_and_broadcasting(device):
    x, vectors, w = noise(4, 1, TP.irreps_in1.dim), noise(5, 3), noise(TP.weight_numel)
    right = module_of(TP)(torch.tensor(x), theirs([0, 1, 2], torch.tensor(vectors)), torch.tensor(w)[None, None])
    x, vectors, w = map(device.from_host, (x, vectors, w))
    assert_close([device.to_host(TP(x, Harmonics(vectors), w))], [right])


@pytest.mark.parametrize("kind", ["Radial", "table"])
def test_a_force_loss_with_weights_that_are_not_stored(kind):
    case, matrix = sample(TP), noise(1, TP.weight_numel)
    senders, receivers = torch.tensor(case.senders), torch.tensor(case.receivers)
    graph = gpuconv.Graph(senders=senders, receivers=receivers, num_nodes=7)
    table = RadialTable.fit(lambda r: r[:, None] ** 2 * matrix, 5.0)

    def ours(x, vectors):
        lengths = vectors.norm(dim=1)
        w = table(lengths) if kind == "table" else Radial(lengths[:, None] ** 2, torch.tensor(matrix))
        return gpuconv.conv(TP, x, Harmonics(vectors), w, graph)

    def plain(x, vectors):
        w = vectors.square().sum(1, keepdim=True) * torch.tensor(matrix)
        messages = module_of(TP)(x[senders], theirs([0, 1, 2], vectors), w)
        return messages.new_zeros(7, TP.irreps_out.dim).index_add(0, receivers, messages)

    assert_close(*(two_derivatives(function, [case.x, noise(60, 3)]) for function in (ours, plain)))


@pytest.mark.parametrize("derivative", [0, 1, 2])
def test_cuda_kernels_do_not_spill(derivative):
    tp = TensorProduct.channelwise("32x0e", "0e+1o+2e+3o")
    report = gpuconv.explain(
        tp, num_nodes=1, num_edges=1, target="sm_90", derivative=derivative, harmonics=Harmonics(None)
    )
    assert {(kernel.spill_bytes, kernel.stack_bytes) for kernel in report.kernels} == {(0, 0)}


ONES = np.ones((2, 3))
REFUSED = {
    r"dy has shape \(1, 3\); expected \(2, 3\)": lambda: gpuconv.spherical_harmonics_vjp(1, ONES, ONES[:1]),
    r"dy has shape \(2, 3\); expected \(2, 5\)": lambda: gpuconv.spherical_harmonics_vjp(2, ONES, ONES),
    "degrees gives 2500 harmonics; expected at most 1024": lambda: gpuconv.spherical_harmonics("100x12e", ONES),
    "normalization is 'unit'": lambda: Harmonics(ONES, normalization="unit"),
    "irreps_in2 is 1x0o; expected parities": lambda: TensorProduct.channelwise("0e", "0o")(ONES, Harmonics(ONES), ONES),
    r"vectors has shape \(2, 2\); expected \(..., 3\)": lambda: TP(np.ones(14), Harmonics(ONES[:, :2]), np.ones(19)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()

"""The workspace limit, long rows, and explain's prediction of the peak."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

import gpuconv
from gpuconv import Options, workspace
from gpuconv._bench.problems import problem

from ..oracle import DTYPES, assert_matches, random_product, sample, small

TP = gpuconv.TensorProduct.channelwise("33x0e+16x1o+2x2e", "0e+1o", "0e+1o+2e")


def explain(device, tp, **arguments):
    return gpuconv.explain(tp, target="cpu" if device.namespace is np else "sm_90", **arguments)


def minimum(call):
    with pytest.raises(ValueError, match="workspace_limit is 1; expected at least") as caught:
        call(Options(workspace_limit=1))
    return int(re.search(r"at least (\d+) bytes", str(caught.value))[1])


def with_degrees(tp, degrees, seed=0):
    """Both receivers and senders have these numbers of edges."""
    case = sample(tp, nodes=len(degrees), edges=sum(degrees), seed=seed)
    rows, random = np.repeat(np.arange(len(degrees)), degrees), np.random.default_rng(seed)
    case.senders[:], case.receivers[:] = random.permutation(rows), random.permutation(rows)
    return case


@pytest.mark.parametrize("derivative", [0, 1])
def test_every_limit_from_the_minimum_up(device, derivative):
    case = with_degrees(TP, [0, 3, 700, 0, 40, 127, 129, 255, 1, 300, 0])
    arguments, expected = case.on(device), case.expected()

    def call(options):
        if derivative:
            return [expected[0], *map(device.to_host, gpuconv.conv_vjp(*arguments, options=options))]
        return [device.to_host(gpuconv.conv(*arguments[:-1], options=options)), *expected[1:]]

    least, peaks = minimum(call), set()
    with pytest.raises(ValueError, match=f"at least {least} bytes"):
        call(Options(workspace_limit=least - 1))
    for limit in (least, 2 * least, 3 * least, 6 * least, 30 * least, None):
        workspace.release()
        assert_matches(TP, call(Options(workspace_limit=limit)), expected)
        sizes = {"num_nodes": 11, "num_edges": 1555, "dtype": "float64", "derivative": derivative}
        stats, report = workspace.stats(), explain(device, TP, **sizes, options=Options(workspace_limit=limit))
        assert report.workspace_bytes == stats.peak <= stats.reserved <= (limit or np.inf)
        peaks.add(stats.peak)
    assert len(peaks) >= 3


@pytest.mark.parametrize("seed", range(8))
def test_random_products_degrees_limits_and_padding(device, seed):
    random = np.random.default_rng(seed)
    degrees = random.choice([0, 1, 20, 127, 128, 129, 256, 257, 400], size=6).tolist()
    case = with_degrees(random_product(seed, most_degree=2), [*degrees, 130], seed)
    kept = random.random(len(case.y)) < random.choice([0.5, 0.98, 1])
    case.senders[~kept], case.w[~kept] = -1, np.nan
    least = max(
        minimum(
            lambda options, n=n: explain(
                device, case.tp, num_nodes=7, num_edges=len(kept), dtype="float64", derivative=n, options=options
            )
        )
        for n in (0, 1)
    )
    z, dx, dy, dw = case.computed(
        device, check=False, options=Options(workspace_limit=int(least * random.uniform(1, 3)))
    )
    assert not dy[~kept].any() and not dw[~kept].any()
    assert_matches(case.tp, (z, dx, dy[kept], dw[kept]), case.edges(kept).expected())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_quarter_of_the_edges_on_one_node(device, dtype):
    case = with_degrees(small(), [25] * 120 + [1000])
    assert_matches(case.tp, case.computed(device, dtype), case.expected(), dtype)


def test_a_hundred_thousand_terms_in_float32(hardware):
    case = sample(gpuconv.TensorProduct.channelwise("16x0e", "0e+1o"), nodes=1, edges=100_000, senders=5000)
    for array in (case.x, case.y, case.w):
        np.abs(array, out=array)
    result, expected = case.computed(hardware, "float32")[0], case.expected()[0]
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("derivative", [0, 1])
def test_the_default_limit_holds_at_any_size(target, derivative):
    report = gpuconv.explain(
        problem("mace-large"), num_nodes=40_000_000, num_edges=2_000_000_000, derivative=derivative, target=target
    )
    assert report.workspace_bytes <= 256 << 20 and "tiles of" in str(report) and "gathered as they lie" in str(report)
    assert all(not kernel.spill_bytes and not kernel.stack_bytes for kernel in report.kernels)


def test_lifetimes_as_a_table_and_a_picture():
    report = gpuconv.explain(problem("nequip"), num_nodes=216, num_edges=9592, derivative=1)
    picture = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    titles = [title.text.partition(":")[0] for title in picture.iter("{http://www.w3.org/2000/svg}title")]
    assert titles == [block.name for block in report.buffers] and len(titles) == 4
    assert re.search(r"x_packed .*# # # \.\n", str(report)) and re.search(r"by_x_copies .*# # # #", str(report))

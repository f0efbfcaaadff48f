"""conv and conv_vjp in functions that Numba compiles, against the plain calls, which other tests hold to e3nn."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

import gpuconv.numba
from gpuconv import Graph, Harmonics, Options, Radial, RadialTable, TensorProduct, conv, conv_vjp

TP = TensorProduct.channelwise("2x0e", "0e+1o")
TABLE = RadialTable.fit(lambda r: np.cos(r[:, None] * [1, 2, 3, 4]), 2.0)


def sample(tp=TP, dtype="float64", nodes=4, edges=9):
    """The arguments of conv_vjp."""
    random = np.random.default_rng(edges)
    senders, receivers = random.integers(nodes, size=(2, edges))
    weights = (tp.weight_numel,) if tp.shared_weights else (edges, tp.weight_numel)
    shapes = (nodes, tp.irreps_in1.dim), (edges, tp.irreps_in2.dim), weights, (nodes, tp.irreps_out.dim)
    x, y, w, dz = (random.random(shape).astype(dtype) for shape in shapes)
    return tp, x, y, w if tp.weight_numel else None, Graph(senders=senders, receivers=receivers, num_nodes=nodes), dz


def bits(value):
    if isinstance(value, Radial):
        value = value.hidden, value.matrix, value.types
    if isinstance(value, tuple):
        return [bits(item) for item in value]
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def assert_same(function, *arguments):
    assert bits(function(*arguments)) == bits(function.py_func(*arguments))


def assert_same_error(function, *arguments):
    with pytest.raises((TypeError, ValueError, IndexError), match="; expected") as plain:
        function.py_func(*arguments)
    with pytest.raises(plain.type, match=f"^{re.escape(str(plain.value))}$") as compiled:
        function(*arguments)
    assert compiled.type is plain.type


@numba.njit(nogil=True)
def both(tp, x, y, w, graph, dz):
    return conv(tp, x, y, w, graph), gpuconv.conv_vjp(tp, x, y, w, graph=graph, dz=dz)


@numba.njit
def repeat(tp, x, y, w, graph, dz, count):
    """Counts the calls that fail."""
    failures = 0
    for _ in range(count):
        conv(tp, x[:], y, w, graph, options=Options(threads=1))
        try:
            conv_vjp(tp, x, y, w, graph, dz)
        except Exception:
            failures += 1
    return failures


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_same_bits(dtype):
    assert_same(both, *sample(dtype=dtype))


def test_shared_weights_and_none():
    assert_same(both, *sample(TensorProduct.channelwise("2x0e", "0e+1o", shared_weights=True)))
    assert_same(both, *sample(TensorProduct("1o", "1o", "0e", [(0, 0, 0, "uuu", False)])))


def test_a_new_product_or_graph_compiles_nothing():
    both(*sample())
    before = list(both.signatures)
    assert_same(both, *sample(TensorProduct.channelwise("3x0e", "0e"), nodes=6, edges=5))
    assert_same(both, *sample(edges=0))
    assert both.signatures == before


def test_strided_and_read_only_arrays():
    @numba.njit
    def views(tp, x, y, w, graph, dz):
        return conv_vjp(tp, x, y[::-1, 1:5], w, graph, dz[:, ::-1])

    tp, x, y, w, graph, dz = sample()
    assert_same(views, tp, np.asfortranarray(x), np.hstack((y, y)), np.broadcast_to(w[0], w.shape), graph, dz)


def test_out():
    @numba.njit
    def into(tp, x, y, w, graph, dz, z, dw):
        # Indexing shows that the results' types have the right layout.
        gradients = conv_vjp(tp, x, y, w, graph, dz, wrt="wx", out=(None, None, dw))
        return conv(tp, x, y, w, graph, out=z)[3, 1], gradients[0][3, 1], gradients[1], gradients[2][3, 1]

    arguments, z, dw = sample(), np.zeros((4, 11))[:, :8], np.zeros((9, 7))[:, :4]
    into(*arguments, z, dw)
    assert bits((z, dw)) == bits((conv(*arguments[:5]), conv_vjp(*arguments, wrt="xw")[2]))
    assert_same(into, *arguments, z, dw)
    assert_same_error(into, *arguments, z, z[:, :4])


def test_wrt_that_is_not_a_constant():
    @numba.njit
    def some(tp, x, y, w, graph, dz, wrt):
        return conv_vjp(tp, x, y, w, graph, dz, wrt=wrt)

    assert_same(some, *sample(), "xw")
    assert_same(some, *sample(), "xyw")
    assert_same_error(some, *sample(), "xx")


def test_radial_weights():
    @numba.njit
    def radial(tp, x, y, w, graph, dz, out):
        made = Radial(w.hidden, w.matrix, types=w.types)
        dw = conv_vjp(tp, x, y, made, graph, dz, wrt="w", out=(None, None, out))[2]
        return conv_vjp(tp, x, y, w, graph, dz, wrt="w")[2], dw.hidden[8, 2], dw.matrix[1, 2, 3]

    tp, x, y, w, graph, dz = sample()
    hidden, matrix, types = w[:, :3].copy(), y[:6].reshape(2, 3, 4), np.arange(9) % 2
    out = Radial(np.zeros((9, 5))[:, :3], np.zeros_like(matrix))
    assert_same(radial, tp, x, y, Radial(hidden, matrix, types=types), graph, dz, out)
    assert_same_error(radial, tp, x, y, Radial(hidden, matrix, types=types + 1), graph, dz, out)


def test_harmonics_a_table_and_globals():
    @numba.njit
    def fused(x, vectors, w, graph, dz):
        y = Harmonics(vectors, normalization="norm")
        given = conv_vjp(TP, x, y, w, graph, dz, wrt="yw")
        return given, conv_vjp(TP, x, y, TABLE(w.lengths[::-1], check=True), graph, dz, wrt="yw"), TABLE.cutoff

    _, x, y, w, graph, dz = sample()
    assert_same(fused, x, y[:, :3], TABLE(w[:, 0]), graph, dz)
    assert_same_error(fused, x, y[:, :3], TABLE(w[:, 0] - 1, check=False), graph, dz)


def test_a_graph_made_in_compiled_code():
    @numba.njit
    def make(tp, senders, nodes):
        graph = Graph(senders=senders, receivers=senders[::-1], num_nodes=nodes, num_senders=nodes + 1)
        widths = tp.irreps_in1.dim, tp.irreps_in2.dim, tp.irreps_out.dim, tp.weight_numel
        return graph, (graph.num_nodes, graph.num_senders, graph.num_edges, *widths)

    graph, sizes = make(TP, np.array([0, 1, 2, 2, 1]), 3)
    assert type(graph) is Graph and sizes == (3, 4, 5, 2, 4, 8, 4)
    assert_same_error(make, TP, np.array([0, 3]), 3)


def test_the_same_errors_and_then_results():
    tp, x, y, w, graph, dz = sample()
    assert_same_error(both, tp, x, y, w[1:], graph, dz)
    assert_same_error(both, tp, x, y, w, graph, dz[1:])
    assert_same_error(both, tp, x.astype(int)[0], y, w, graph, dz)
    assert_same_error(both, graph, x, 1.0, w, tp, dz)
    assert_same(both, tp, x, y, w, graph, dz)


def test_arguments_that_do_not_bind_are_refused():
    with pytest.raises(numba.TypingError, match=r"conv\(\): too many positional arguments. Inside `try`"):
        numba.njit(lambda tp, x, y, w, graph, dz: conv(tp, x, y, w, graph, dz))(*sample())
    with pytest.raises(numba.TypingError, match=r"conv\(\): got an unexpected keyword argument 'wrt'"):
        numba.njit(lambda tp, x, y, w, graph: conv(tp, x, y, w, graph, wrt="x"))(*sample()[:5])


@pytest.mark.parametrize("count", [2000, pytest.param(1_000_000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("failing", [False, True])
def test_nothing_leaks(count, failing):
    tp, x, y, w, graph, dz = sample()
    arguments = tp, x, y, w, graph, dz[1:] if failing else dz

    def state(count):
        assert repeat(*arguments, count) == count * failing
        gc.collect()
        return sys.getallocatedblocks(), list(map(sys.getrefcount, arguments))

    (blocks, references), (later_blocks, later_references) = state(100), state(count)
    assert later_references == references and later_blocks < blocks + 500


def test_results_and_graphs_are_freed():
    arguments = sample()
    z, gradients = both(*arguments)
    watched = [weakref.ref(value) for value in (z, *gradients, *arguments[1:])]
    del z, gradients, arguments
    assert [reference() for reference in watched] == [None] * 9


def test_threads_get_their_own_results_and_errors():
    def work(edges):
        tp, x, y, w, graph, dz = sample(edges=edges)
        for _ in range(50):
            assert_same(both, tp, x, y, w, graph, dz)
            assert_same_error(both, tp, x, y, w[1:], graph, dz)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(5, 9)))


def test_ctrl_c_stops_a_loop():
    @numba.njit
    def loop(tp, x, y, lengths, graph, count):
        for _ in range(count):
            conv(tp, x, y, TABLE(lengths), graph)

    tp, x, y, w, graph, _ = sample()
    loop(tp, x, y, w[:, 0], graph, 1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.001, os.kill, (os.getpid(), signal.SIGINT)).start()
                loop(tp, x, y, w[:, 0], graph, 1_000_000)
    finally:
        signal.signal(signal.SIGINT, previous)


SCRIPT = """
import numba, numpy as np, gpuconv, gpuconv.numba

@numba.njit(cache=True)
def energy(tp, x, y, w, graph):
    return gpuconv.conv(tp, x, y, w, graph)[1, 0] * graph.num_edges

@numba.njit(cache=True, parallel=True)
def energies(tp, x, y, w, graph, lost):
    found = np.empty(len(x))
    for at in numba.prange(len(x)):
        found[at] = energy(tp, x[at], y[int(at == lost) :], w, graph)
    return found

tp = gpuconv.TensorProduct.channelwise("2x0e", "0e+1o")
graph = gpuconv.Graph(senders=np.array([0, 1]), receivers=np.array([1, 1]), num_nodes=2)
x, y, w = np.arange(160.0).reshape(40, 2, 2), np.ones((2, 4)), np.ones((2, 4))
assert list(energies(tp, x, y, w, graph, -1)) == [energy.py_func(tp, one, y, w, graph) for one in x]
try:
    energies(tp, x, y, w, graph, 39)
except SystemError as error:  # Some threading layers may give the last share to the calling thread.
    __import__("traceback").print_exception(error)
try:
    energy(tp, x[0], y, w[1:], graph)
except ValueError as error:
    print(len(energies.stats.cache_hits), error)
"""


def test_prange_and_the_cache(tmp_path):
    """In processes of their own, because Numba's threads would change torch's and break later forks."""
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "NUMBA_CACHE_DIR": str(tmp_path)}
    for hits in (0, 1):
        done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, env=environment)
        assert done.stdout.startswith(f"{hits} w has shape (1, 4); expected (2, 4)"), done.stderr
        assert "ValueError: y has shape (1, 4); expected (2, 4)" in done.stderr


def test_without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, "gpuconv.numba")
    with pytest.raises(ModuleNotFoundError, match=r"needs Numba: pip install 'gpuconv\[numba\]'"):
        import gpuconv.numba  # noqa: F401


def test_the_example_in_the_docs():
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/numba.md").read_text(), re.S)
    exec(example, {"__name__": __name__})

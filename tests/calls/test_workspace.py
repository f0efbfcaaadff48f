"""Scratch under concurrency: streams, threads, and memory that runs out."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuconv
from gpuconv import workspace
from gpuconv.interop import named_device
from gpuconv.interop.cupy import cuda_device
from gpuconv.kernels.cpu import memory
from gpuconv.kernels.cuda.driver import StreamQueue
from gpuconv.kernels.runtime.workspace import MANAGER, MOST_QUEUES

from ..concurrency import fetch, new_stream, stall
from ..oracle import assert_matches, sample, small

POOL_ROUNDS_TO = 512


def both(*arguments, **options):
    return [gpuconv.conv(*arguments[:-1], **options), *gpuconv.conv_vjp(*arguments, **options)]


def siblings(device, count):
    """Cases with the same edges and other values, and their arguments, which share one Graph. Kernels are warm."""
    cases = [sample(small(), seed=seed) for seed in range(count)]
    for case in cases:
        case.senders[:], case.receivers[:] = cases[0].senders, cases[0].receivers
    shared = cases[0].on(device)
    both(*shared)
    return cases, [(*own[:4], shared[4], own[5]) for own in (case.on(device) for case in cases)]


def two_streams(device, stalled):
    cupy = device.namespace
    cases, arguments = siblings(device, 2)
    streams = [new_stream(cupy), new_stream(cupy)]
    for stream in streams[:stalled]:
        stall(cupy, stream)
    results = [[both(*own, stream=stream) for own, stream in zip(arguments, streams, strict=True)] for _ in range(3)]
    streams[1].synchronize()
    for turn in results:
        for case, result in zip(cases, turn, strict=True):
            assert_matches(case.tp, fetch(cupy, result), case.expected())


@pytest.mark.parametrize("stalled", [0, 1, 2])
def test_two_streams_share_a_product_and_a_graph(cuda, stalled):
    two_streams(cuda, stalled)


def test_that_fails_if_they_share_a_workspace(emulator, monkeypatch):
    """So the test above can fail."""

    def as_one_queue(self, driver, stream, plain=StreamQueue.__init__):
        plain(self, driver, stream)
        self.key, self.owner = (driver, "everything"), emulator

    monkeypatch.setattr(StreamQueue, "__init__", as_one_queue)
    with pytest.raises(AssertionError, match="segment"):
        two_streams(cuda_device(emulator, 0), 0)


def test_an_input_written_on_a_stalled_stream(cuda):
    cupy = cuda.namespace
    cases, (first, second) = siblings(cuda, 2)
    with new_stream(cupy) as stream:
        stall(cupy, stream)
        for at in (1, 2, 3, 5):
            cupy.copyto(first[at], second[at])
        results = both(*first)
    assert_matches(small(), fetch(cupy, results), cases[1].expected())


def test_a_graph_built_on_a_stalled_stream_and_dropped_during_use(cuda):
    cupy, case = cuda.namespace, sample(small())
    tp, x, y, w, graph, dz = case.on(cuda)
    both(tp, x, y, w, graph, dz)
    senders, receivers = cupy.asarray(case.senders), cupy.asarray(case.receivers)
    for stalled in (0, 1):
        streams = new_stream(cupy), new_stream(cupy)
        stall(cupy, streams[stalled])
        with streams[0]:
            graph = gpuconv.Graph(senders=senders, receivers=receivers, num_nodes=7, check=False)
        results = both(tp, x, y, w, graph, dz, stream=streams[1])
        del graph
        with streams[0]:  # The pool would give this one the first one's memory.
            other = gpuconv.Graph(senders=receivers, receivers=senders, num_nodes=7, check=False)
            streams[0].synchronize()
        assert_matches(tp, fetch(cupy, results), case.expected())
        del other


@pytest.mark.parametrize("check", [False, True])
def test_a_graph_and_its_own_stream_both_dropped_during_use(cuda, check):
    cupy, case = cuda.namespace, sample(small())
    tp, x, y, w, graph, _ = case.on(cuda)
    z, senders, receivers = gpuconv.conv(tp, x, y, w, graph), cupy.asarray(case.senders), cupy.asarray(case.receivers)
    with new_stream(cupy) as stream:
        graph = gpuconv.Graph(senders=senders, receivers=receivers, num_nodes=7, check=check)
        z.fill(0)
        stream.synchronize()
        stall(cupy, stream)
        gpuconv.conv(tp, x, y, w, graph, out=z)
    del graph, stream
    with cupy.cuda.Stream(non_blocking=True):  # It gets the same handle, and so the same free list.
        others = [gpuconv.Graph(senders=receivers, receivers=senders, num_nodes=7) for _ in range(2)]
    np.testing.assert_allclose(*fetch(cupy, [z]), case.expected()[0], rtol=0, atol=1e-12)
    del others


def test_a_lease_lost_to_an_interrupt_leaves_the_stats(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    arguments = sample(small()).on(named_device("cpu"))
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(MANAGER, "give_back", interrupted)
        gpuconv.conv_vjp(*arguments)
    assert workspace.stats().in_use == workspace.stats().reserved == 0 < workspace.stats().peak


def test_a_warm_call_neither_allocates_nor_waits(emulator):
    device = cuda_device(emulator, 0)
    *arguments, dz = sample(small()).on(device)
    with new_stream(emulator):
        out = gpuconv.conv_vjp(*arguments, dz)
        emulator._log.clear()
        gpuconv.conv_vjp(*arguments, dz, out=out)
    assert {record.what for record in emulator._log} == {"launch"}


def test_a_reused_handle_waits_for_the_dead_stream(cuda):
    cupy = cuda.namespace
    cases, arguments = siblings(cuda, 2)
    outs = [gpuconv.conv_vjp(*own) for own in arguments]
    cupy.cuda.runtime.deviceSynchronize()
    for own, out in zip(arguments, outs, strict=True):
        stream = cupy.cuda.Stream(non_blocking=True)
        for array in out:
            with stream:
                array.fill(0)
        gpuconv.conv_vjp(*own, out=out, stream=stream)
        del stream
    for case, out in zip(cases, outs, strict=True):
        expected = case.expected()
        assert_matches(case.tp, [expected[0], *fetch(cupy, out)], expected)


@pytest.mark.parametrize("keep_streams", [False, True])
def test_thousands_of_streams_reserve_little(cuda, keep_streams):
    cupy, case = cuda.namespace, sample(gpuconv.TensorProduct.channelwise("2x1o", "0e"), nodes=1, edges=1)
    arguments = case.on(cuda)[:-1]
    outs, streams = [gpuconv.conv(*arguments) for _ in range(2000)], []
    one = workspace.stats().reserved
    cupy.cuda.runtime.deviceSynchronize()
    before = cupy.get_default_memory_pool().total_bytes()
    for out in outs:
        streams = [*streams[-40 * keep_streams or len(streams) :], cupy.cuda.Stream(non_blocking=True)]
        gpuconv.conv(*arguments, out=out, stream=streams[-1])
    assert workspace.stats().streams <= MOST_QUEUES and 0 < workspace.stats().reserved <= MOST_QUEUES * one
    assert cupy.get_default_memory_pool().total_bytes() - before <= MOST_QUEUES * (one + -one % POOL_ROUNDS_TO)
    np.testing.assert_allclose(fetch(cupy, outs), [case.expected()[0]] * 2000, rtol=0, atol=1e-13)


@pytest.mark.parametrize("kind", ["null", "ptds", "shared"])
def test_threads_on_one_stream_object(cuda, kind, monkeypatch):
    """Every thread is held inside its call until all have leased, so each needs a block of its own."""
    cupy, count = cuda.namespace, 4
    cases, arguments = siblings(cuda, count)
    stream = new_stream(cupy) if kind == "shared" else getattr(cupy.cuda.Stream, kind)
    cupy.cuda.runtime.deviceSynchronize()
    barrier, addresses, lease = threading.Barrier(count, timeout=60), set(), MANAGER.lease

    def lease_together(*arguments):
        block = lease(*arguments)
        addresses.add(block.view.address)
        barrier.wait()
        return block

    workspace.release()
    monkeypatch.setattr(MANAGER, "lease", lease_together)
    with ThreadPoolExecutor(count) as executor:
        results = list(executor.map(lambda own: gpuconv.conv_vjp(*own, stream=stream), arguments))
    assert len(addresses) == count and workspace.stats().streams == (count if kind == "ptds" else 1)
    for case, result in zip(cases, results, strict=True):
        expected = case.expected()
        assert_matches(case.tp, [expected[0], *fetch(cupy, result)], expected)


def test_stats_and_release(device):
    arguments = sample(small()).on(device)
    workspace.release()
    gpuconv.conv_vjp(*arguments)
    stats = workspace.stats()
    assert stats.in_use == 0 and stats.streams == 1 and 0 < stats.peak == stats.reserved
    gpuconv.conv(*arguments[:-1])
    assert workspace.stats() == stats
    workspace.release()
    assert workspace.stats() == type(stats)(0, 0, 0, 0)


def test_release_while_a_stream_is_still_working(cuda):
    cupy = cuda.namespace
    (case,), (arguments,) = siblings(cuda, 1)
    with new_stream(cupy) as stream:
        stall(cupy, stream)
        results = both(*arguments)
    workspace.release()
    cupy.get_default_memory_pool().free_all_blocks()
    assert_matches(case.tp, fetch(cupy, results), case.expected())


def test_blocks_of_dead_cpu_threads_are_used_again():
    arguments = sample(small()).on(named_device("cpu"))
    for _ in range(50):
        thread = threading.Thread(target=gpuconv.conv_vjp, args=arguments)
        thread.start()
        thread.join()
    gc.collect()
    assert workspace.stats().streams == 1 and workspace.stats().reserved == workspace.stats().peak > 0


def test_a_failed_allocation_is_explained_and_survived(device, monkeypatch):
    case = sample(small(), edges=2000)
    arguments = case.on(device)
    out = tuple(device.from_host(np.full(array.shape, 7.0)) for array in arguments[1:4])
    target, name = (memory, "allocate") if device.namespace is np else (StreamQueue, "allocate")

    plain = getattr(target, name)

    def scarce(*arguments, **keywords):
        if arguments[-1] > 50_000:
            raise MemoryError
        return plain(*arguments, **keywords)

    workspace.release()
    monkeypatch.setattr(target, name, scarce)
    with pytest.raises(MemoryError, match=r"workspace of \d{5,} bytes.*workspace_limit"):
        gpuconv.conv_vjp(*arguments, out=out)
    assert all((device.to_host(array) == 7).all() for array in out) and workspace.stats().in_use == 0
    gpuconv.conv_vjp(*arguments, out=out, options=gpuconv.Options(workspace_limit=50_000))
    expected = case.expected()
    assert_matches(case.tp, [expected[0], *map(device.to_host, out)], expected)


@pytest.mark.gpu
def test_idle_blocks_make_way_when_memory_is_short(gpu):
    cupy, case = gpu.namespace, sample(small())
    arguments, pool = case.on(gpu), cupy.cuda.MemoryPool()
    out, first, second = gpuconv.conv_vjp(*arguments), new_stream(cupy), new_stream(cupy)
    workspace.release()
    with cupy.cuda.using_allocator(pool.malloc):
        gpuconv.conv_vjp(*arguments, out=out, stream=first)
        pool.set_limit(pool.total_bytes())
        gpuconv.conv_vjp(*arguments, out=out, stream=second)
    assert workspace.stats().streams == 1
    assert_matches(case.tp, [case.expected()[0], *fetch(cupy, out)], case.expected())

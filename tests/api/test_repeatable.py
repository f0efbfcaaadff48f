"""The same bits on every run, for any threads, in any process."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuconv
from gpuconv._bench.problems import problem
from gpuconv.interop import named_device
from gpuconv.kernels.cpu import pool

from ..oracle import assert_matches, sample, small


def bits(case, device, threads=None):
    return [result.tobytes() for result in case.computed(device, "float32", options=gpuconv.Options(threads=threads))]


@pytest.fixture(scope="module")
def large():
    return sample(problem("sevennet-0"), nodes=60, edges=5000)


def test_any_thread_count(large, monkeypatch):
    cpu, used, run = named_device("cpu"), [], pool.run
    monkeypatch.setattr(
        pool, "run", lambda function, table, workers: (used.append(workers), run(function, table, workers))
    )
    assert_matches(large.tp, large.computed(cpu, "float32"), large.expected(), "float32")
    serial = bits(large, cpu, 1)
    for threads in (2, 3, 7, 40):
        assert bits(large, cpu, threads) == serial
    assert max(used) >= 16, "too little work to reach the split by columns"


def test_any_order_of_blocks_and_threads(cuda):
    case = sample(small(), edges=200)
    first = bits(case, cuda)
    assert all(bits(case, cuda) == first for _ in range(4))


def test_callers_on_many_threads(large):
    cpu = named_device("cpu")
    serial = bits(large, cpu, 1)
    with ThreadPoolExecutor(4) as executor:
        assert all(result == serial for result in executor.map(lambda _: bits(large, cpu, 3), range(8)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own(large):
    cpu = named_device("cpu")
    serial = bits(large, cpu, 2)

    def child():
        assert bits(large, cpu, 2) == serial
        assert any(thread.name.startswith("gpuconv") for thread in threading.enumerate())

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0

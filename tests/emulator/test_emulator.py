"""Broken kernels, to prove that each of the emulator's checks is live."""

import numpy as np
import pytest

from .arrays import guarded
from .module import ORDERS, LaunchError, launch

SOURCE = """
extern "C" __global__ void store(int* a, long long at) { a[at] = 1; }
struct alignas(16) Four { int values[4]; };
extern "C" __global__ void vector_load(int* a, long long at) { a[0] = ((Four*)(a + at))->values[0]; }
extern "C" __global__ void early_exit(int* a, long long at) { if (threadIdx.x != at) __shfl_xor_sync(~0u, 1, 1); }
extern "C" __global__ void __launch_bounds__(32, 1) bounded(int* a, long long at) {}
extern "C" __global__ void neighbour(int* a, long long barrier) {
  __shared__ int posted[64];
  posted[threadIdx.x] = threadIdx.x;
  if (barrier) __syncthreads();
  a[threadIdx.x] = posted[(threadIdx.x + 1) % 64];
}
extern "C" __global__ void last_block(int* a, long long at) { a[at] = blockIdx.x; }
"""


def run(name, value, order="ascending", grid=(1,), threads=64, at_end=False, source=SOURCE, kind=np.int64):
    array = guarded((64,), np.int32, at_end)
    launch(source, name, grid, (threads,), (np.uint64(array.ctypes.data), kind(value)), order)
    return array


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("out of bounds", {"name": "store", "value": 64, "at_end": True}),
        ("out of bounds", {"name": "store", "value": -1}),
        ("misaligned", {"name": "vector_load", "value": 1}),
        ("deadlock", {"name": "early_exit", "value": 5}),
        ("argument types", {"name": "store", "value": 0, "kind": np.int32}),
        ("invalid configuration", {"name": "store", "value": 0, "grid": (0,)}),
        ("invalid configuration", {"name": "store", "value": 0, "grid": (1, 65536)}),
        ("invalid configuration", {"name": "store", "value": 0, "threads": 1025}),
        ("invalid configuration", {"name": "bounded", "value": 0}),
        ("48 kB", {"name": "neighbour", "value": 1, "source": SOURCE.replace("posted[64]", "posted[12289]")}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["name"],
)
def test_what_a_card_refuses(message, arguments):
    with pytest.raises(LaunchError, match=message):
        run(**arguments)


def test_the_same_kernels_pass_when_right():
    assert run("store", 63, at_end=True).tolist() == [-1] * 63 + [1]
    assert run("vector_load", 4)[0] == run("early_exit", 99)[0] == -1


@pytest.mark.parametrize("order", ORDERS)
def test_a_missing_barrier_reads_poison(order):
    assert run("neighbour", 1, order).tolist() == [*range(1, 64), 0]
    assert -1 in run("neighbour", 0, order)


def test_a_race_between_blocks_depends_on_the_order():
    assert len({run("last_block", 0, order, grid=(50,))[0] for order in ORDERS}) > 1

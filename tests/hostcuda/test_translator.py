"""Kernels written by hand, whose results NumPy knows, run as NVRTC's PTX. Collected only over the stub."""

import cupy
import numpy as np
import pytest

pytestmark = pytest.mark.gpu

SOURCE = """
extern "C" __global__ void __launch_bounds__(512) reverse(const float* from, float* to) {
  __shared__ float4 tile[512];
  extern __shared__ float2 halves[];
  const int at = blockIdx.x * 512 + threadIdx.x;
  float4 v;
  asm("ld.global.nc.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(from + 4 * at));
  tile[threadIdx.x] = v;
  halves[threadIdx.x] = __ldg((const float2*)from + 2 * at);
  __syncthreads();
  v = tile[511 - threadIdx.x];
  const float2 half = halves[threadIdx.x ^ 100];
  ((float4*)to)[at] = make_float4(v.x + half.x, v.y + half.y, __shfl_xor_sync(~0u, v.z, 5), v.w);
}

extern "C" __global__ void pairs(const double2* from, double2* to) {
  const double2 v = from[threadIdx.x];
  to[threadIdx.x] = make_double2(v.y, __ballot_sync(~0u, v.x > 0));
}

extern "C" __global__ void unknown(unsigned* to) { asm("redux.sync.add.u32 %0, 1, -1;" : "=r"(*to)); }
"""
MODULE = cupy.RawModule(code=SOURCE)


def test_shared_memory_barriers_and_vectors_in_large_blocks():
    given, at = np.random.default_rng(0).standard_normal((3, 512, 4), np.float32), np.arange(512)
    result = cupy.empty(given.shape, np.float32)
    MODULE.get_function("reverse")((3,), (512,), (cupy.asarray(given), result), shared_mem=4096)
    expected = given[:, ::-1].copy()
    expected[..., :2] += given[:, at ^ 100, :2]
    expected[..., 2] = expected[:, at ^ 5, 2]
    np.testing.assert_array_equal(result.get(), expected)


def test_vectors_of_doubles_and_a_ballot():
    given, result = np.random.default_rng(0).standard_normal((32, 2)), cupy.empty((32, 2))
    MODULE.get_function("pairs")((1,), (32,), (cupy.asarray(given), result))
    ballot = sum(1 << lane for lane in range(32) if given[lane, 0] > 0)
    np.testing.assert_array_equal(result.get(), np.stack([given[:, 1], np.full(32, ballot)], 1))


@pytest.mark.parametrize(("name", "message"), [("pairs", "misaligned ld.global"), ("unknown", "cannot run redux")])
def test_what_cannot_run_fails_the_launch(name, message, capfd):
    array = cupy.empty(65)[1:]
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        MODULE.get_function(name)((1,), (32,), (array, array))
    assert message in capfd.readouterr().err

"""Tuning changes speed, never the result: narrower processors, and other constants on CUDA."""

from dataclasses import replace

import pytest

import gpuconv
from gpuconv.interop import named_device
from gpuconv.kernels import tuning
from gpuconv.kernels.cpu.jit import Processor, host

from ..oracle import DTYPES, assert_matches, sample

TP = gpuconv.TensorProduct.channelwise("64x0e+35x1o+3x3e", "0e+2x1o+3o", "0e+1o+2o+3e")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("constants", "without"),
    [(tuning.AVX512, "none"), (tuning.AVX2, "avx512"), (tuning.NEON, "avx"), (tuning.SSE, ("avx", "fma", "f16c"))],
    ids=["avx512", "avx2", "neon", "sse"],
)
def test_every_vector_width(retuned, constants, without, dtype):
    features = [f"-{f[1:]}" if f[1:].startswith(without) else f for f in host().features.split(",")]
    cpu = retuned(named_device("cpu"), constants, processor=Processor(host().name, ",".join(features)))
    case = sample(TP, edges=700)
    assert_matches(TP, case.computed(cpu, dtype), case.expected(), dtype)


@pytest.mark.parametrize(
    "changes",
    [
        {"hoist": False, "prefetch": 0, "columns_abreast": 16, "warps_per_block": 1},
        {"live_values": 12, "columns_abreast": 1, "warps_per_block": 8},
        {"min_columns": 1, "live_values": 200},
    ],
    ids=str,
)
def test_other_cuda_constants(cuda, retuned, changes):
    case = sample(TP)
    assert_matches(TP, case.computed(retuned(cuda, replace(tuning.CUDA, **changes))), case.expected())

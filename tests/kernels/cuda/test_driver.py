"""Compiling and loading, through the real CuPy."""

import tempfile
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

from gpuconv.kernels.cuda import nvrtc

SOURCE = 'extern "C" __global__ void put(long long* to, long long value) { *to = value + %d; }'


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sm", "compute"])
def test_code_loads_with_no_temporary_folder_and_stays_loaded_for_a_capture(gpu, monkeypatch, kind):
    code = nvrtc.build(cupy, SOURCE % len(kind), f"{kind}_{gpu.driver.architecture()}")[0]
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/none")
    result, functions = cupy.empty(1, np.int64), gpu.driver.load(code, ["put"])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        functions.pop("put")((1,), 1, [result.data.ptr], [1 << 40])
        stream.end_capture().launch(stream)
        assert result.get() == (1 << 40) + len(kind)


@pytest.mark.parametrize("version", [(12, 8), (12, 9), (13, 0)])
def test_registers_are_reported_whatever_the_compilers_cache_holds(version):
    """The cache needs a card's driver. So this stands in for it: it answers with no log, unless told not to."""
    real, logs = cupy.cuda.nvrtc, []

    def compile_program(program, options):
        assert version >= (12, 9) or "--no-cache" not in options, "an unknown option"
        real.compileProgram(program, options)
        logs.append(real.getProgramLog(program) if version < (12, 9) or "--no-cache" in options else "")

    changes = {"getVersion": lambda: version, "compileProgram": compile_program, "getProgramLog": lambda _: logs[0]}
    library = SimpleNamespace(cuda=SimpleNamespace(nvrtc=SimpleNamespace(**vars(real) | changes)))
    assert nvrtc.build(library, SOURCE % 0, "sm_80")[1]["put"].registers > 0

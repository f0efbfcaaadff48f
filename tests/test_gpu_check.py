"""The GPU check, rehearsed: it may get only one run on a card."""

import json
import os
import subprocess
import sys

from gpuconv._bench import structures
from gpuconv._bench.case import Case
from gpuconv.interop.cupy import cuda_device
from tools import gpu_check, sweep


def python(code):
    return [sys.executable, "-c", code]


def test_a_benchmark_step_lands_in_the_file(tmp_path):
    output = tmp_path / "report.json"
    assert (
        gpu_check.main(["--output", str(output), "--device", "cpu", "--atoms", "8", "--only", "bench sevennet-0"]) == 0
    )
    (results,) = json.loads(output.read_text())["steps"]["bench sevennet-0"]["results"]
    assert results["problems"]["sevennet-0"]["speedup"]["both"]["peer"] == "e3nn"


def test_no_gpu_is_a_failure(tmp_path):
    output = tmp_path / "report.json"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--output {output}"]
    done = subprocess.run(
        command, cwd=gpu_check.ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True
    )
    assert done.returncode and "no usable GPU" in json.loads(output.read_text())["steps"]["device"]["log"]


def test_steps_that_fail_hang_or_are_missing():
    def status(command, output="text"):
        return gpu_check.run(gpu_check.Step("step", command, 0, output), 3)["status"]

    assert status(python("raise SystemExit(1)")) == status(["no-such-program"]) == "failed"
    assert status(python("import time; time.sleep(99)")) == "timed out"
    assert status(python("import time; print('{}', flush=True); time.sleep(99)"), "json lines") == "cut short"
    assert status(python("""print('{"right": false}')"""), "json lines") == "failed"


def test_the_tests_are_collected_without_optional_packages(monkeypatch):
    monkeypatch.delenv("GPUCONV_MODELS", raising=False)
    absent = ["ase", "vesin", "jax", "nbclient", "nbformat", "matplotlib", "build"]
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main(['--co', '-q']))"
    done = subprocess.run(python(code), cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]


def test_every_variant_of_the_cuda_sweep_is_right(emulator):
    rows = list(sweep.sweep(cuda_device(emulator, 0), Case("sevennet-0", structures.silicon(8, 2.6), "float32"), 0))
    assert [row["changes"] for row in rows] == sweep.WARPS and all(row["right"] for row in rows)

"""The training tools under `gpuconv run`, against the same tools without it."""

import sys

import numpy as np
import pytest

from .training import MACE, RUN, TOOLS, WITHOUT_GPUCONV, NequIP, SevenNet, finish, only, program, write_data

# One process trains the plain model and opens both results, as most of a process's time goes in imports.
PLAIN = """
import runpy, torch
sys.argv.pop(0)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as exit:
    assert not exit.code
{load}
torch.testing.assert_close(weights("../fast"), weights("."), rtol=1e-6, atol=1e-8)
"""


def accelerated(command, folder, launcher=RUN):
    said = finish([*launcher, *command], folder)
    assert "gpuconv run: accelerated" in said and "2 with a fused convolution" in said, said
    assert "gpuconv run: warning" not in said
    return said


def both(tmp_path):
    return write_data(tmp_path / "fast"), write_data(tmp_path / "plain")


def assert_same_losses(tool, fast, plain):
    assert len(set(tool.losses(plain))) >= 4
    np.testing.assert_allclose(tool.losses(fast), tool.losses(plain), rtol=1e-6)


def test_two_epochs_agree_and_the_result_opens_without_gpuconv(family, tmp_path):
    tool, (fast, plain) = TOOLS[family], both(tmp_path)
    accelerated(tool.command(fast), fast)
    finish([sys.executable, "-c", WITHOUT_GPUCONV + PLAIN.format(load=tool.LOAD), *tool.command(plain)], plain)
    assert_same_losses(tool, fast, plain)


@pytest.mark.thorough
@only("mace")
def test_mace_restarts_and_fine_tunes_with_lora(tool, tmp_path):
    fast, plain = both(tmp_path)
    accelerated(MACE.command(fast, num_workers=0), fast)
    finish(MACE.command(plain, num_workers=0), plain)
    tuning = {"name": "tuned", "results_dir": "tuned/results", "foundation_model": "tiny.model", "lora": True}
    tuning |= {"foundation_head": "first", "multiheads_finetuning": False}
    for changes, results in (({"restart_latest": True, "max_num_epochs": 4}, "."), (tuning, "tuned")):
        accelerated(MACE.command(fast, num_workers=0, **changes), fast)
        finish(MACE.command(plain, num_workers=0, **changes), plain)
        assert_same_losses(tool, fast / results, plain / results)
    load = "import mace, torch; torch.load('tuned.model'); torch.jit.load('tuned_compiled.model')"
    finish([sys.executable, "-c", WITHOUT_GPUCONV + load], fast)


@pytest.mark.thorough
@only("mace")
def test_torchrun_in_either_order(tool, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [program("torchrun"), "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun.append("--local-addr=127.0.0.1")
    changes = {"distributed": True, "launcher": "torchrun", "batch_size": 2, "num_workers": 0}
    plain = write_data(tmp_path / "plain")
    finish([*torchrun, *MACE.command(plain, **changes)], plain)
    for name, launcher in {"outside": [*RUN, *torchrun], "inside": [*torchrun, *RUN[1:]]}.items():
        fast = write_data(tmp_path / name)
        assert accelerated(MACE.command(fast, **changes), fast, launcher).count("run: accelerated") == 2
        assert_same_losses(tool, fast, plain)


@pytest.mark.thorough
@only("nequip")
def test_nequip_restarts_packages_and_fine_tunes_a_package(tool, tmp_path):
    fast, plain = both(tmp_path)
    restart = ["++ckpt_path=last.ckpt", "trainer.max_epochs=4"]
    for more in ([], restart):
        accelerated(NequIP.command(fast) + more, fast)
        finish(NequIP.command(plain) + more, plain)
    assert_same_losses(tool, fast, plain)
    finish([*RUN, "nequip-package", "build", "last.ckpt", "tiny.nequip.zip"], fast)
    model = {"_target_": "nequip.model.ModelFromPackage", "package_path": str(fast / "tiny.nequip.zip")}
    accelerated(NequIP.command(fast, model), fast)
    finish(
        [sys.executable, "-c", WITHOUT_GPUCONV + PLAIN.format(load="sys.exit()"), *NequIP.command(plain, model)], plain
    )
    assert_same_losses(tool, fast, plain)


@pytest.mark.thorough
@only("nequip")
def test_nequip_trains_with_the_modifier_and_packages_without_it(tool, tmp_path):
    fast, plain = both(tmp_path)
    model = {"_target_": "nequip.model.modify", "modifiers": [{"modifier": "enable_gpuconv"}], "model": NequIP.MODEL}
    assert "already accelerated" in finish([*RUN, *NequIP.command(fast, model)], fast)
    finish(NequIP.command(plain), plain)
    assert_same_losses(tool, fast, plain)
    finish([program("nequip-package"), "build", "last.ckpt", "tiny.nequip.zip"], fast)
    load = "from nequip.model import ModelFromPackage; ModelFromPackage('tiny.nequip.zip')"
    finish([sys.executable, "-c", WITHOUT_GPUCONV + load], fast)


@pytest.mark.thorough
@only("sevennet")
def test_sevenn_itself_restarts_infers_and_deploys(tool, tmp_path):
    fast, plain = both(tmp_path)
    for changes in ({}, {"epoch": 4, "continue": {"checkpoint": "checkpoint_2.pth"}}):
        accelerated(["sevenn", *SevenNet.configure(fast, **changes)], fast)
        finish([program("sevenn"), *SevenNet.configure(plain, **changes)], plain)
    for curve in ("lc.csv", "lc0.csv"):
        curves = [np.loadtxt(folder / curve, delimiter=",", skiprows=1) for folder in (fast, plain)]
        np.testing.assert_allclose(*curves, rtol=1e-4, atol=1e-5)
    accelerated(["--tabulate", "sevenn", "inference", "checkpoint_4.pth", "valid.xyz"], fast)
    assert "nothing was accelerated" in finish([*RUN, "sevenn", "get_model", "checkpoint_4.pth"], fast)
    finish([sys.executable, "-c", WITHOUT_GPUCONV + "import torch; torch.jit.load('deployed_serial.pt')"], fast)

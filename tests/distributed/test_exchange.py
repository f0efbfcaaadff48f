"""The halo exchange, on four processes that talk by gloo over loopback. `ranks` has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from ..oracle import module_of
from . import ranks
from .ranks import FEATURES, POSITIONS, RECEIVERS, SENDERS, TARGETS, TP, WORLD

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def on_the_whole_graph():
    def convolve(x, y, w):
        return torch.zeros_like(x).index_add(0, RECEIVERS, module_of(TP)(x[SENDERS], y, w))

    model = ranks.Potential()
    forces = model.forces(POSITIONS, FEATURES, SENDERS, RECEIVERS, lambda x: x, convolve)
    (forces - TARGETS).square().sum().backward()
    return {"forces": forces.detach(), "gradient": model.matrices.grad}


def test_two_and_four_ranks(tmp_path):
    torch.save(on_the_whole_graph(), tmp_path / "expected.pt")
    processes = []
    try:
        for rank in range(WORLD):
            with (tmp_path / f"{rank}.log").open("w") as log:
                command = sys.executable, "-m", ranks.__name__, tmp_path, str(rank)
                processes.append(subprocess.Popen(command, cwd=ROOT, env=LOOPBACK, stdout=log, stderr=log))
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert statuses == [0, 9, 0, 0], "\n".join(log.read_text() for log in sorted(tmp_path.glob("*.log")))

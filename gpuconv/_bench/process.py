"""Runs one measurement in a process of its own."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..kernels.targets import tuned

BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
"""These override OpenBLAS's choice of kernels, which can halve the speed of NumPy's BLAS and of a peer's."""


def python(module: str, *arguments: object) -> list[str]:
    """The command that runs a module. It needs `environment`, as it imports nothing from the current folder."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment(threads: int) -> dict[str, str]:
    """For a process that finds the same packages as this one, installed or not, and has its BLAS at full speed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **{name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES},
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


@contextmanager
def cold_cache() -> Iterator[dict[str, str]]:
    """The variable for an empty kernel cache, so that a first call really compiles. Stored tunings stay in force."""
    with tempfile.TemporaryDirectory() as folder:
        for path in tuned.files():
            with suppress(OSError):  # An unreadable tuning is not in force in this process either.
                shutil.copy(path, folder)
        yield {"GPUCONV_CACHE_DIR": folder}


def result_of(command: Sequence[str], answer: Path, variables: Mapping[str, str], timeout: float) -> dict[str, Any]:
    """The JSON that the command leaves in `answer`, or why it left none."""
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"status": "failed", "reason": f"took more than {timeout:g} s: raise --timeout"}
    if not answer.exists():
        last = done.stderr.strip().splitlines()[-1:] if done.returncode > 0 else []
        killed = f"ended with status {done.returncode}, perhaps out of memory"
        return {"status": "failed", "reason": last[0] if last else killed, "log": done.stderr[-4000:]}
    found: dict[str, Any] = json.loads(answer.read_text())
    return found

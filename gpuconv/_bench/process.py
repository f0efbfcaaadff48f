"""Runs one measurement in a process of its own."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


def result_of(command: Sequence[str], answer: Path, environment: Mapping[str, str], timeout: float) -> dict[str, Any]:
    """The JSON that the command leaves in `answer`, or why it left none."""
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return {"status": "failed", "reason": f"took more than {timeout:g} s: raise --timeout"}
    if not answer.exists():
        last = done.stderr.strip().splitlines()[-1:] if done.returncode > 0 else []
        killed = f"ended with status {done.returncode}, perhaps out of memory"
        return {"status": "failed", "reason": last[0] if last else killed, "log": done.stderr[-4000:]}
    found: dict[str, Any] = json.loads(answer.read_text())
    return found

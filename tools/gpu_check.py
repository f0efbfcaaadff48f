"""Everything that needs a GPU, in under eight minutes and into one JSON file.

Each step is a process with a time limit, and the file is rewritten after each, so that a crash or a
hang in one loses nothing of the others.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gpuconv import __version__
from gpuconv.interop import named_device

ROOT = Path(__file__).resolve().parent.parent
PROBLEMS = ("mace-large", "sevennet-0", "sevennet-l3i5", "nequip")


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    limit: float
    output: Literal["text", "json", "json lines"] = "text"


def stages(device: str, atoms: int) -> list[list[Step]]:
    """The steps of one stage run side by side. Those that are timed run alone."""
    python = [sys.executable, "-m"]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    check = [*python, "gpuconv", "check", "--device", device]
    size = ["--device", device, "--atoms", str(atoms)]
    bench = [*python, "gpuconv", "bench", *size, "--peers", "e3nn", "--seconds", "1", "--json"]
    workers = str(min(8, os.cpu_count() or 1))
    return [
        [
            Step("tests", [*python, "pytest", "-m", "gpu", "-n", workers, "-q", "--tb=short"], 140),
            *(
                Step(f"sanitizer {tool}", [sanitizer, "--tool", tool, "--error-exitcode", "1", *check], 140)
                for tool in ("memcheck", "racecheck", "synccheck")
            ),
        ],
        *([Step(f"bench {problem}", [*bench, "--problem", problem], 55, "json")] for problem in PROBLEMS),
        [Step("sweep", [*python, "tools.sweep", *size, "--seconds", "0.2"], 240, "json lines")],
    ]


def run(step: Step, limit: float) -> dict[str, Any]:
    start = time.monotonic()
    try:
        pipes: dict[str, Any] = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "errors": "replace",
        }
        process = subprocess.Popen(step.command, cwd=ROOT, start_new_session=True, **pipes)
    except OSError as error:
        return {"status": "failed", "log": str(error)}
    try:
        output, log = process.communicate(timeout=limit)
        status = "failed" if process.returncode else "passed"
    except BaseException as error:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, subprocess.TimeoutExpired):
            raise
        output, log = process.communicate()
        status = "cut short" if step.output == "json lines" and output else "timed out"
    result: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    if step.output != "text":
        with contextlib.suppress(json.JSONDecodeError):
            texts = [output] if step.output == "json" else output.splitlines()
            result["results"], output = [json.loads(text) for text in texts], ""
    if any(row.get("right") is False for row in result.get("results", ())):
        result["status"] = "failed"
    return result | {"log": (output + log)[-20_000:]}


def _commit() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    return "unknown"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the timed steps")
    parser.add_argument("--atoms", type=int, default=4096)
    parser.add_argument("--only", default="", help="run the steps whose names start with this")
    parser.add_argument("--seconds", type=float, default=460, help="for all steps together")
    arguments = parser.parse_args(argv)
    deadline = time.monotonic() + arguments.seconds
    steps: dict[str, Any] = {}
    report = {"version": __version__, "commit": _commit(), "device": None, "steps": steps}
    try:
        report["device"] = named_device(arguments.device).name
        planned = stages(arguments.device, arguments.atoms)
    except RuntimeError as error:
        steps["device"], planned = {"status": "failed", "log": str(error)}, []
        print(error, file=sys.stderr)
    arguments.output.write_text(json.dumps(report, indent=1))
    for stage in planned:
        chosen = [step for step in stage if step.name.startswith(arguments.only)]
        with ThreadPoolExecutor() as executor:
            results = executor.map(lambda step: run(step, min(step.limit, deadline - time.monotonic())), chosen)
            for step, result in zip(chosen, results, strict=True):
                steps[step.name] = result
                print(f"{step.name}: {result['status']}", flush=True)
                arguments.output.write_text(json.dumps(report, indent=1))
    print(f"wrote {arguments.output}")
    return int(not steps or any(step["status"] not in ("passed", "cut short") for step in steps.values()))


if __name__ == "__main__":
    sys.exit(main())

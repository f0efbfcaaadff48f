"""Compares one process with several that share a crystal. Each is `python -m gpuconv._bench.ranks FOLDER RANK`."""

from __future__ import annotations

import json
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .. import Graph, Radial, __version__, conv, spherical_harmonics
from ..distributed import Part, exchange, partition
from . import meters, structures
from .peers import load
from .problems import problem
from .process import environment, python

DEFAULT_ATOMS = 8000
MOST_RANKS = 256

_TOLERANCES = {"float32": 1e-5, "float64": 1e-12}
_SEEDS = 8
"""Every input is this many random numbers a row times one matrix, so a rank makes only its own rows."""


@dataclass(frozen=True)
class Task:
    problem: str
    dtype: str
    threads: int
    budget: float
    timeout: float


def run(task: Task, problems: Sequence[str], ranks: int, atoms: int, cutoff: float) -> dict[str, Any]:
    """The benchmark's results, as `--json` prints them."""
    if not find_spec("torch"):
        raise RuntimeError("--ranks needs torch: install gpuconv with its torch extra")
    neighbours, (positions, box) = structures.silicon(atoms, cutoff), structures.silicon_positions(atoms)
    if not len(neighbours.senders):
        raise ValueError(f"{neighbours.name} has no edges within --cutoff {cutoff:g}; expected some to time")
    graph = Graph(senders=neighbours.senders, receivers=neighbours.receivers, num_nodes=atoms)
    splits = [partition(graph, count, positions=positions, cell=np.diag(box)) for count in (1, ranks)]
    return {
        "version": __version__,
        "structure": {"name": neighbours.name, "atoms": atoms, "edges": graph.num_edges, "cutoff": cutoff},
        "dtype": task.dtype,
        "threads": task.threads,
        "problems": {
            name: _compare(replace(task, problem=name), splits, neighbours.vectors)
            for name in tqdm(problems, unit="problem")
        },
    }


def _compare(task: Task, splits: Sequence[Sequence[Part]], vectors: NDArray[np.float64]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in ("one", "several")]
        (one,), several = (_launch(task, parts, vectors, folder) for parts, folder in zip(splits, folders, strict=True))
        errors = {kind: max(_errors(kind, splits[1], *folders)) for kind in ("float64", "timed")}
    for found in several:
        found["memory_share"] = found["peak_bytes"] / one["peak_bytes"] if one["peak_bytes"] else None
    right = errors["float64"] <= _TOLERANCES["float64"] and errors["timed"] <= _TOLERANCES[task.dtype]
    return {
        "status": "ok" if right else "wrong",
        "errors": errors,
        "speedup": one["seconds"] / several[0]["seconds"],
        "one": one,
        "ranks": several,
    }


def _launch(task: Task, parts: Sequence[Part], vectors: NDArray[np.float64], folder: Path) -> list[dict[str, Any]]:
    folder.mkdir()
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for part in parts:
            # As a dict, because in the worker this module is `__main__`.
            (folder / f"{part.index}.task").write_bytes(pickle.dumps((vars(task), part, vectors[part.edges])))
            with (folder / f"{part.index}.log").open("w") as log:
                command, variables = python(__name__, folder, part.index), environment(task.threads)
                processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        _wait(processes, folder, task.timeout)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((folder / f"{part.index}.json").read_text()) for part in parts]


def _wait(processes: Sequence[subprocess.Popen[bytes]], folder: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while set(statuses := [process.poll() for process in processes]) != {0}:
        for rank, status in enumerate(statuses):
            if status:
                last = (folder / f"{rank}.log").read_text(errors="replace").strip().splitlines()[-1:]
                reason = last[0] if last and status > 0 else "perhaps out of memory"
                raise RuntimeError(f"rank {rank} of {len(processes)} ended with status {status}: {reason}")
        if time.monotonic() > deadline:
            raise RuntimeError(f"the ranks took more than {timeout:g} s: raise --timeout")
        time.sleep(0.1)


def _errors(kind: str, parts: Sequence[Part], one: Path, several: Path) -> Iterator[float]:
    """Of each result, relative to its largest value. NaN counts as infinite."""
    for name in ("z", "x", "y", "w"):
        whole = np.load(one / f"0.{kind}.{name}.npy", mmap_mode="r")
        size = max(whole.max(), -whole.min())
        for part in parts:
            own = np.load(several / f"{part.index}.{kind}.{name}.npy", mmap_mode="r")
            error = np.abs(own - whole[part.nodes if name in "zx" else part.edges]).max(initial=0) / size
            yield float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def render(results: dict[str, Any]) -> str:
    structure = results["structure"]
    lines = [
        f"{structure['name']}: {structure['atoms']:,} atoms, {structure['edges']:,} edges within "
        f"{structure['cutoff']:g} angstroms; torch on the cpu, {results['dtype']}, "
        f"{results['threads']} thread{'s' * (results['threads'] > 1)} for each rank"
    ]
    headings = "atoms", "ghosts", "edges", "rows sent", "fwd + bwd", "peak memory", "share"
    for name, found in results["problems"].items():
        lines += ["", f"{name:<16}" + "".join(f"{heading:>13}" for heading in headings)]
        rows = {"one process": found["one"]} | {f"rank {rank}": row for rank, row in enumerate(found["ranks"])}
        for label, row in rows.items():
            cells = (
                *(f"{row[count]:,}" for count in ("atoms", "ghosts", "edges")),
                f"{row['sent_bytes'] / 1e6:,.2f} MB",
                f"{row['seconds'] * 1e3:,.1f} ms",
                "?" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:,.0f} MB",
                f"{row['memory_share']:.0%}" if row.get("memory_share") else "",
            )
            lines.append((f"  {label:<14}" + "".join(f"{cell:>13}" for cell in cells)).rstrip())
        lines += [
            f"  {len(found['ranks'])} ranks have {found['speedup']:.2f}x the speed of one process",
            f"  {'they match' if found['status'] == 'ok' else 'WRONG RESULT: they match'} it to "
            f"{found['errors']['float64']:.1e} in float64, and to {found['errors']['timed']:.1e} in the timed call",
        ]
    return "\n".join(lines)


def _inputs(task: Task, part: Part, vectors: NDArray[np.float64], dtype: str, stored: bool) -> list[Any]:
    """x, y, w and dz, whose rows do not depend on the partition. Unless it is `stored`, w is a Radial."""
    torch, tp = load("torch"), problem(task.problem)

    def factors(seed: int, rows: NDArray[np.int64], width: int) -> list[Any]:
        # A generator's first rows are the same however many follow.
        seeds = np.random.default_rng(seed).standard_normal((rows.max(initial=0) + 1, _SEEDS))[rows]
        matrix = np.random.default_rng(seed + 1).standard_normal((_SEEDS, width))
        return [torch.from_numpy(array.astype(dtype)) for array in (seeds, matrix)]

    x = torch.mm(*factors(0, part.nodes, tp.irreps_in1.dim))
    y = torch.from_numpy(spherical_harmonics(tp.irreps_in2, vectors).astype(dtype))
    hidden, matrix = factors(2, part.edges, tp.weight_numel)
    dz = torch.mm(*factors(4, part.nodes, tp.irreps_out.dim))
    return [x, y, hidden @ matrix if stored else Radial(hidden, matrix), dz]


def _step(task: Task, part: Part, x: Any, y: Any, w: Any, dz: Any) -> Callable[[], list[Any]]:
    torch, tp, own = load("torch"), problem(task.problem), part.to(like=x)
    leaves = [leaf.requires_grad_() for leaf in (x, y, w.hidden if isinstance(w, Radial) else w)]

    def step() -> list[Any]:
        z = conv(tp, exchange(x, own) if own.num_parts > 1 else x, y, w, own.graph)
        return [z.detach(), *torch.autograd.grad(z, leaves, dz)]

    return step


def _measure(task: Task, part: Part, vectors: NDArray[np.float64], folder: Path) -> dict[str, Any]:
    torch, dist = load("torch"), load("torch.distributed")
    torch.set_num_threads(task.threads)
    store, timeout = dist.FileStore(str(folder / "store"), part.num_parts), timedelta(seconds=task.timeout)
    dist.init_process_group("gloo", store=store, rank=part.index, world_size=part.num_parts, timeout=timeout)

    def prepared(dtype: str, stored: bool) -> Callable[[], list[Any]]:
        return _step(task, part, *_inputs(task, part, vectors, dtype, stored))

    def save(kind: str, z: Any, dx: Any, dy: Any, dw: Any) -> None:
        # All of dw would take gigabytes.
        for name, result in zip("zxyw", (z, dx, dy, dw[:, :: max(1, dw.shape[1] // 32)]), strict=True):
            np.save(folder / f"{part.index}.{kind}.{name}.npy", result.numpy())

    # Stored weights in float64 would take twice the memory of the timed call.
    save("float64", *prepared("float64", False)())
    step = prepared(task.dtype, True)
    save("timed", *step())
    times: list[float] = []
    while len(times) < 3 or (sum(times) < task.budget and len(times) < 101):
        dist.barrier()
        slowest = torch.tensor(meters.seconds(step), dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        times.append(float(slowest))
    del step
    peak = meters.host_peak(lambda: prepared(task.dtype, True)())
    dist.destroy_process_group()
    row = problem(task.problem).irreps_in1.dim * np.dtype(task.dtype).itemsize
    return {
        "atoms": len(part.nodes),
        "ghosts": len(part.ghosts),
        "edges": len(part.edges),
        "sent_bytes": row * (len(part._route.rows) + len(part.ghosts)),
        "seconds": statistics.median(times),
        "peak_bytes": peak,
    }


if __name__ == "__main__":
    _folder, _rank = Path(sys.argv[1]), sys.argv[2]
    _fields, _part, _vectors = pickle.loads((_folder / f"{_rank}.task").read_bytes())
    (_folder / f"{_rank}.json").write_text(json.dumps(_measure(Task(**_fields), _part, _vectors, _folder)))

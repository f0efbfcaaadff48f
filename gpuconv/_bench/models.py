"""Times a whole potential, stock and accelerated, each in a process of its own that runs this file."""

from __future__ import annotations

import importlib
import json
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .. import __version__, accelerate
from .._arguments import choice
from . import meters, structures
from .potentials import POTENTIALS
from .process import cold_cache, environment, python, result_of

VARIANTS = ("stock", "exact", "tabulated")
# In eV per atom, eV/A and eV/A^3. They shrink in proportion where the largest force is under 1 eV/A.
_TOLERANCES = {"energy": 1e-5, "forces": 1e-4, "stress": 1e-5}


class ModelBenchmark(NamedTuple):
    atoms: int
    device: str
    threads: int
    budget: float
    timeout: float


def run(names: Sequence[str], benchmark: ModelBenchmark, stock: bool = True) -> dict[str, Any]:
    """The results, as `--json` prints them. Without the stock model, the exact one is the reference."""
    structures.silicon_cells(benchmark.atoms)
    for name in names:
        potential = POTENTIALS[choice("--model", name, list(POTENTIALS))]
        if find_spec(potential.module) is None:
            raise RuntimeError(f"--model {name} needs the package {potential.distribution}, which is not installed")
    results: dict[str, dict[str, Any]] = {name: {} for name in names}
    with tqdm([(name, variant) for name in results for variant in VARIANTS[not stock :]], unit="run") as progress:
        for name, variant in progress:
            progress.set_description(f"{name}: {variant}")
            results[name][variant] = _in_worker(name, variant, benchmark)
    for variants in results.values():
        compare(variants, benchmark.atoms)
    head = {"version": __version__, "atoms": benchmark.atoms, "device": benchmark.device, "threads": benchmark.threads}
    return head | {"models": results}


def compare(variants: dict[str, Any], atoms: int) -> None:
    """Replace each variant's values with their distance from the first one's."""
    values = {name: found.pop("values") for name, found in variants.items() if "values" in found}
    first = next(iter(variants))
    for name, result in values.items():
        found = variants[name]
        if first not in values:
            found |= {"status": "failed", "reason": f"there is no {first} result to check it against"}
        elif not all(np.isfinite(value).all() for value in result.values()):
            found |= {"status": "wrong", "reason": "its results hold NaN or infinity"}
        elif name != first:
            errors = {key: float(np.abs(np.subtract(result[key], values[first][key])).max()) for key in _TOLERANCES}
            errors["energy"] /= atoms
            # A model with random weights has forces so small that anything would pass.
            scale = min(1.0, float(np.abs(values[first]["forces"]).max()))
            right = all(errors[key] <= scale * most for key, most in _TOLERANCES.items())
            found |= {"status": "ok" if right else "wrong", "errors": errors, "checked_against": first}
            if right and first == "stock":
                found["speedup"] = variants[first]["seconds"] / found["seconds"]


def passed(results: dict[str, Any]) -> bool:
    return all(found["status"] == "ok" for variants in results["models"].values() for found in variants.values())


def render(results: dict[str, Any]) -> str:
    heads = ("model", "", "ms", "speed-up", "first call, s", "peak GB", "eV/atom off", "eV/A off", "")
    rows: list[tuple[str, ...]] = [heads]
    for name, variants in results["models"].items():
        for variant, found in variants.items():
            if "seconds" not in found:
                rows.append((name, variant, *[""] * 6, f"failed: {found['reason']}"))
                continue
            errors, against = found.get("errors"), found.get("checked_against")
            verdict = found.get("reason") or (f"{found['status']} against {against}" if against else "the reference")
            rows.append(
                (
                    name,
                    variant,
                    f"{1e3 * found['seconds']:,.0f}",
                    f"{found['speedup']:.1f}x" if "speedup" in found else "",
                    f"{found['first_seconds']:.1f}",
                    "" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 1e9:.2f}",
                    *(f"{errors[key]:.0e}" if errors else "" for key in ("energy", "forces")),
                    verdict,
                )
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join((cell.rjust if 2 <= at < 8 else cell.ljust)(widths[at]) for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]
    title = (
        f"Energy, forces and stress of {results['atoms']:,} silicon atoms through ASE, with the neighbour list; "
        f"float32, {results['device']}, {results['threads']} thread(s)."
    )
    alloys = [
        f"For {name}, the atoms are {', '.join(POTENTIALS[name].elements)} in equal shares, at random sites."
        for name in results["models"]
        if name in POTENTIALS and len(POTENTIALS[name].elements) > 1
    ]
    return "\n".join([title, *alloys, "", *lines])


def _in_worker(name: str, variant: str, benchmark: ModelBenchmark) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, cold_cache() as cache:
        answer = Path(folder, "result")
        command = python(__name__, json.dumps([name, variant, benchmark]), answer)
        return result_of(command, answer, environment(benchmark.threads) | cache, benchmark.timeout)


def crystal(name: str, atoms: int) -> Any:
    """The ASE Atoms that a potential is timed on."""
    positions, box = structures.silicon_positions(atoms)
    symbols = np.random.default_rng(0).permutation(np.resize(POTENTIALS[name].elements, atoms)).tolist()
    return importlib.import_module("ase").Atoms(symbols, positions, cell=box, pbc=True)


def _measure(name: str, variant: str, benchmark: ModelBenchmark) -> dict[str, Any]:
    import torch

    torch.set_num_threads(benchmark.threads)
    atoms, calculator = crystal(name, benchmark.atoms), POTENTIALS[name].calculator(benchmark.device)

    def call() -> None:
        calculator.calculate(atoms, list(_TOLERANCES))

    def first_call() -> None:
        if variant != "stock":
            accelerate(calculator, tabulate=variant == "tabulated")
        call()

    first = meters.seconds(first_call)
    # TorchScript optimises on the second call, so that is not timed. Nor is the third, which warms up `medians`.
    call()
    seconds = meters.medians({variant: call}, benchmark.budget)[variant]
    return {
        "status": "ok",
        "seconds": seconds,
        "first_seconds": first,
        "peak_bytes": torch.cuda.max_memory_allocated() if benchmark.device == "cuda" else meters.most_resident(),
        "values": {key: np.asarray(calculator.results[key]).tolist() for key in _TOLERANCES},
    }


if __name__ == "__main__":
    _name, _variant, _benchmark = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(_measure(_name, _variant, ModelBenchmark(*_benchmark))))

"""Runs nequix, with random weights, on its plain path and through gpuconv, and compares results and CPU time.

    python -m pip install --no-deps nequix equinox jaxtyping wadler_lindig jraph
    python examples/nequix_forces.py

It also needs e3nn-jax, and gpuconv's extras `jax` and `structures`.
"""

import argparse
import sys
import time

import equinox
import jax
import jraph
import numpy as np
from ase.build import bulk
from nequix.model import Nequix

import gpuconv
import gpuconv.openequivariance

# nequix imports these two itself when it builds a model with `kernel=True`.
sys.modules["openequivariance"] = sys.modules["openequivariance_extjax"] = gpuconv.openequivariance


def silicon(repeat: int, cutoff: float) -> jraph.GraphsTuple:
    """A rattled crystal, and the graph of padding that nequix expects."""
    atoms = bulk("Si", cubic=True).repeat(repeat)
    atoms.rattle(0.1, seed=0)
    _, edges = gpuconv.Graph.from_positions(atoms.positions, cutoff=cutoff, cell=atoms.cell.array)
    graph = jraph.GraphsTuple(
        nodes={"positions": atoms.positions, "species": np.arange(len(atoms)) % 2},
        edges={"shifts": edges.shifts.astype(float)},
        senders=edges.senders,
        receivers=edges.receivers,
        globals={"cell": atoms.cell.array[None]},
        n_node=np.array([len(atoms)]),
        n_edge=np.array([len(edges.senders)]),
    )
    print(f"{len(atoms)} atoms, {len(edges.senders)} edges")
    return jax.device_put(jraph.pad_with_graphs(graph, len(atoms) + 1, len(edges.senders) + 64))


def measure(graph: jraph.GraphsTuple, cutoff: float, kernel: bool) -> tuple[list[np.ndarray], float]:
    """Energy, forces and stress, and the least CPU time of five calls."""
    model = Nequix(
        jax.random.key(0),
        n_species=2,
        cutoff=cutoff,
        hidden_irreps="128x0e+64x1o+32x2e+32x3o",
        n_layers=4,
        radial_mlp_layers=2,
        avg_n_neighbors=float(graph.n_edge[0] / graph.n_node[0]),
        index_weights=False,
        layer_norm=True,
        kernel=kernel,
    )
    compiled, seconds = equinox.filter_jit(model), []
    for _ in range(5):
        start = time.process_time()
        results = jax.block_until_ready(compiled(graph))
        seconds.append(time.process_time() - start)
    return [np.asarray(result)[:-1] for result in results], min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=2, help="cubic cells of 8 atoms along each axis")
    parser.add_argument("--float64", action="store_true")
    arguments, cutoff = parser.parse_args(), 6.0
    jax.config.update("jax_enable_x64", arguments.float64)
    graph = silicon(arguments.repeat, cutoff)
    (plain, slow), (ours, fast) = (measure(graph, cutoff, kernel) for kernel in (False, True))
    print(f"CPU time: {slow * 1e3:.0f} ms plain, {fast * 1e3:.0f} ms through gpuconv, {slow / fast:.1f}x")
    for name, right, result in zip(("energy", "forces", "stress"), plain, ours, strict=True):
        error = np.abs(result - right).max() / np.abs(right).max()
        print(f"{name}: differs by {error:.1e} of its largest value")
        if not error < (1e-10 if arguments.float64 else 1e-4):
            sys.exit(f"{name} is not that of the plain path")


if __name__ == "__main__":
    main()

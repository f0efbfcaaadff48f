"""A Potential's kernels against the stock models, on every kind of structure.

Each set of elements compiles its own kernels. So the structures go in one batch, and those with all five alone too.
"""

from functools import cache

import ase.build
import numpy as np
import pytest
import torch
from ase.md.verlet import VelocityVerlet
from ase.stress import voigt_6_to_full_3x3_stress

import gpuconv
from gpuconv._bench import potentials
from gpuconv._cli import main

from . import cases

ELEMENTS = {"H": 1, "C": 6, "O": 8, "Al": 13, "Si": 14}


def _structures():
    def rattled(atoms):
        atoms.rattle(0.08, seed=1)
        return atoms

    alloy = rattled(ase.build.bulk("Si", a=4.9, cubic=True))
    alloy.symbols = "SiCAlOSiHAlC"
    slab = alloy.copy()
    slab.pbc[2] = False
    skewed = rattled(ase.build.bulk("SiC", "zincblende", 4.6))
    skewed.set_cell([[1, 0, 0], [2, 1, 0], [-1, 3, 1]] @ skewed.cell.array)
    close, far = alloy.copy(), alloy.copy()
    close.positions[1] = close.positions[0] + (0.2, 0.2, 0.1)
    far.translate([10_000, -10_000, 10_000])
    water = cases.STRUCTURES["water"][0][:6]
    water.set_cell([4.0, 4.0, 6.2])
    molecules = {name: rattled(ase.build.molecule(name)) for name in ("CH3OH", "H2", "CO2")}
    found = {"crystal": rattled(ase.build.bulk("Si").repeat((2, 1, 1))), "alloy": alloy, "water": water, "slab": slab}
    return found | molecules | {"skewed": skewed, "lone atom": ase.Atoms("O"), "0.3 Å apart": close, "far": far}


STRUCTURES = _structures()


def _mace():
    """With the features of MACE-MPA-0."""
    from e3nn.o3 import Irreps

    narrow = {"r_max": 4.0, "max_ell": 2, "hidden_irreps": Irreps("4x0e+4x1o"), "radial_MLP": [8], "correlation": 2}
    energies = {"atomic_energies": -np.arange(1.0, 6.0), "atomic_inter_scale": 30.0, "atomic_inter_shift": 0.2}
    return potentials._mace_with_agnesi(
        "cpu", "Density", "DensityResidual", elements=list(ELEMENTS.values()), **narrow, **energies
    )


def _nequip():
    zbl = {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": list(ELEMENTS)}
    narrow = {"r_max": 4.0, "num_layers": 2, "l_max": 1, "num_features": 4, "radial_mlp_width": 8}
    by_type = {"per_edge_type_cutoff": {"H": 3.0, "C": {"H": 3.0, "O": 3.5}}, "per_type_energy_shifts": -2.0}
    with cases.nequip_settings():
        return potentials.nequip(species=list(ELEMENTS), pair_potential=zbl, avg_num_neighbors=2.0, **narrow, **by_type)


def _stock_results(calculator, atoms, dtype):
    if hasattr(calculator, "output_to_results") and dtype == torch.float64:
        # SevenNet's calculator rounds its input to float32.
        from sevenn.atom_graph_data import AtomGraphData
        from sevenn.train.dataload import unlabeled_atoms_to_graph

        graph = unlabeled_atoms_to_graph(atoms, calculator.cutoff)
        exact = {key: torch.tensor(graph[key], dtype=dtype) for key in ("edge_vec", "cell_volume")}
        return calculator.output_to_results(calculator.model(AtomGraphData.from_numpy_dict(graph).update(exact)))
    calculator.calculate(atoms)
    return dict(calculator.results)


@cache
def converted(family, folder):
    """The Potential's file, and the stock results by dtype and structure."""
    path = folder / f"{family}.safetensors"
    calculator = {"sevennet": lambda: potentials.sevennet("7net-0"), "mace": _mace, "nequip": _nequip}[family]()
    if family == "nequip":
        gpuconv.Potential.from_model(calculator).save(path)
    else:
        if family == "mace":
            torch.save(calculator.models[0], folder / "mace.model")
        assert main(["convert", str(folder / "mace.model") if family == "mace" else "7net-0", str(path)]) == 0
    right = {}
    for name, dtype in (("float32", torch.float32), ("float64", torch.float64)):
        if name == "float64":
            cases.doubled(cases.model_of(calculator))
            calculator = (
                type(calculator)(models=calculator.models, default_dtype=name) if family == "mace" else calculator
            )
        with cases.default_dtype(torch.float64 if family == "nequip" else dtype), torch.jit.optimized_execution(False):
            right[name] = {key: _stock_results(calculator, atoms, dtype) for key, atoms in STRUCTURES.items()}
    # Far atoms, and the scaled-up MACE, are past the bounds in the stock model's own float32.
    right["float32"] |= right["float64"] if family == "mace" else {"far": right["float64"]["far"]}
    return path, right


@pytest.fixture
def files(family, tmp_path_factory):
    return converted(family, tmp_path_factory.getbasetemp())


def assert_right(name, dtype, right, energy, forces, stress):
    atoms, largest = STRUCTURES[name], np.abs(right["forces"]).max()
    # Small forces would pass whatever they were, so the bounds shrink with them.
    scale = largest if name == "0.3 Å apart" else min(largest, 1.0) or 1.0
    most = 1e-4 if dtype == "float32" else 1e-6
    assert abs(energy - right["energy"]) / len(atoms) <= most / 10 * max(scale, 1), name
    np.testing.assert_allclose(forces, right["forces"], rtol=0, atol=most * scale, err_msg=name)
    if atoms.cell.volume:
        expected = voigt_6_to_full_3x3_stress(right["stress"])
        np.testing.assert_allclose(stress, expected, rtol=0, atol=most / 10 * scale, err_msg=name)


def test_every_structure(files):
    path, right = files
    structures = list(STRUCTURES.values())
    batch = np.repeat(np.arange(len(structures)), [len(atoms) for atoms in structures])
    numbers, positions = (np.concatenate([one.arrays[key] for one in structures]) for key in ("numbers", "positions"))
    cells, periodic = np.array([one.cell for one in structures]), np.array([one.pbc for one in structures])
    assert 0.3 < np.abs(right["float64"]["alloy"]["forces"]).max() < 30
    for dtype in ("float32", "float64"):
        potential = gpuconv.Potential.load(path, dtype=dtype)
        found = potential(numbers, positions, cell=cells, periodic=periodic, batch=batch)
        calculator = gpuconv.ase.Calculator(potential)
        for at, (name, atoms) in enumerate(STRUCTURES.items()):
            assert_right(name, dtype, right[dtype][name], found.energy[at], found.forces[batch == at], found.stress[at])
            if len(set(atoms.numbers)) == len(ELEMENTS):
                alone = calculator.get_potential_energy(atoms), calculator.get_forces(atoms)
                assert_right(
                    name, dtype, right[dtype][name], *alone, voigt_6_to_full_3x3_stress(calculator.get_stress())
                )

    def spread(steps):
        atoms = STRUCTURES["alloy"].copy()
        atoms.calc = gpuconv.ase.Calculator(path)
        atoms.set_masses([12] * len(atoms))
        return np.ptp([atoms.get_total_energy() for _ in VelocityVerlet(atoms, 4 / steps).irun(steps)])

    # At constant energy, Verlet's own error goes as the square of the step. That of a wrong force would stay.
    assert spread(100) < spread(25) / 12

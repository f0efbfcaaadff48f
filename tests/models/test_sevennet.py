"""The pretrained 7net-0, and what only SevenNet has."""

import copy
import json

import ase.units
import numpy as np
import pytest
import torch
from ase.md.verlet import VelocityVerlet
from e3nn.util import jit

import gpuconv
from gpuconv._bench import potentials
from gpuconv._cli import main

from ..thorough import thorough
from . import cases
from .cases import STRUCTURES


@pytest.fixture(scope="module")
def stock():
    return potentials.sevennet("7net-0").model


@pytest.fixture(scope="module")
def exact():
    return gpuconv.accelerate(potentials.sevennet("7net-0"))


@pytest.fixture(scope="module")
def calculators(exact):
    """Without and with tables, which take seconds to fit."""
    return {tabulate: gpuconv.accelerate(copy.deepcopy(exact), tabulate=tabulate) for tabulate in (False, True)}


def test_7net_0(stock, calculators):
    right = {name: cases.evaluate("sevennet", stock, structures) for name, structures in STRUCTURES.items()}
    for tabulate, calculator in calculators.items():
        model = copy.deepcopy(calculator.model)
        assert cases.kinds("sevennet", model) == {"Tabulated" if tabulate else "Radial"}
        for name, structures in STRUCTURES.items():
            cases.assert_same(cases.evaluate("sevennet", model, structures), right[name], structures)


def test_gradients_of_7net_0(exact):
    model = cases.doubled(copy.deepcopy(exact.model))
    cases.assert_same_gradients("sevennet", model, cases.doubled(potentials.sevennet("7net-0").model), 1e-6)


@pytest.mark.parametrize("steps", [250, thorough(1000)])
def test_tables_conserve_energy_as_well(calculators, exact, steps):
    def energies(calculator):
        atoms = STRUCTURES["two atoms"][0].copy()
        atoms.calc = calculator
        run = VelocityVerlet(atoms, 2 * ase.units.fs).irun(steps)
        return np.array([atoms.get_total_energy() for _ in run]) / len(atoms)

    without, tabulated = (energies(copy.deepcopy(calculators[tabulate])) for tabulate in (False, True))
    # The integrator's own error is fifty times float32's, and an error that happened to cancel it would look good.
    integrator = energies(gpuconv.ase.Calculator(gpuconv.Potential.from_model(exact, dtype="float64")))
    errors = without - integrator, tabulated - integrator
    drifts = [abs(run[-steps // 5 :].mean() - run[: steps // 5].mean()) for run in errors]
    # The energy of a step is itself known only to float32's spacing.
    rounding = float(np.spacing(np.float32(abs(without[0]))))
    assert len(tabulated) == steps + 1 and drifts[1] <= drifts[0] + rounding
    assert tabulated.std() <= without.std() + rounding


def test_ghost_rows():
    def results(layer):
        layer.is_parallel, random = True, torch.Generator().manual_seed(0)
        tp = layer.convolution
        shapes = {"x": (3, tp.irreps_in1.dim), "x_ghost": (4, tp.irreps_in1.dim), "edge_attr": (20, tp.irreps_in2.dim)}
        inputs = {key: torch.randn(shape, generator=random, requires_grad=True) for key, shape in shapes.items()}
        edges = torch.stack([torch.randint(rows, (20,), generator=random) for rows in (3, 7)])
        more = {
            "edge_index": edges,
            "edge_embedding": torch.randn(20, 8, generator=random),
            "nlocal": torch.tensor([3]),
        }
        z = layer(inputs | more)["x"]
        return z, *torch.autograd.grad(z.square().sum(), list(inputs.values()))

    layer = cases.sevennet_model().get_submodule("1_convolution")
    right = results(layer)
    torch.testing.assert_close(results(gpuconv.accelerate(layer)), right)


def test_torchscript_needs_restore():
    model = cases.accelerated("sevennet", tabulate=True)
    with pytest.raises(RuntimeError, match=r"call gpuconv.restore\(model\) first"):
        torch.jit.script(model)
    model.set_is_batch_data(True)
    model.eval_type_map = False
    model = jit.script(gpuconv.restore(model))
    data = cases.batch("sevennet", cases.stock("sevennet"), STRUCTURES["crystal"]).to_dict()
    data["x"] = cases.stock("sevennet").z_to_onehot_tensor[data["atomic_numbers"]]
    forces = model({key: value for key, value in data.items() if torch.is_tensor(value)})["inferred_force"]
    torch.testing.assert_close(forces, cases.evaluate("sevennet", cases.stock("sevennet"), STRUCTURES["crystal"])[1])


def test_the_benchmark(capsys):
    arguments = "--model 7net-0 --atoms 16 --seconds 0 --engines potential,exact --json"
    assert main(["bench", *arguments.split()]) == 0
    variants = json.loads(capsys.readouterr().out)["models"]["7net-0"]
    against = {name: found["checked_against"] for name, found in variants.items()}
    assert against == {"exact": "stock on one cell", "potential": "exact"}
    assert all(0 < found["errors"]["forces"] < 1e-4 and found["calls"] == 3 for found in variants.values())
    assert variants["exact"]["peak_bytes"] > variants["potential"]["peak_bytes"] > 5e7

"""SevenNet's wrapper for ML-IAP, with mocks of LAMMPS's base class and data object."""

import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list

import gpuconv

from . import cases
from .cases import STRUCTURES

CRYSTAL = STRUCTURES["crystal"]


class Checkpoint:
    """Stands for SevenNet's, with the small model that other tests have compiled kernels for."""

    def __init__(self, path):
        self.config = {"cutoff": cases.CUTOFF, "chemical_species": list(cases.SPECIES)}

    def build_model(self, **accelerators):
        return cases.sevennet_model()


@pytest.fixture(scope="module")
def wrap():
    base = "lammps.mliap.mliap_unified_abc"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, base, SimpleNamespace(MLIAPUnified=type("MLIAPUnified", (), {})))
        from sevenn import mliap

        patch.setattr(mliap, "load_checkpoint", Checkpoint)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield lambda **keywords: mliap.SevenNetMLIAPWrapper(__file__, **keywords)
    del sys.modules["sevenn.mliap"], sys.modules["sevenn"].mliap


class Data:
    """One rank's. Each periodic image that is somebody's neighbour is a ghost."""

    def __init__(self, atoms):
        self.pair_i, neighbours, self.rij, shifts = neighbor_list("ijDS", atoms, cases.CUTOFF)
        self.nlocal, self.npairs, outside = len(atoms), len(neighbours), shifts.any(1)
        images, rows = np.unique(np.c_[neighbours, shifts][outside], axis=0, return_inverse=True)
        self.pair_j = neighbours.copy()
        self.pair_j[outside] = self.nlocal + rows.ravel()
        self.owners = torch.from_numpy(np.r_[np.arange(self.nlocal), images[:, 0]])
        self.ntotal, self.elems = len(self.owners), atoms.numbers[self.owners.numpy()]
        self.eatoms = np.zeros(self.nlocal)

    def forward_exchange(self, given, out, width):
        out.copy_(given[self.owners])

    def reverse_exchange(self, given, out, width):
        out.zero_().index_add_(0, self.owners, given)

    def update_pair_forces_gpu(self, pairs):
        i, j = torch.from_numpy(self.pair_i), self.owners[self.pair_j]
        self.forces = pairs.new_zeros(self.nlocal, 3).index_add(0, i, pairs).index_add(0, j, -pairs)


def kinds_of_a_right_call(wrapper, structures=CRYSTAL):
    """The right results are those of the stock model on the periodic cell, with no ghosts."""
    data = Data(structures[0])
    with cases.convolutions() as seen:
        wrapper.compute_forces(data)
    assert all(graph.num_senders == data.ntotal for _, graph in seen)
    right = cases.evaluate("sevennet", cases.stock("sevennet"), structures)
    cases.assert_same([data.energy, data.forces.float(), right[2]], right, structures)
    assert data.eatoms.sum() == pytest.approx(float(data.energy), abs=1e-5)
    return {kind for kind, _ in seen}


def test_it_is_accelerated_when_built_and_after_pickling(wrap):
    wrapper = wrap()
    assert gpuconv.accelerate(gpuconv.accelerate(wrapper), tabulate=True) is wrapper and wrapper.model is None
    loaded = pickle.loads(pickle.dumps(wrapper))
    assert kinds_of_a_right_call(loaded) == {"Tabulated"} and wrapper.model is None
    assert kinds_of_a_right_call(loaded, STRUCTURES["lone atom"])
    assert not kinds_of_a_right_call(gpuconv.restore(loaded))
    assert kinds_of_a_right_call(gpuconv.accelerate(loaded)) == {"Radial"}
    assert b"gpuconv" not in pickle.dumps(vars(gpuconv.restore(wrapper)) | {"model_path": None})


def test_refusals(wrap):
    with pytest.raises(ValueError, match="with use_flash=True; expected no other accelerator"):
        gpuconv.accelerate(wrap(use_flash=True))
    wrapper = gpuconv.accelerate(wrap())
    empty = torch.nn.Module()
    empty.set_is_batch_data = empty.delete_module_by_key = mock.Mock()
    with mock.patch.object(Checkpoint, "build_model", return_value=empty):
        for _ in range(2):
            with pytest.raises(ValueError, match="nothing to replace"):
                wrapper.compute_forces(Data(CRYSTAL[0]))

"""What cannot give right numbers stops the run, and says why. These run on one rank, in this process."""

import gc
import re
import weakref

import pytest

from gpuconv.lammps import attach
from gpuconv.lammps._pair import ATTACHED

from .systems import ELEMENTS, MACE, crystal, opened, potential


@pytest.fixture
def lmp():
    with opened() as lmp:
        crystal(lmp, "atom_style bond")
        yield lmp


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"lmp": "lmp"}, TypeError, "lmp has type str"),
        ({"potential_or_path": 3}, TypeError, "potential_or_path has type int"),
        ({"potential_or_path": "absent.safetensors"}, FileNotFoundError, "absent.safetensors"),
        ({"elements": ["Si", "O"]}, ValueError, "elements has 2 entries; expected 3"),
        ({"elements": "Si O H H"}, ValueError, "elements has 4 entries; expected 3"),
        ({"elements": {"Si", "O", "H"}}, TypeError, "elements is {"),
        ({"elements": "NULL Si Fe"}, ValueError, "elements[2] is 26 (Fe); expected an element that the model has"),
        ({"elements": ["Si", "O", "H\nquit"]}, ValueError, "elements[2] is 'H\\nquit'"),
        ({"elements": "NULL NULL NULL"}, ValueError, "elements has only NULL"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"overlay": "zbl 1 2\nquit"}, ValueError, "overlay is 'zbl 1 2\\nquit'"),
        ({"overlay": "zero 3.0"}, ValueError, "overlay has zero"),
        ({"options": {}}, TypeError, "options has type dict"),
    ],
)
def test_a_bad_argument_leaves_the_pair_style_as_it_was(lmp, given, error, message):
    lmp.command("pair_style lj/cut 3.0")
    with pytest.raises(error, match=re.escape(message)):
        attach(**{"lmp": lmp, "potential_or_path": potential(MACE), "elements": ELEMENTS} | given)
    assert lmp.extract_global("pair_style") == "lj/cut"


def test_a_lammps_that_is_not_ready(lmp):
    for units in ("lj", "si", "electron", "nano"):
        crystal(lmp, f"units {units}")
        with pytest.raises(ValueError, match=f"has units {units}; expected units metal or real"):
            attach(lmp, MACE, ELEMENTS)
    lmp.command("clear")
    with pytest.raises(ValueError, match="has no box yet"):
        attach(lmp, MACE, ELEMENTS)
    lmp.close()
    with pytest.raises(ValueError, match="lmp is closed"):
        attach(lmp, MACE, ELEMENTS)


STRESS = "compute each all stress/atom NULL\ncompute sum all reduce sum c_each[1]\nthermo_style custom step c_sum"
BONDED = """
write_data {folder}/data nocoeff
clear
units metal
atom_style bond
read_data {folder}/data extra/bond/types 1 extra/bond/per/atom 1 extra/special/per/atom 2
bond_style zero
bond_coeff *
create_bonds single/bond 1 1 5
"""


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("newton off on", "", "requires newton pair on"),
        ("", STRESS, "compute stress/atom"),
        ("", "pair_modify nofdotr", "pair_modify nofdotr"),
        ("", "run_style respa 2 2", "run_style respa"),
        (BONDED, "", "special_bonds has a weight of 0"),
        ("", "set atom 2*3 x 1 y 1 z 1", "atoms 2 and 3 are at one place"),
        ("", "pair_coeff * 3 none\npair_coeff * * mliap Si O H", "gives mliap and zero different atoms"),
        (
            "neigh_modify delay 5",
            "run 0\ncreate_atoms 1 single 0.5 0.5 0.5\nrun 1 pre no",
            "expected a run with pre yes",
        ),
        ("", "pair_style mliap unified EXISTS 0\npair_coeff * * Si O H", "expected attach, with overlay"),
    ],
)
def test_a_setting_that_is_refused(lmp, before, after, message, capfd, tmp_path):
    lmp.commands_string(before.format(folder=tmp_path))
    attach(lmp, potential(MACE), ELEMENTS)
    with pytest.raises(Exception, match="ERROR") as raised:
        lmp.commands_string(f"{after}\nrun 0")
    assert message in f"{raised.value}{capfd.readouterr().err}"


def test_atoms_need_ids(lmp, capfd):
    crystal(lmp, "atom_modify id no")
    attach(lmp, potential(MACE), ELEMENTS)
    with pytest.raises(Exception, match="ERROR"):
        lmp.command("run 0")
    assert "atom_modify id yes" in capfd.readouterr().err


def test_nothing_outlives_its_use():
    """ML-IAP itself never lets go of what it is given."""
    lmp, domains = opened(), []
    for _ in range(2):
        crystal(lmp)
        attach(lmp, potential(MACE), ELEMENTS)
        domains.append(weakref.ref(ATTACHED[lmp.lmp.value].domain))
    gc.collect()
    assert [domain() is None for domain in domains] == [True, False]
    del lmp
    gc.collect()
    assert domains[1]() is None


def test_ml_iap_gets_no_pairs(lmp):
    """Or it would allocate their product with the atoms."""
    attach(lmp, potential(MACE), ELEMENTS)
    pair, seen = ATTACHED[lmp.lmp.value], []
    pair.compute_gradients = lambda data: seen.append((data.nlistatoms, data.nneigh_max))
    lmp.command("run 0")
    assert seen == [(32, 0)]

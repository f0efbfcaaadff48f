"""The command line, and the benchmark behind it. No test depends on a time."""

import json

import numpy as np
import pytest

import gpuconv
from gpuconv import _check, _cli
from gpuconv._bench import case as cases
from gpuconv._bench import own, radial, structures
from gpuconv._bench.case import Case
from gpuconv._bench.studies import STUDIES
from gpuconv._bench.table import render
from gpuconv.interop import named_device


def run(capsys, *arguments):
    status = _cli.main(list(map(str, arguments)))
    return status, *capsys.readouterr()


def test_check(device):
    outcomes = list(_check.check(device))
    assert len(outcomes) == 11 and all(outcome.passed for outcome in outcomes), outcomes


def test_check_sees_one_slightly_wrong_path(capsys, monkeypatch):
    def wrong(*arguments, **options):
        dx, dy, dw = right(*arguments, **options)
        getattr(dw, "hidden", dw)[..., -1] *= 1.001
        return dx, dy, dw

    right = _check.conv_vjp
    monkeypatch.setattr(_check, "conv_vjp", wrong)
    status, output, _ = run(capsys, "check", "--device", "cpu")
    assert status == 1 and output.count("FAILED") == 11


def test_explain(capsys):
    status, output, _ = run(capsys, "explain", "--channelwise", "8x1o", "1o", "--target", "sm_90", "--source")
    assert status == 0 and "registers" in output and "// path 2: 8x1o x 1x1o -> 8x2e" in output


@pytest.mark.parametrize(("atoms", "cutoff"), [(8, 6.0), (216, 6.0), (48, 9.0)])
def test_the_built_in_crystal_has_vesins_neighbours(tmp_path, atoms, cutoff):
    import ase

    positions, box = structures.silicon_positions(atoms)
    ase.Atoms(f"Si{atoms}", positions, cell=box, pbc=True).write(tmp_path / "si@1.traj")

    def edges(found):
        rows = np.column_stack([found.receivers, found.senders, found.vectors])
        return rows[np.lexsort(rows.round(6).T[::-1])]

    theirs, ours = structures.read(tmp_path / "si@1.traj", cutoff), structures.silicon(atoms, cutoff)
    np.testing.assert_allclose(edges(ours), edges(theirs), rtol=0, atol=1e-12)


def test_molecules_and_slabs(tmp_path):
    import ase.build
    import ase.neighborlist

    for name, atoms in {
        "water.xyz": ase.build.molecule("H2O"),
        "slab.extxyz": ase.build.fcc111("Cu", (2, 2, 3)),
    }.items():
        atoms.write(tmp_path / name)
        assert len(structures.read(tmp_path / name, 4.0).senders) == len(
            ase.neighborlist.neighbor_list("i", atoms, 4.0)
        )


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
@pytest.mark.parametrize("name", ["copper.cif", "copper.extxyz", "POSCAR"])
def test_line_endings(tmp_path, name, ending):
    import ase.build

    ase.build.bulk("Cu", cubic=True).write(path := tmp_path / name)
    path.write_bytes(path.read_bytes().replace(b"\n", ending))
    assert len(structures.read(path, 3.0).senders) == 4 * 12


def test_bench_of_a_file_beside_e3nn(capsys, tmp_path):
    import ase.build

    ase.build.bulk("Cu", cubic=True).write(tmp_path / "copper.cif")
    options = "--problem nequip --cutoff 3 --seconds 0 --peers e3nn,openequivariance --json"
    status, output, _ = run(capsys, "bench", tmp_path / "copper.cif", *options.split())
    results = json.loads(output)
    found = results["problems"]["nequip"]
    ours, peer = found["contenders"]["gpuconv"], found["contenders"]["e3nn"]
    assert status == 0 and results["structure"]["edges"] == 4 * 12
    assert ours["error"] < 2e-6 and peer["error"] < 2e-6
    assert found["speedup"]["both"] == {"peer": "e3nn", "ratio": peer["both"] / ours["both"]}
    assert found["contenders"]["openequivariance"]["status"] in ("not installed", "needs CUDA")
    assert "the speed of the fastest peer, e3nn" in render(results)


def test_a_contender_that_fails_is_reported(capsys):
    status, output, _ = run(capsys, "bench", "--atoms", 8, "--peers", "none", "--seconds", 0, "--timeout", 0.01)
    assert status == 1 and "failed: took more than 0.01 s" in output


def test_measuring_on_each_device(device, monkeypatch):
    monkeypatch.setattr(own, "_MATRIX_SIZES", {"cpu": 32, "cuda": 32})
    small, larger = (Case("sevennet-0", structures.silicon(atoms, 2.6), "float32") for atoms in (8, 16))
    result = own.measure(small, device, 1, 0, larger)
    assert result["status"] == "ok" and result["scaling"]["atoms"] == 16
    assert set(result["floor"]["backward"]) == {"memory", "arithmetic"}
    monkeypatch.setattr(
        own, "conv", lambda *arguments, right=own.conv, **options: right(*arguments, **options) * 1.0001
    )
    assert own.measure(small, device, 1, 0)["status"] == "wrong"


def test_bench_through_the_frameworks(capsys):
    options = "--problem tetris --atoms 8 --cutoff 2.6 --seconds 0 --peers e3nn --frameworks --json"
    status, output, _ = run(capsys, "bench", *options.split())
    found = (results := json.loads(output))["problems"]["tetris"]["contenders"]
    assert status == 0 and all(found[name]["step"]["error"] < 2e-6 for name in ("e3nn", "gpuconv-torch", "gpuconv-jax"))
    assert (
        found["gpuconv-jax"]["step"]["speedup"]
        == found["e3nn"]["step"]["seconds"] / found["gpuconv-jax"]["step"]["seconds"]
    )
    assert "the time of plain arrays" in render(results)


@pytest.mark.parametrize("study", ["widths", "radial", "large", "fusion"])
def test_studies(study, monkeypatch):
    monkeypatch.setattr(radial, "_MEMORY_ATOMS", 16)
    monkeypatch.setattr(radial, "_LARGE_ATOMS", 16)
    monkeypatch.setattr(cases, "problem", lambda name: gpuconv.TensorProduct.channelwise("8x0e+8x1o", "0e+1o"))
    rows = STUDIES[study](Case("small", structures.silicon(8, 4.0), "float32"), named_device("cpu"), 1, 0)
    results = {"structure": {"name": "", "atoms": 8, "edges": 1, "cutoff": 4}, "device": "cuda", "dtype": "float32"}
    text = render(results | {"problems": {"small": {"studies": {study: {"status": "ok", "rows": rows}}}}})
    assert len(rows) >= 3 and all(label in text for label in rows)


def test_a_study_sees_a_wrong_result(monkeypatch):
    monkeypatch.setattr(radial, "Radial", lambda hidden, matrix: gpuconv.Radial(hidden, matrix * np.float32(1.001)))
    with pytest.raises(RuntimeError, match="Radial gives a wrong result"):
        radial.kinds(Case("nequip", structures.silicon(8, 4.0), "float32"), named_device("cpu"), 1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nowhere.xyz", "STRUCTURE is 'nowhere.xyz', which does not exist"),
        ("bench broken.xyz", "STRUCTURE is 'broken.xyz', which ASE cannot read"),
        ("bench flat.xyz", "STRUCTURE 'flat.xyz' has the cell [[3.0"),
        ("bench nanometres.xyz", "has 0.027 cubic angstroms for each atom"),
        ("bench broken.xyz --atoms 8", "expected none with --atoms"),
        ("bench --problem mace", "problem is 'mace'; expected one of 'mace-medium'"),
        ("bench --study weights", "--study is 'weights'"),
        ("bench --peers e4nn", "--peers is 'e4nn'"),
        ("bench --atoms 100", "atoms is 100; expected a multiple of 8"),
        ("bench --cutoff 0.5", "no edges within --cutoff 0.5"),
        ("bench --cutoff nan", "cutoff is nan"),
        ("bench --threads 0", "threads is 0"),
        ("explain --target gpu", "target is 'gpu'"),
        ("explain --target sm_11", "target is 'sm_11'; expected 'cpu' or one that NVRTC knows: sm_"),
    ],
)
def test_bad_input(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.xyz").write_text("2\n\nH 0 0 zero\n")
    for name, cell in {"flat": "3 0 0 3 0 0 0 0 3", "nanometres": ".3 0 0 0 .3 0 0 0 .3"}.items():
        (tmp_path / f"{name}.xyz").write_text(f'1\nLattice="{cell}" pbc="T T T"\nH 0 0 0\n')
    status, output, errors = run(capsys, *arguments.split())
    assert status == 2 and not output and message in errors

"""A Potential's neighbour list, against a search of every pair and image."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from gpuconv._graph import candidates as module
from gpuconv._graph import neighbours
from gpuconv._graph.candidates import candidates, close_pairs

from .test_neighbours import EYE, FLAGS, brute_force, grid, scattered

REACH = 1.51
ALL = np.ones((1, 3), bool)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["measured", "searched"])
def route(request, monkeypatch):
    """Each way to find edges, in pieces so small that there are many."""
    monkeypatch.setattr(module, "PIECE", 200)
    monkeypatch.setattr(neighbours, "PIECE", 200)
    if request.param == "searched":
        monkeypatch.setattr(module, "_MOST_WORK", 0)


def structure(random, periodic, atoms):
    """Unwrapped atoms, two of them at one place, in a small cell of a skewed basis; and their edges."""
    cell = (EYE + random.uniform(-0.3, 0.3, (3, 3))) * random.choice([0.9, 2, 5], (3, 1))
    positions = (random.random((atoms, 3)) + random.integers(-3, 4, (atoms, 3)) * periodic) @ cell
    positions[2:3] = positions[:1]
    positions += random.choice([0, 0, 1e4, 1e7])
    skew = np.eye(3)
    for _ in range(random.integers(3) if periodic.sum() > 1 else 0):
        row, other = random.choice(np.flatnonzero(periodic), 2, replace=False)
        skew[row] += random.integers(-2, 3) * skew[other]
    back = np.linalg.inv(skew).round()
    edges = brute_force(positions, 1.001 * REACH, cell, periodic)
    given = skew @ cell
    given[~periodic] *= random.choice([0, 1, 1e30])
    return positions, given, {(*key[:2], *(key[2:] @ back)): vector for key, vector in edges.items()}


def assert_right(positions, cells, periodic, batch, right):
    """`right` has the edges that must be there, and the slightly longer ones that may."""
    found = candidates(positions, REACH, cells, periodic, batch)
    assert [array.dtype for array in found] == [np.int32, np.int32, np.float32]
    assert found.offsets[0] == 0 and not np.signbit(found.shifts[found.shifts == 0]).any()
    receivers = np.arange(len(positions)).repeat(np.diff(found.offsets))
    keys = list(map(tuple, np.column_stack([receivers, found.senders, found.shifts]).tolist()))
    lengths = dict(zip(right, np.linalg.norm(np.reshape(list(right.values()), (-1, 3)), axis=1), strict=True))
    assert keys == sorted(set(keys))
    assert {key for key in right if lengths[key] < REACH} <= set(keys) <= set(right)
    close = close_pairs(found, positions, cells, batch, 0.95)
    assert close.tolist() == [edge for edge, key in enumerate(keys) if lengths[key] < 0.95]


@pytest.mark.parametrize("periodic", np.array(FLAGS))
def test_small_skewed_cells(route, periodic):
    random = np.random.default_rng(periodic.tolist())
    for atoms in (0, 1, 2, 3, 5, 9):
        positions, cell, right = structure(random, periodic, atoms)
        assert_right(positions, cell[None], periodic[None], None, right)


@pytest.mark.parametrize("seed", range(16))
def test_clusters_in_vast_cells(route, seed):
    random, periodic = np.random.default_rng(seed), np.array(FLAGS[seed % 8])
    positions, cell = scattered(random, periodic)
    # Some are 1e10 cells out, which is refused.
    positions -= np.round(positions @ np.linalg.inv(cell), -1) @ cell
    right = brute_force(positions, 1.001 * REACH, cell, periodic)
    assert_right(positions, cell[None], periodic[None], None, right)


@pytest.mark.parametrize("most_work", [0, 200, 1 << 18])
def test_a_shuffled_batch_with_empty_structures(monkeypatch, most_work):
    monkeypatch.setattr(module, "_MOST_WORK", most_work)
    monkeypatch.setattr(module, "PIECE", 50)
    random = np.random.default_rng(most_work)
    sizes, periodic = [0, *random.choice([0, 1, 3, 4], 60), 0], random.random((62, 3)) < 0.3
    batch = random.permutation(np.arange(62, dtype=np.int32).repeat(sizes))
    positions, cells, right = np.zeros((len(batch), 3)), np.zeros((62, 3, 3)), {}
    for number, size in enumerate(sizes):
        atoms = np.flatnonzero(batch == number)
        positions[atoms], cells[number], edges = structure(random, periodic[number], size)
        right |= {(atoms[r], atoms[s], *shift): vector for (r, s, *shift), vector in edges.items()}
    assert_right(positions, cells, periodic, batch, right)
    assert_right(positions[:0], cells, periodic, batch[:0], {})


def test_a_search_in_slabs(monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST_BINS", 100)
    cell = np.array([[24, 0, 0], [7, 21, 0], [0, 0.4, 3.6]])
    positions = np.random.default_rng(0).random((200, 3)) @ cell
    assert_right(positions, cell[None], ALL, None, brute_force(positions, 1.001 * REACH, cell, ALL[0]))


def test_a_crystal_takes_few_bytes_an_edge():
    positions, cells = grid(20, 20, 20), 12 * EYE[None]
    tracemalloc.start()
    try:
        edges = len(candidates(positions, 1.4, cells, ALL, None).senders)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert edges == 8000 * (6 + 12 + 8 + 6 + 24) and peak < 32 * edges


def test_small_structures_need_no_search(monkeypatch):
    monkeypatch.setattr(module, "_searched", None)
    positions, batch = np.tile(grid(2, 2, 2), (100, 1)), np.arange(100).repeat(8)
    found = candidates(positions, 0.7, np.tile(1.2 * EYE, (100, 1, 1)), np.tile([[True], [False]], (50, 3)), batch)
    assert np.diff(found.offsets).tolist() == ([6] * 8 + [3] * 8) * 50


def test_a_search_does_not_import_torch():
    script = """
import sys, numpy as np, gpuconv
assert gpuconv.Graph.from_positions(np.eye(3), cutoff=2)[0].num_edges == 6
assert not {"torch", "cupy", "ase", "vesin"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    ("positions", "cell", "message"),
    [
        (np.nan * EYE, EYE, "positions holds NaN"),
        (EYE, np.full((3, 3), np.inf), "cell holds NaN or infinity"),
        (EYE, 0 * EYE, "cell is .* expected independent vectors"),
        (EYE[:0], np.ones((3, 3)), "cell is .* expected independent vectors"),
        (EYE, 1e-3 * EYE, "cutoff 1.51 gives too many edges in this cell"),
        (EYE, 1e-200 * EYE, "cutoff 1.51 gives too many edges in this cell"),
        (grid(40, 40, 40) / 100, 9 * EYE, r"cutoff 1.51 gives some 4.1e\+09 edges"),
        (1e20 * EYE, EYE, r"positions holds 1.0e\+20"),
        (np.array([[0, 0, 0], [2.0**26, 0, 0]]), 4 * EYE, "positions and cell give a shift of 16777216 cells"),
        (EYE[:1], np.array([[1, 0, 0], [2.0**25, 1, 0], [0, 0, 1]]), "positions and cell give a shift of 3355443"),
    ],
)
def test_refusals(positions, cell, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        candidates(positions, REACH, cell[None], ALL, None)
    with pytest.raises(ValueError, match=f"^in structure 1, {message}"):
        batch = np.array([0] + [1] * len(positions))
        candidates(np.vstack([EYE[0], positions]), REACH, np.array([EYE, cell]), ALL.repeat(2, 0), batch)


def test_the_largest_shift_is_exact():
    found = candidates(np.array([[0, 0, 0], [2.0**26 - 4, 0, 0]]), REACH, 4 * EYE[None], ALL, None)
    assert found.shifts.tolist() == [[1 - 2**24, 0, 0], [2**24 - 1, 0, 0]]


def test_a_batch_has_limits_too(route, monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_COUNT", 11)
    arguments = np.vstack([EYE, EYE]), REACH, np.zeros((2, 3, 3)), np.zeros((2, 3), bool)
    with pytest.raises(ValueError, match="the atoms have 12 edges or more; expected at most 11"):
        candidates(*arguments, np.arange(2).repeat(3))
    with pytest.raises(IndexError, match=r"batch\[4\] is 2; expected 0 <= structure < 2"):
        candidates(*arguments, np.arange(3).repeat(2))

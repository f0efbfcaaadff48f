"""Graph.from_positions in empty space and in bad cells, against a search of every pair and image."""

from itertools import product

import numpy as np
import pytest
import torch
import vesin

from gpuconv import Graph
from gpuconv._graph import neighbours

EYE = np.eye(3)
FLAGS = list(product([False, True], repeat=3))


def brute_force(positions, cutoff, cell, periodic):
    """{(receiver, sender, *shift): vector}, for a cell with independent vectors that is not very skewed."""
    inverse, lengths = np.zeros((3, 3)), np.linalg.norm(cell[periodic], axis=1)
    inverse[:, periodic] = np.linalg.pinv(cell[periodic] / lengths[:, None]) / lengths
    spans = np.floor(cutoff * np.linalg.norm(inverse, axis=0) + 0.6).astype(int)
    apart = positions[None] - positions[:, None]
    images = np.array(list(product(*(range(-span, span + 1) for span in spans))))
    shifts = images - (apart @ inverse).round()[:, :, None]
    vectors = apart[:, :, None] + shifts @ cell
    near = np.argwhere(np.linalg.norm(vectors, axis=-1) < cutoff)
    return {(r, s, *shifts[r, s, n]): vectors[r, s, n] for r, s, n in near if r != s or shifts[r, s, n].any()}


def assert_edges(edges, right, atol=1e-12):
    keys = [(r, s, *shift) for r, s, shift in zip(edges.receivers, edges.senders, edges.shifts, strict=True)]
    assert keys == sorted(right, key=lambda key: (*key[:2], *key[:1:-1]))
    np.testing.assert_allclose(edges.vectors, np.reshape([right[key] for key in keys], (-1, 3)), rtol=0, atol=atol)


def scattered(random, periodic):
    """Clusters and lone atoms, some at a corner of the cell, in and out of a cell with short and huge vectors.

    All numbers are multiples of 1 / 64, so that sums are exact.
    """
    lengths = random.choice([0.7, 3, 12, 40, 1e4, 1e7], 3)
    cell = (EYE + random.uniform(-0.3, 0.3, (3, 3))) * lengths[:, None]
    cell = (cell @ np.linalg.qr(random.normal(size=(3, 3)))[0] * 64).round() / 64
    count = random.integers(1, 30)
    centres = (random.random((count, 3)) * (random.random((count, 3)) < 0.7)) @ cell
    positions = centres[random.integers(count, size=40)] + random.normal(0, 0.7, (40, 3))
    outside = random.integers(-1, 2, (40, 3)) * periodic * random.choice([0, 1, 10**10]) // lengths.clip(min=1e3) * 1e3
    return (positions * 64).round() / 64 + outside @ cell, cell


@pytest.mark.parametrize("seed", range(48))
def test_scattered_atoms_in_any_basis_of_the_lattice(seed):
    random, periodic = np.random.default_rng(seed), np.array(FLAGS[seed % 8])
    positions, cell = scattered(random, periodic)
    skew = np.eye(3, dtype=int)
    for _ in range(seed // 8 if periodic.sum() > 1 else 0):
        row, other = random.choice(np.flatnonzero(periodic), 2, replace=False)
        skew[row] += random.integers(-4, 5) * skew[other]
    given = skew @ cell
    given[~periodic] = [0 * cell[0], cell[0], 1e30 * cell[1]][seed % 3]
    edges = Graph.from_positions(positions, cutoff=1.51, cell=given, periodic=periodic)[1]
    back = np.linalg.inv(skew).round()
    right = brute_force(positions, 1.51, cell, periodic)
    assert_edges(edges, {(*key[:2], *(key[2:] @ back)): vector for key, vector in right.items()})


@pytest.mark.parametrize("periodic", FLAGS)
def test_a_search_in_pieces(monkeypatch, periodic):
    monkeypatch.setattr(neighbours, "_MOST_BINS", 150)
    cell = np.array([[16, 0, 0], [5, 14, 0], [0, 0.3, 1.2]])
    positions = np.random.default_rng(0).random((200, 3)) @ cell
    edges = Graph.from_positions(positions, cutoff=1, cell=cell, periodic=periodic)[1]
    assert_edges(edges, brute_force(positions, 1, cell, list(periodic)))


def grid(*shape):
    return 0.6 * np.indices(shape).reshape(3, -1).T


RANDOM = np.random.default_rng(0)
TURN, GAS = np.linalg.qr(RANDOM.normal(size=(3, 3)))[0], RANDOM.random((200, 3))


@pytest.mark.parametrize(
    ("positions", "cell"),
    [
        pytest.param(np.vstack([grid(12, 12, 12), 1e30 * GAS[:3]]), None, id="far atoms"),
        pytest.param(np.vstack([grid(12, 12, 12), 1e4 * GAS]), 1e4 * EYE, id="a drop in its vapour"),
        pytest.param((grid(3, 3, 3) + 1e5 * GAS[:50, None]).reshape(-1, 3), None, id="clusters"),
        pytest.param((grid(12, 12, 12) - 3) % 1e6, 1e6 * EYE, id="across a corner"),
        pytest.param(grid(12, 12, 12) - 3, 1e25 * EYE, id="a vast cell"),
        pytest.param(grid(12, 12, 12), np.diag([7.2, 7.2, 1e7]), id="a slab"),
        pytest.param(grid(40, 40, 1) @ TURN, None, id="a tilted sheet"),
        pytest.param(np.vstack([grid(1, 1, 2000), 1e3 * GAS]), np.diag([1e3, 1e3, 1200]), id="a wire in a gas"),
        pytest.param(grid(12, 12, 12), 7.2 * np.array([[1, 0, 0], [999, 1, 0], [0, -999, 1]]), id="skewed"),
    ],
)
def test_vesin_gets_little_more_work_than_there_are_atoms_and_edges(monkeypatch, positions, cell):
    compute, work = vesin.NeighborList.compute, []

    def counted(self, points, box, periodic, *rest):
        assert periodic is True
        inverse = np.linalg.inv(box)
        heights = 1 / np.linalg.norm(inverse, axis=0) / self.cutoff
        bins = np.floor(heights).clip(min=1)
        assert bins.prod() <= 100_000 and heights.min() > 0.5
        crowds = np.unique(np.floor(points @ inverse % 1 * bins), axis=0, return_counts=True)[1]
        work.append(bins.prod() + np.square(crowds).sum())
        return compute(self, points, box, periodic, *rest)

    monkeypatch.setattr(vesin.NeighborList, "compute", counted)
    graph = Graph.from_positions(positions, cutoff=1, cell=cell)[0]
    assert 0 < sum(work) < 2 * (graph.num_nodes + graph.num_edges)


def test_a_thin_cell_gets_its_answer():
    cell = np.array([[3, 0, 0], [3, 1e-3, 0], [0, 0, 3]])
    edges = Graph.from_positions(np.zeros((1, 3)), cutoff=3.4999, cell=cell)[1]
    right = brute_force(np.zeros((1, 3)), 3.4999, np.diag([3, 1e-3, 3]), [True] * 3)
    assert_edges(edges, {(r, s, a - b, b, c): vector for (r, s, a, b, c), vector in right.items()})


def test_a_long_slanted_axis():
    cell = np.array([[1, 0, 0], [0, 1, 0], [2.0**36, 0, 2.0**38]])
    positions = np.array([[0, 0, 0], [0.25, 0, 0.5]]) + 0.25 * cell[2]
    edges = Graph.from_positions(positions, cutoff=1.2, cell=cell)[1]
    assert_edges(edges, brute_force(positions - positions[0], 1.2, EYE, [True, True, False]))


@pytest.mark.parametrize("unit", [2.0**-40, 1, 2.0**40])
def test_units_do_not_matter_and_the_cutoff_itself_is_outside(unit):
    for cutoff, count in ((3, 0), (np.nextafter(3, 4), 6)):
        assert Graph.from_positions(np.ones((1, 3)), cutoff=cutoff * unit, cell=3 * unit * EYE)[0].num_edges == count


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_float32_vectors_are_rounded_once(library):
    cell = np.float32([[2.1, 0, 0], [2100.3, 2.3, 0], [0, 2300.1, 2.7]])
    positions = np.float32([[0.1, 0.2, 0.3], [1001.3, 1.1, 0.9]])
    edges = Graph.from_positions(library(positions), cutoff=3, cell=library(cell))[1]
    senders, receivers, shifts, vectors = map(np.asarray, edges)
    right = np.float64(positions[senders]) - positions[receivers] + np.float64(shifts) @ cell
    assert len(right) > 20 and vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, right, rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("positions", "cutoff", "cell", "message"),
    [
        (EYE, 3.5, [[3, 0, 0], [3, 1e-9, 0], [0, 0, 3]], "it spans 6.3e.10 images, whose planes are 1.0e-09 apart"),
        (EYE, 3.5, [[3, 0, 0], [3, 1e-6, 0], [0, 0, 3]], "it spans 6.3e.07 images"),
        (EYE, 3.5, [[3, 0, 0], [0, 3, 0], [3, 3, 0]], "expected independent vectors"),
        (EYE, 3.5, [[3, 0, 0], [0, 3, 0], [0, 0, 0]], "expected independent vectors"),
        (EYE, 3.5, 1e-200 * EYE, "it spans inf images"),
        (EYE, 1e30, EYE, "it spans 8.0e.90 images"),
        (grid(40, 40, 40), 100, None, r"gives some 4.1e\+09 edges; expected at most"),
        (grid(10, 10, 10), 120, 6 * EYE, r"gives some 3.\de\+10 edges in this cell"),
        (1e20 * EYE, 1, 3 * EYE, r"positions holds 1.0e\+20; expected at most 1e\+13 cutoffs"),
        (np.float32([[0, 0, 0], [2**25, 0, 0]]), 1, EYE, "a shift of 33554432 cells; expected at most 16777216"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_refusals(positions, cutoff, cell, message):
    with pytest.raises(ValueError, match=message):
        Graph.from_positions(positions, cutoff=cutoff, cell=cell)

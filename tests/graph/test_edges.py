"""Graphs from other libraries' forms and from positions, against dense sums and a search of every image."""

import importlib
from itertools import product

import numpy as np
import pytest
import torch

import gpuconv
from gpuconv import Graph
from gpuconv.interop import named_device
from gpuconv.interop.cupy import cuda_device

SUM = gpuconv.TensorProduct("0e", "0e", "0e", [(0, 0, 0, "uvu", False)])


def test_edge_index(device):
    index, x = device.from_host(np.array([[0, 0, 2], [1, 2, 1]])), device.from_host(np.array([[1.0], [10], [100]]))
    for flow, right in (("source_to_target", [0, 101, 1]), ("target_to_source", [110, 0, 10])):
        graph = Graph.from_edge_index(index, num_nodes=3, flow=flow)
        assert (
            device.to_host(gpuconv.conv(SUM, x, device.from_host(np.ones((3, 1))), None, graph))[:, 0].tolist() == right
        )


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_matrix", "dok_array"])
def test_a_sparse_matrix_multiplies_as_it_does_itself(kind):
    random = np.random.default_rng(0)
    dense, x = random.random((5, 8)) * (random.random((5, 8)) < 0.4), random.random((8, 1))
    matrix = getattr(importlib.import_module("scipy.sparse"), kind)(dense)
    np.testing.assert_allclose(
        gpuconv.conv(SUM, x, matrix.tocoo().data[:, None], None, Graph.from_sparse(matrix)), dense @ x
    )


CELL = np.array([[2.0, 0, 0], [0.9, 2.2, 0], [0.3, -0.5, 3.1]])


@pytest.mark.parametrize("periodic", [True, False, (True, False, True), (False, True, False)])
@pytest.mark.parametrize("atoms", [0, 1, 4])
@pytest.mark.parametrize("emulated", [False, True])
def test_positions(emulator, emulated, atoms, periodic):
    device = cuda_device(emulator, 0) if emulated else named_device("cpu")
    positions, flags = np.random.default_rng(0).uniform(-2, 4, (atoms, 3)), np.broadcast_to(periodic, 3)
    cell = CELL * flags[:, None]
    graph, edges = Graph.from_positions(device.from_host(positions), cutoff=3.3, cell=cell, periodic=periodic)
    images = list(product(*(range(-7, 8) if flag else [0] for flag in flags)))
    apart = positions[None, :, None] + (images @ cell)[None, None] - positions[:, None, None]
    lengths = np.linalg.norm(apart, axis=-1)
    right = {(r, s, *images[n]): apart[r, s, n] for r, s, n in np.argwhere((lengths > 0) & (lengths < 3.3))}
    senders, receivers, shifts, vectors = map(device.to_host, edges)
    keys = [(r, s, *shift) for r, s, shift in zip(receivers, senders, shifts, strict=True)]
    assert sorted(keys) == sorted(right) and (graph.num_nodes, graph.num_edges) == (atoms, len(right))
    np.testing.assert_allclose(vectors, np.reshape([right[key] for key in keys], (-1, 3)), rtol=0, atol=1e-13)


def test_vectors_have_gradients():
    leaves = torch.tensor([[0.1, 0.2, 0.3], [1.0, 1.3, 0.9]], dtype=float), torch.tensor(CELL)
    assert torch.autograd.gradcheck(
        lambda positions, cell: Graph.from_positions(positions, cutoff=2.1, cell=cell)[1].vectors,
        [leaf.requires_grad_() for leaf in leaves],
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: Graph.from_edge_index(np.zeros((5, 2), int), num_nodes=1),
            ValueError,
            r"edge_index has shape \(5, 2\)",
        ),
        (lambda: Graph.from_edge_index([[0], [0]], num_nodes=1), TypeError, "edge_index has type list"),
        (lambda: Graph.from_edge_index(np.zeros((2, 1), int), num_nodes=1, flow="up"), ValueError, "flow is 'up'"),
        (lambda: Graph.from_sparse(np.eye(2)), TypeError, "matrix has type numpy.ndarray; expected a SciPy"),
        (lambda: Graph.from_positions(np.ones((3, 2)), cutoff=1), ValueError, r"positions has shape \(3, 2\)"),
        (lambda: Graph.from_positions(np.full((1, 3), np.nan), cutoff=1), ValueError, "positions holds NaN"),
        (lambda: Graph.from_positions(np.eye(3), cutoff=-1), ValueError, "cutoff is -1.0"),
        (lambda: Graph.from_positions(np.eye(3), cutoff=1, cell=[1, 2, 3]), ValueError, r"cell has shape \(3,\)"),
        (lambda: Graph.from_positions(np.eye(3), cutoff=1, periodic=True), ValueError, "expected independent vectors"),
        (lambda: Graph.from_positions(np.eye(3), cutoff=1, periodic=[True]), ValueError, "one flag or three"),
        (lambda: Graph.from_positions(np.eye(3), cutoff=5, cell=1e-3 * CELL), ValueError, "edges in this cell"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()

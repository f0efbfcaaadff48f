"""What an earlier version saved still opens. Add a fixture for each new format, and never rewrite one."""

import pickle
from pathlib import Path

import pytest
import torch

import gpuconv.nn

from ...nn.test_modules import TABLE, inputs, reference
from .cases import Case, assert_close, in_a_fresh_process, plain
from .potential import Potential, forces, structure

STORED = Path(__file__).with_name("stored")


def test_an_exported_program_gives_forces_in_a_fresh_process(tmp_path):
    given, model = structure(8, 21), Potential(reference=True)
    torch.save(given, tmp_path / "given.pt")
    code = """
import sys, torch, gpuconv.nn
positions, *indices = torch.load(sys.argv[2])
energy = torch.export.load(sys.argv[1]).module()(positions.requires_grad_(), *indices)
torch.save((energy, -torch.autograd.grad(energy, positions)[0]), sys.argv[3])
"""
    in_a_fresh_process(code, STORED / "potential-v1.pt2", tmp_path / "given.pt", tmp_path / "results.pt")
    assert_close(torch.load(tmp_path / "results.pt"), (model(*given), forces(model, *given)))


def test_modules_of_format_1():
    product, conv = pickle.loads((STORED / "modules-1.pickle").read_bytes())
    case, theirs = Case(), reference(path_normalization="path")
    theirs.state_dict()[TABLE].neg_()
    theirs.state_dict()["weight"].copy_(torch.arange(1, 10))
    assert_close(product(*inputs(product)), theirs(*inputs(product)))
    assert_close(conv(*case.inputs, case.graph), case.theirs(*case.inputs))
    assert conv.options.threads == 2


def test_a_graph_of_format_2():
    graph, case = pickle.loads((STORED / "graph-2.pickle").read_bytes()), Case(nodes=3, edges=4, senders=5)
    kept, receivers, senders = torch.tensor([[0, 1, 3], [1, 1, 0], [4, 0, 2]])
    expected = plain(case.x, case.y[kept], case.w[kept], receivers, senders, 3)
    assert_close(gpuconv.conv(case.tp, *case.inputs, graph), expected)


@pytest.mark.parametrize("edges", [0, 9])
def test_a_graph_loads_with_weights_only(edges, tmp_path):
    case = Case(edges=edges)
    expected = case.theirs(*case.inputs) if edges else torch.zeros_like(case.dz)
    torch.save(case.graph, tmp_path / "graph.pt")
    assert_close(gpuconv.conv(case.tp, *case.inputs, torch.load(tmp_path / "graph.pt", weights_only=True)), expected)


@pytest.mark.parametrize("kind", [gpuconv.nn.TensorProduct, gpuconv.nn.TensorProductConv])
def test_a_later_format_is_refused(kind):
    with pytest.raises(ValueError, match="has format 99; expected 1: upgrade gpuconv"):
        kind.__new__(kind).__setstate__({"_format": 99})

"""What holds for every family, against the model that was never accelerated."""

import copy
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.calculators.mixing import SumCalculator

import gpuconv

from . import cases
from .cases import STRUCTURES, accelerated, assert_agree, assert_same, evaluate, stock

CRYSTAL = STRUCTURES["crystal"]


@pytest.mark.parametrize("tabulate", [False, True])
def test_energies_forces_and_stress(family, tabulate):
    model = accelerated(family, tabulate=tabulate)
    for structures in STRUCTURES.values():
        assert_agree(family, model, stock(family), structures)
    assert cases.kinds(family, model) == {"Tabulated" if tabulate else "Radial"}


@pytest.mark.parametrize("tabulate", [False, True])
def test_parameter_gradients(family, tabulate):
    model = accelerated(family, torch.float64, tabulate)
    for name in ("crystal", "lone atom"):
        cases.assert_same_gradients(family, model, stock(family, torch.float64), 1e-9, STRUCTURES[name])


def test_a_trace_needs_restore(family):
    model = accelerated(family)
    data = {key: value for key, value in dict(cases.batch(family, model, CRYSTAL)).items() if torch.is_tensor(value)}
    with pytest.raises(RuntimeError, match=r"call gpuconv.restore\(model\) first"):
        torch.jit.trace(model, (data,), strict=False)


def test_double_after_a_first_call(family):
    model = accelerated(family)
    evaluate(family, model, CRYSTAL)
    cases.doubled(model.to("cpu"))
    reference = cases.doubled(cases.model_of(cases.build(family)))
    cases.assert_same_gradients(family, model, reference, 1e-6)


def test_a_calculator_and_what_is_logged(family, caplog):
    calculator, atoms = cases.build(family), CRYSTAL[0].copy()
    model = cases.model_of(calculator)
    keys, parameters = list(model.state_dict()), list(model.parameters())
    atoms.calc = calculator
    before = atoms.get_forces()
    with caplog.at_level(logging.INFO, "gpuconv"):
        total = SumCalculator([calculator])
        assert gpuconv.accelerate(total, tabulate=True) is total
    calculator.reset()
    with cases.convolutions() as seen:
        np.testing.assert_allclose(atoms.get_forces(), before, rtol=0, atol=1e-4 * min(1, abs(before).max()))
    assert list(model.state_dict()) == keys
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert caplog.text.count("with a fused convolution") == caplog.text.count("in slopes") == len(seen) > 1
    assert "a linear map for each species" in caplog.text
    assert not [record for record in caplog.records if record.name == "gpuconv" and record.levelno > logging.INFO]


def test_twice_is_harmless_and_the_last_call_decides(family):
    model = accelerated(family, tabulate=True)
    before, classes = evaluate(family, model, CRYSTAL), [type(module) for module in model.modules()]
    assert gpuconv.accelerate(model, tabulate=True) is model
    assert [type(module) for module in model.modules()] == classes
    assert all(map(torch.equal, evaluate(family, model, CRYSTAL), before))
    assert cases.kinds(family, gpuconv.accelerate(model)) == {"Radial"}


def test_training_then_restoring(family):
    model = accelerated(family)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(4):
        optimiser.zero_grad()
        losses.append(cases.loss(family, model))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0]
    with cases.stock_with(family, model.state_dict()) as reference:
        assert_agree(family, model, reference)
        assert gpuconv.restore(gpuconv.restore(model)) is model
        theirs = dict(reference.named_modules())
        for name, module in model.named_modules():
            assert type(module).__module__ == type(theirs[name]).__module__
            assert not [key for key in vars(module) if "gpuconv" in key or key == "conv_fusion"]
            assert not module._load_state_dict_post_hooks
        assert not cases.kinds(family, model)
        assert_agree(family, model, reference)


@pytest.mark.parametrize("tabulate", [False, True])
def test_a_checkpoint_with_other_signs(family, tabulate):
    state = copy.deepcopy(stock(family).state_dict())
    flipped = [key for key in state if key.endswith(("_w3j_1_2_2", "_w3j_1_2_1"))]
    for key in flipped:
        state[key] *= -1
    model = accelerated(family, tabulate=tabulate)
    before = evaluate(family, model, CRYSTAL)
    model.load_state_dict(state)
    with cases.stock_with(family, state) as reference:
        right = evaluate(family, reference, CRYSTAL)
    assert_same(evaluate(family, model, CRYSTAL), right, CRYSTAL)
    assert_same(evaluate(family, gpuconv.accelerate(gpuconv.restore(model)), CRYSTAL), right, CRYSTAL)
    with pytest.raises(AssertionError):
        assert_same(before, right, CRYSTAL)


def test_one_graph_for_each_call(family):
    model = accelerated(family)
    data = cases.batch(family, model, CRYSTAL)
    with cases.convolutions() as seen:
        cases.call(family, model, data)
        # Through NumPy, the edit leaves the tensor's version as it was.
        edges = data["edge_index"].numpy()
        edges[:] = edges[::-1, ::-1].copy()
        found = cases.call(family, model, data)
    layers = len(seen) // 2
    assert layers > 1 and [graph for _, graph in seen] == [seen[0][1]] * layers + [seen[-1][1]] * layers
    assert_same(found, cases.call(family, stock(family), data), CRYSTAL)


def test_threads_share_a_model(family):
    model, jobs = accelerated(family, tabulate=True), list(STRUCTURES.values()) * 3
    batches = [cases.batch(family, model, structures) for structures in jobs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: cases.call(family, model, data), batches))
    for found, structures in zip(results, jobs, strict=True):
        assert_same(found, evaluate(family, stock(family), structures), structures)


def test_saved_whole_and_loaded_in_a_fresh_process(family, tmp_path):
    torch.save(accelerated(family, tabulate=True), tmp_path / "model")
    code = (
        f"import {'mace, ' * (family == 'mace')}sys, torch; model = torch.load(sys.argv[1], weights_only=False);"
        f"from tests.models import cases; assert cases.kinds({family!r}, model) == {{'Tabulated'}};"
        f"torch.save(cases.evaluate({family!r}, model, cases.STRUCTURES['crystal']), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model"], cwd=Path(__file__).parents[2], check=True)
    assert_same(torch.load(tmp_path / "model"), evaluate(family, stock(family), CRYSTAL), CRYSTAL)

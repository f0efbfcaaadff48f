"""A table is used only where it is right."""

import logging

import pytest
import torch

import gpuconv

from . import cases
from .cases import STRUCTURES, accelerated, assert_agree, kinds, networks, stock


def step(family, model):
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    cases.loss(family, model).backward()
    optimiser.step()


def edit_data(family, model):
    cases.radial_weights(model)[-1].data.mul_(1.5)


def edit_the_basis(family, model):
    (basis,) = [value for key, value in model.state_dict().items() if key.endswith(("coeffs", "bessel_weights"))]
    basis.numpy()[...] *= 1.05


def load(family, model):
    first = cases.radial_weights(model)[0]
    model.load_state_dict({key: -v if v is first else v for key, v in model.state_dict(keep_vars=True).items()})


@pytest.mark.parametrize("change", [step, edit_data, edit_the_basis, load])
def test_changed_weights_are_tabulated_again(family, change, caplog):
    model = accelerated(family, tabulate=True)
    assert kinds(family, model) == {"Tabulated"}
    change(family, model)
    with caplog.at_level(logging.INFO, "gpuconv"), cases.stock_with(family, model.state_dict()) as reference:
        assert_agree(family, model, reference)
        assert "again, as its weights changed" in caplog.text
        caplog.clear()
        assert kinds(family, model) == {"Tabulated"} and "tabulated" not in caplog.text


def test_training_is_exact_and_says_so_once(family, caplog):
    model = accelerated(family, tabulate=True)
    assert kinds(family, model, training=True) == {"Radial"}
    assert "without its table, while it is being trained" in caplog.text
    caplog.clear()
    assert kinds(family, model, training=True) == {"Radial"} and "table" not in caplog.text


def test_frozen_radial_networks_keep_their_tables_in_training(family):
    model, reference = accelerated(family, tabulate=True), gpuconv.restore(accelerated(family))
    for one in (model, reference):
        basis = [value for name, value in one.named_parameters() if name.endswith(("coeffs", "bessel_weights"))]
        for weight in cases.radial_weights(one) + basis:
            weight.requires_grad_(False)
    assert kinds(family, model, training=True) == {"Tabulated"}
    cases.assert_same_gradients(family, model, reference, 1e-4)


def test_a_gradient_that_a_table_lacks_is_refused(family):
    model = accelerated(family, tabulate=True).eval()
    data = cases.batch(family, model, STRUCTURES["crystal"])
    if family == "mace":
        energy = model(data, compute_force=False)["energy"]
    elif family == "nequip":
        energy = model.model.func(data)["total_energy"]
    else:
        model.delete_module_by_key("force_output")
        energy = model(data)["inferred_total_energy"]
    with pytest.raises(RuntimeError, match=r"a derivative by the weights of .* this call used its table"):
        energy.sum().backward()


def test_atoms_nearer_than_the_table(family, caplog):
    model = accelerated(family, tabulate=True)
    for length, kind in ((0.2, "Radial"), (0.41, "Tabulated"), (cases.CUTOFF - 0.5, "Tabulated")):
        assert_agree(family, model, stock(family), cases.dimer(length))
        assert kinds(family, model, cases.dimer(length)) == {kind}
    assert "while two atoms are nearer than 0.4" in caplog.text


def test_edges_longer_than_the_cutoff(family):
    """A neighbour list with a skin has them, and SevenNet's envelope is not zero there."""
    model, structures = accelerated(family, tabulate=True), STRUCTURES["crystal"]
    data = cases.batch(family, model, structures)
    for key in {"sevennet": ["edge_vec"], "nequip": ["pos", "cell"], "mace": ["positions", "cell", "shifts"]}[family]:
        data[key] = 1.15 * data[key]
    with cases.convolutions() as seen:
        cases.assert_same(cases.call(family, model, data), cases.call(family, stock(family), data), structures)
    assert {kind for kind, _ in seen} == {"Radial" if family == "sevennet" else "Tabulated"}


def test_weights_that_cannot_be_tabulated(family, caplog):
    model = accelerated(family, tabulate=True)
    cases.radial_weights(model)[0].data[0, 0] = torch.nan
    for _ in range(2):
        assert cases.evaluate(family, model, STRUCTURES["crystal"])[0].isnan().all()
    assert caplog.text.count("exact: function is not finite") == 1


@pytest.mark.parametrize("inner", [False, True])
def test_a_hook_is_obeyed_for_as_long_as_it_is_there(family, inner):
    model, reference = accelerated(family, tabulate=True), gpuconv.restore(accelerated(family))
    hooked = [list(networks(one)[0].modules())[-1 if inner else 0] for one in (model, reference)]
    handles = [module.register_forward_hook(lambda module, inputs, result: result.mul(3)) for module in hooked]
    for _ in range(2):
        assert_agree(family, gpuconv.accelerate(model, tabulate=True), reference)
        for handle in handles:
            handle.remove()
    assert kinds(family, model) == {"Tabulated"}


def test_an_embedding_that_is_edited_in_place(family):
    def halve(module, inputs, result):
        (result[0] if family == "mace" else result["edge_embedding"]).mul_(0.5)

    model, reference = accelerated(family, tabulate=True), gpuconv.restore(accelerated(family))
    (name,) = [name for name, module in model.named_modules() if getattr(module, "NAME", "").endswith("embedding")]
    for one in (model, reference):
        one.get_submodule(name).register_forward_hook(halve)
    assert_agree(family, model, reference)

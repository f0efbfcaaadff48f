"""Linear in torch, and its module against e3nn's."""

import pickle
from pathlib import Path

import pytest
import torch
from e3nn import o3

import gpuconv.nn

from .reference import Case, assert_close, random_irreps


def two_derivatives(function, *values):
    leaves = [torch.as_tensor(value).detach().requires_grad_() for value in values]
    z = function(*leaves)
    first = torch.autograd.grad(z.square().sum(), leaves, create_graph=True)
    return z, *first, *torch.autograd.grad(sum(one.square().sum() for one in first), leaves)


@pytest.mark.parametrize(("count", "layout"), [(0, "ir_mul"), (3, "mul_ir")])
def test_two_derivatives(count, layout):
    case = Case(*random_irreps(3), count=count, layout=layout)
    species = torch.tensor(case.species) if count else None
    found = two_derivatives(lambda x, w: case.linear(x, w, species=species), case.x, case.w)
    assert_close(found, two_derivatives(case.e3nn, case.x, case.w))


def test_compile_and_export_with_any_number_of_rows():
    case = Case("3x0e+2x1o", "2x1o+4x0e", count=3)
    module = gpuconv.nn.Linear("3x0e+2x1o", "2x1o+4x0e", num_species=3, biases=True).double()
    module.weight.data, x, species = map(torch.tensor, (case.w, case.x, case.species))
    z, _, dw = case.expected()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")(x, species=species)
    assert_close([compiled, *torch.autograd.grad(compiled, module.weight, torch.tensor(case.dz))], [z, dw])
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(
        module, (x[:4],), {"species": species[:4]}, dynamic_shapes={"features": rows, "species": rows}
    )
    assert_close([program.module()(x, species=species)], [z])


@pytest.mark.parametrize(
    "keywords",
    [
        {"biases": True},
        {"biases": [True, False, False, False], "instructions": [(2, 0), (0, 0), (1, 1)], "path_normalization": "path"},
        {"instructions": []},
    ],
)
def test_the_module_loads_e3nns_state(keywords):
    irreps = "3x0e+2x1o+5x0e", "4x0e+3x1o+2x0e+0o"
    torch.manual_seed(0)
    theirs, ours = (kind(*irreps, **keywords).double() for kind in (o3.Linear, gpuconv.nn.Linear))
    theirs.bias.data.normal_()
    assert torch.equal(ours.output_mask, theirs.output_mask) and ours.instructions == theirs.instructions
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    x = torch.randn(2, 3, 14, dtype=torch.float64)
    assert_close([pickle.loads(pickle.dumps(ours))(x)], [theirs(x)])
    for number, view in enumerate(ours.weight_views()):
        assert torch.equal(view, theirs.weight_view_for_instruction(number))


def test_weights_for_each_row():
    torch.manual_seed(0)
    modules = [
        kind("1030x0e+2x1o", "2x0e+1o", shared_weights=False, biases=True, _optimize_einsums=False)
        for kind in (gpuconv.nn.Linear, o3.Linear)
    ]
    values = [torch.randn(shape, dtype=torch.float64) for shape in ((5, 1036), (5, 2062), (2,))]
    assert_close(*(two_derivatives(module, *values) for module in modules))
    with pytest.raises(TypeError, match="bias is None; expected a tensor"):
        modules[0](*values[:2])


def test_a_stored_module_opens():
    stored = pickle.loads((Path(__file__).parent / "stored" / "module-1.pickle").read_bytes())
    theirs = o3.Linear("3x0e+2x1o", "2x1o+4x0e", biases=True).double()
    theirs.load_state_dict(stored.state_dict())
    x = torch.arange(9.0, dtype=torch.float64)
    assert_close([stored(x)], [theirs(x)])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"f_in": 2, "f_out": 2}, "f_in is 2; expected None"),
        ({"instructions": [(0, 1)]}, r"instructions\[0\] joins 0e to 1o"),
        ({"instructions": [(2, 0)]}, r"instructions\[0\]'s i_in is 2; expected an integer from 0 to 1"),
        ({"biases": [False, True]}, r"biases\[1\] is True; expected False"),
        ({"biases": [True]}, "biases has 1 entries; expected 2"),
        ({"path_normalization": "none"}, "path_normalization is 'none'"),
        ({"shared_weights": False, "internal_weights": True}, "internal_weights is True; expected False"),
        ({"shared_weights": False, "num_species": 2}, "num_species is 2; expected None"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(ValueError, match=message):
        gpuconv.nn.Linear("0e+1o", "0e+1o", **keywords)

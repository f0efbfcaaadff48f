"""gpuconv.nn against e3nn's modules."""

import copy
import io
import pickle

import e3nn
import pytest
import torch
from e3nn import o3

import gpuconv
from gpuconv.nn import TensorProduct, TensorProductConv

from ..interop.torch.cases import TP, Case, assert_close
from ..oracle import default_dtype

IRREPS = "2x1o+3x0e", "1o+2x2e", "2x2o+3x1o+2x0e+1x3e"
PATHS = [(0, 1, 0, "uvu", True, 0.5), (1, 0, 1, "uvu", True), (0, 0, 2, "uvu", True)]
TABLE = "_compiled_main_left_right._w3j_1_2_2"


def reference(*arguments, dtype=torch.float64, **options):
    previous = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_mode="eager", optimize_einsums=False)
    try:
        with default_dtype(dtype):
            return o3.TensorProduct(*(arguments or (*IRREPS, PATHS)), **options)
    finally:
        e3nn.set_optimization_defaults(**previous)


def ours(**options):
    return TensorProduct(*IRREPS, PATHS, **options).double()


def inputs(module, rows=5):
    generator = torch.Generator().manual_seed(0)
    weight = (module.weight_numel,) if module.shared_weights else (rows, module.weight_numel)
    shapes = (rows, module.irreps_in1.dim), (rows, module.irreps_in2.dim), weight
    drawn = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
    return drawn[:2] if module.internal_weights else drawn


OPTIONS = [
    {},
    {"internal_weights": False},
    {"shared_weights": False},
    {"irrep_normalization": "norm", "path_normalization": "path", "in1_var": [2.0, 0.5], "out_var": [1, 2, 3, 4]},
    {"_specialized_code": False},
    {"compile_right": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_is_e3nns_module(options):
    torch.manual_seed(0)
    theirs = reference(**options)
    torch.manual_seed(0)
    with default_dtype(torch.float64):
        module = TensorProduct(*IRREPS, PATHS, **options)
    for name in ("weight_numel", "shared_weights", "internal_weights"):
        assert getattr(module, name) == getattr(theirs, name)
    for name in ("irreps_in1", "irreps_in2", "irreps_out"):
        assert o3.Irreps(getattr(module, name)) == getattr(theirs, name)
    for path, right in zip(module.instructions, theirs.instructions, strict=True):
        assert path._asdict() == right._asdict() | {"path_weight": pytest.approx(right.path_weight, rel=1e-14)}
    assert dict(module.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    torch.testing.assert_close(module.state_dict(), theirs.state_dict(), rtol=0, atol=1e-14)
    module.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(module.state_dict(), strict=True)
    results = [product(*inputs(module)) for product in (module, theirs)]
    assert_close(*results)
    if module.internal_weights:
        assert_close(
            *(torch.autograd.grad(r.sin().sum(), p.weight) for r, p in zip(results, (module, theirs), strict=True))
        )


def test_the_state_dict_fits_a_scripted_module_inside_a_parent():
    with default_dtype(torch.float64):
        theirs, module = torch.nn.ModuleList([o3.TensorProduct(*IRREPS, PATHS)]), torch.nn.ModuleList([ours()])
    theirs.load_state_dict(module.state_dict(), strict=True)
    module.load_state_dict(theirs.state_dict(), strict=True)
    assert_close(module[0](*inputs(module[0])), theirs[0](*inputs(module[0])))


@pytest.mark.parametrize("shared", [True, False])
def test_views_lists_and_right(shared):
    options = {"shared_weights": shared, "internal_weights": False, "compile_right": True}
    module, theirs = ours(**options), reference(**options)
    x, y, w = inputs(module)
    views = list(theirs.weight_views(w))
    assert_close(list(module.weight_views(w)), views, 0)
    assert_close(module.weight_view_for_instruction(1, w), views[1], 0)
    assert [number for number, _, _ in module.weight_views(w, yield_instruction=True)] == [0, 1, 2]
    for given in (views, [view.reshape(*w.shape[:-1], -1) for view in views]):
        assert_close(module(x, y, given), theirs(x, y, given))
    assert_close(module.right(y, w), torch.stack([theirs(row, y, w) for row in torch.eye(x.shape[1]).double()], 1))


def test_views_write_to_the_internal_weights():
    module = ours()
    with torch.no_grad():
        for view in module.weight_views():
            view.fill_(2)
    assert module.weight.tolist() == [2] * module.weight_numel


@pytest.mark.parametrize("factor", [-1.0, 0.5])
@pytest.mark.parametrize("stored", [torch.float64, torch.float32, torch.bfloat16])
def test_a_checkpoints_own_coefficients_are_used(factor, stored):
    theirs, module = reference(), ours()
    original = copy.deepcopy(theirs.state_dict())
    unchanged = theirs(*inputs(module))
    theirs.state_dict()[TABLE].mul_(factor)
    state = theirs.state_dict() | {TABLE: theirs.state_dict()[TABLE].to(stored)}
    # Rounding hides no sign, but any other factor is known only as well as it was stored.
    tolerance = 1e-11 if factor == -1 else max(1e-11, torch.finfo(stored).eps)
    for _ in range(2):
        module.load_state_dict(state)
        for same in (module, copy.deepcopy(module)):
            assert_close(same(*inputs(module)), theirs(*inputs(module)), tolerance)
            assert_close(same.state_dict()[TABLE], theirs.state_dict()[TABLE], tolerance)
    module.load_state_dict(original)
    assert_close(module(*inputs(module)), unchanged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop(TABLE), f'Missing key.*"{TABLE}"'),
        (lambda state: state.update({f"{TABLE}0": state[TABLE]}), f'Unexpected key.*"{TABLE}0"'),
        (lambda state: state[TABLE][0].neg_(), f"{TABLE} is .* from every multiple of the Clebsch-Gordan"),
        (lambda state: state[TABLE].fill_(torch.nan), f"{TABLE} is nan from every multiple"),
        (lambda state: state.update({TABLE: torch.ones(3)}), rf"{TABLE} has shape \(3,\); expected \(3, 5, 5\)"),
        (lambda state: state.update({TABLE: 1.0}), f"{TABLE} is a float; expected a floating-point tensor"),
    ],
)
def test_a_damaged_checkpoint_is_refused(change, message):
    state = reference().state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        ours().load_state_dict(state)


def test_a_parents_double_after_a_first_call_is_exact():
    case, theirs = Case(), reference()
    parent = torch.nn.ModuleList([TensorProduct(*IRREPS, PATHS), TensorProductConv(TP)])
    given = inputs(theirs)
    parent[0](*(tensor.float() for tensor in given))
    parent[1](*(tensor.float() for tensor in case.inputs), case.graph)
    parent.half().double()
    theirs.load_state_dict(parent[0].state_dict())
    assert_close(parent[0](*given), theirs(*given), 1e-13)
    assert_close(parent[1](*case.inputs, case.graph), case.theirs(*case.inputs), 1e-13)


def test_a_module_built_on_the_meta_device_takes_a_checkpoint():
    theirs = reference()
    theirs.state_dict()[TABLE].neg_()
    with torch.device("meta"):
        module = TensorProduct(*IRREPS, PATHS)
        module.load_state_dict(theirs.state_dict(), assign=True)
    assert_close(module(*inputs(module)), theirs(*inputs(module)))


def through_torch_save(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_copies_after_use(duplicate):
    case, theirs, product = Case(), reference(), ours()
    product.load_state_dict(theirs.state_dict())
    conv = TensorProductConv(TP, options=gpuconv.Options(threads=1))
    for _ in range(2):
        assert_close(product(*inputs(product)), theirs(*inputs(product)))
        assert_close(conv(*case.inputs, case.graph), case.theirs(*case.inputs))
        product, conv, case.graph = duplicate((product, conv, case.graph))
    assert conv.options.threads == 1 and not conv.state_dict()


def test_receivers_come_before_senders():
    case = Case()
    assert_close(TensorProductConv(TP)(*case.inputs, case.receivers, case.senders), case.theirs(*case.inputs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: ours(shared_weights=False, internal_weights=True), "internal_weights is True; expected False"),
        (lambda c: ours(shared_weights=False)(c.x, c.y), "weight is None; expected a tensor"),
        (lambda c: ours()(c.x, c.y, torch.ones(2, 9)), r"weight has shape \(2, 9\); expected \(9,\)"),
        (lambda c: ours(shared_weights=False)(c.x, c.y, torch.ones(9)), r"shape \(9,\); expected \(\.\.\., rows, 9\)"),
        (lambda c: ours()(c.x, c.y, [c.w]), "weight has 1 tensors; expected 3"),
        (lambda c: ours()(c.x, c.y, [c.w] * 3), r"weight\[0\] has shape \(9, 13\); expected \(2, 2\)"),
        (lambda c: ours()(c.x, c.y, [1.0] * 3), r"weight\[0\] has type float; expected a tensor"),
        (lambda c: ours()(c.x, c.y), r"x has shape \(4, 11\); expected \(\.\.\., 9\)"),
        (lambda c: TensorProductConv(ours()), "tp has type gpuconv.nn.TensorProduct; expected a gpuconv.TensorProduct"),
        (lambda c: TensorProductConv(TP)(*c.inputs, c.receivers), "graph has type torch.Tensor; expected a gpuconv"),
        (lambda c: TensorProductConv(TP)(*c.inputs, c.graph, c.senders), "receivers has type gpuconv.Graph; expected"),
        (lambda c: TensorProductConv(TP)(*c.inputs, c.receivers.to("meta"), c.senders), "receivers is on meta"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Case())

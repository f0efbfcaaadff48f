"""Linear on NumPy and CuPy arrays."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuconv import Linear

from .reference import Case, assert_close, random_irreps

SMALL = "3x0e+2x1o", "2x1o+4x0e"


@pytest.mark.parametrize(
    ("seed", "count", "layout", "dtype"),
    [(0, 0, "mul_ir", "float32"), (1, 4, "ir_mul", "float64"), (2, 3, "mul_ir", "float32")],
)
def test_random_irreps(device, seed, count, layout, dtype):
    case = Case(*random_irreps(seed), count=count, layout=layout)
    assert_close(case.results(device, dtype), case.expected(), dtype)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize(("irreps", "rows"), [(SMALL, 0), (("2x0e", "1o"), 3)], ids=["no rows", "no paths"])
def test_nothing_to_sum(hardware, irreps, rows, count):
    case = Case(*irreps, rows, count)
    for found, like in zip(case.results(hardware), (case.dz, case.x, case.w), strict=True):
        np.testing.assert_array_equal(found, np.zeros(like.shape), strict=True)


def test_leading_axes_and_one_gradient():
    case = Case(*SMALL, rows=6, count=3)
    x, dz, species = case.x.reshape(2, 3, -1), case.dz.reshape(2, 3, -1), case.species.reshape(2, 3)
    z, dx, dw = case.expected()
    assert_close([case.linear(x, case.w, species=species)], [z.reshape(dz.shape)])
    assert_close([case.linear(x[0, 0], case.w, species=np.array(species[0, 0]))], [z[0]])
    by_x, by_w = (case.linear.vjp(x, case.w, dz, species=species, wrt=wrt) for wrt in "xw")
    assert by_x[1] is None and by_w[0] is None
    assert_close([by_x[0], by_w[1]], [dx.reshape(x.shape), dw])


def test_species_out_of_range(device):
    case = Case(*SMALL, count=3)
    case.species[[1, 3, 4]] = 3, -1, 1 << 32
    with pytest.raises(IndexError, match=r"species\[1\] is 3; expected 0 <= index < 3"):
        case.results(device)
    expected = case.expected()
    case.x[1] = case.dz[3] = np.nan
    assert_close(case.results(device, check=False), expected)


def test_a_capture_replays_with_new_species(cuda):
    case = Case(*SMALL, count=3)
    x, w, species = map(cuda.from_host, (case.x, case.w, case.species * 0))
    case.linear(x, w, species=species)
    with cuda.namespace.cuda.Stream() as stream:
        stream.begin_capture()
        z = case.linear(x, w, species=species)
        graph = stream.end_capture()
        species[...] = cuda.from_host(case.species)
        graph.launch(stream)
        assert_close([cuda.to_host(z)], case.expected()[:1])


def test_it_is_a_value_and_a_stored_pickle_opens():
    linear = Linear(*SMALL, layout="ir_mul")
    stored = pickle.loads((Path(__file__).parent / "stored" / "linear-1.pickle").read_bytes())
    assert len({linear, stored, pickle.loads(pickle.dumps(linear))}) == 1 and linear != Linear(*SMALL)
    assert repr(stored) == "Linear(3x0e+2x1o -> 2x1o+4x0e | 16 weights)"
    with pytest.raises(AttributeError, match="immutable"):
        linear.layout = "mul_ir"


def test_bad_descriptions():
    with pytest.raises(ValueError, match="layout is 'rows'; expected one of"):
        Linear(*SMALL, layout="rows")
    with pytest.raises(ValueError, match="give 1000000 paths; expected at most"):
        Linear(*["+".join(["0e"] * 1000)] * 2)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((3, 8))}, ValueError, r"x has shape \(3, 8\); expected \(..., 9\)"),
        ({"w": np.ones((2, 15))}, ValueError, r"w has shape \(2, 15\); expected \(2, 16\)"),
        ({"w": np.ones(16)}, ValueError, r"w has shape \(16,\); expected \(num_species, 16\)"),
        ({"species": None}, ValueError, r"w has shape \(2, 16\); expected \(16,\): .* as species is None"),
        ({"w": np.ones((2, 16), np.float32)}, TypeError, "w has dtype float32; expected float64"),
        ({"species": np.zeros(3)}, TypeError, "species has dtype float64; expected int32 or int64"),
        ({"species": np.zeros(1, int)}, ValueError, r"species has shape \(1,\); expected \(3,\)"),
        ({"species": np.array([0, 2, 0])}, IndexError, r"species\[1\] is 2; expected 0 <= index < 2"),
        ({"dz": np.ones((1, 10))}, ValueError, r"dz has shape \(1, 10\); expected \(3, 10\)"),
    ],
)
def test_bad_arrays(convert, changes, error, message):
    good = {"x": np.ones((3, 9)), "w": np.ones((2, 16)), "species": np.zeros(3, int), "dz": np.ones((3, 10))}
    with pytest.raises(error, match=message):
        Linear(*SMALL).vjp(**{name: a if a is None else convert(a) for name, a in (good | changes).items()})


def test_float16_is_rounded_once(hardware):
    case = Case(*SMALL, rows=300, count=3)
    case.x, case.w, case.dz = (array.astype("float16").astype(float) for array in (case.x, case.w, case.dz))
    for found, right in zip(case.results(hardware, "float16"), case.expected(), strict=True):
        np.testing.assert_allclose(found, right.detach().numpy(), rtol=2**-11, atol=1e-5)

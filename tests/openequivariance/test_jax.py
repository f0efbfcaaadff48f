"""The classes for jax, against e3nn."""

import copy
import json
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gpuconv.openequivariance as oeq

from .. import oracle
from . import cases
from .cases import CASE, ORDER, TP, assert_close, problem

CONV = oeq.jax.TensorProductConv(problem(), deterministic=False)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def with_gradients(conv, x, y, w, rows, cols):
    z, pull = jax.vjp(lambda *arrays: conv.forward(*arrays, rows, cols), x, y, w)
    return z, *pull(jnp.asarray(CASE.dz, z.dtype))


def test_a_convolution_and_its_gradients_under_jit():
    assert_close(jax.jit(partial(with_gradients, CONV))(*cases.inputs()), cases.expected())


def test_edges_out_of_range_are_padding():
    x, y, w, rows, cols = (array.copy() for array in cases.inputs())
    rows[6], cols[7], rows[8], y[6:] = 4, 4, -1, np.nan
    z, dx, dy, dw = cases.expected(CASE.edges(slice(6)))
    right = z, dx, *(np.pad(array, [(0, 3), (0, 0)]) for array in (dy, dw))
    assert_close(jax.jit(partial(with_gradients, CONV))(x, y, w, rows, cols), right)
    assert_close([CONV(x, y, w, rows, cols)], [z])


def test_vmap_over_weights_and_graphs():
    both = CASE, replace(CASE, w=-CASE.w[::-1], senders=CASE.receivers, receivers=CASE.senders)
    stacked = [np.stack(arrays) for arrays in zip(*map(cases.inputs, both), strict=True)]
    z = jax.jit(jax.vmap(partial(CONV, CASE.x, CASE.y)))(*stacked[2:])
    assert_close(z, [cases.expected(case)[0] for case in both])


def test_a_product_of_reordered_weights_is_e3nns():
    tp, given = oeq.jax.TensorProduct(problem()), (CASE.x[CASE.senders], CASE.y, CASE.w)
    weights = jax.jit(tp.reorder_weights_from_e3nn)(CASE.w)
    assert np.array_equal(weights, CASE.w[:, ORDER])
    assert_close([jax.jit(tp)(*given[:2], weights)], [oracle.module_of(TP)(*map(torch.tensor, given))])


def test_kahan_rounds_only_once():
    conv = oeq.jax.TensorProductConv(problem(), True, True)
    given = [array.astype("float32" if array.ndim == 2 else "int32") for array in cases.inputs()]
    assert np.array_equal(jax.jit(conv)(*given), cases.expected()[0].astype("float32"))
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64 is False; expected True"):
        conv(*given)


def test_equal_ones_are_one_static_argument():
    twins = copy.deepcopy(CONV), pickle.loads(pickle.dumps(CONV)), oeq.jax.TensorProductConv(config=problem())
    others = oeq.jax.TensorProductConv(problem(), True), oeq.jax.TensorProductConv(problem(layout="ir_mul"))
    assert {CONV, *twins} == {CONV} and len({CONV, *others, oeq.jax.TensorProduct(problem())}) == 4


def test_stored_ones_still_open():
    stored = pickle.loads((Path(__file__).parent / "stored/jax-1.pickle").read_bytes())
    assert stored == (CONV, oeq.jax.TensorProduct(problem()))


def test_bad_calls():
    with pytest.raises(TypeError, match="rows has type list; expected a jax or NumPy array"):
        CONV(*cases.inputs()[:3], [0], CASE.senders)


def test_it_needs_no_torch():
    code = """
import numpy, gpuconv.openequivariance as oeq
assert "jax" not in sys.modules
conv = oeq.jax.TensorProductConv(oeq.TPProblem("2x0e", "0e", "2x0e", [(0, 0, 0, "uvu", True)], shared_weights=False))
x, edges = numpy.array([[1.0, 2.0], [3.0, 4.0]]), numpy.array([[0, 0], [0, 1]])
print(conv(x, x[:, :1], x, *edges).tolist())
print(oeq.jax.transpose_irreps(numpy.arange(6), oeq.Irreps("2x1o"), "mul_ir", "ir_mul").tolist())
"""
    assert list(map(json.loads, cases.without("torch", code).splitlines())) == [[[28, 52], [0, 0]], [0, 3, 1, 4, 2, 5]]


def test_it_stands_in_under_openequivariances_name():
    code = """
import gpuconv.openequivariance.jax as own
sys.modules["openequivariance"] = sys.modules["gpuconv.openequivariance"]
from openequivariance.jax import TensorProductConv
print(TensorProductConv is own.TensorProductConv, TensorProductConv.__module__)
"""
    assert cases.without("torch", code).split() == ["True", "gpuconv.openequivariance.jax"]

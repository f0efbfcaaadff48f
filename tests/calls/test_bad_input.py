"""Bad input gets an error that names the argument, what came and what was expected."""

import re

import numpy as np
import pytest
import torch

import gpuconv
from gpuconv import Graph, Options, TensorProduct

from ..oracle import sample, small

PATH = (0, 0, 0, "uvu", True)
INDEX = np.arange(3)


def product(in1="2x1o", in2="1o", out="2x0e", instructions=(PATH,), **options):
    return TensorProduct(in1, in2, out, instructions, **options)


def graph(**changes):
    return Graph(**{"senders": INDEX, "receivers": INDEX, "num_nodes": 3} | changes)


def explain(**changes):
    return gpuconv.explain(small(), **{"num_nodes": 1, "num_edges": 1} | changes)


REFUSALS = {
    "irreps_in1 is '2x1q', whose term 0 is '2x1q'; expected a term like": (ValueError, lambda: product(in1="2x1q")),
    "irreps_in2 is '1o++0e', whose term 1 is ''": (ValueError, lambda: product(in2="1o++0e")),
    "irreps_out is 'None'": (ValueError, lambda: product(out=None)),
    "is '13e'; expected a degree of at most 12": (ValueError, lambda: product(in1="13e")),
    "expected a multiplicity of at most 65536": (ValueError, lambda: product(in1="65537x0e")),
    "irreps_in1 has 5001 terms; expected at most 4096": (ValueError, lambda: product(in1="0e+" * 5000 + "0e")),
    "keep[0] is 1; expected a pair": (ValueError, lambda: TensorProduct.channelwise("1o", "1o", [1])),
    "keep is None, which admits 14e": (ValueError, lambda: TensorProduct.channelwise("7e", "7e")),
    "give 10000 paths; expected at most 4096": (
        ValueError,
        lambda: TensorProduct.channelwise(*["+".join(["0e"] * 100)] * 2),
    ),
    "instructions has 4400 paths": (ValueError, lambda: product(in2="4x1o", instructions=[PATH] * 1100)),
    "instructions has 62500 terms": (ValueError, lambda: product(in1="2x12e", in2="12e", instructions=[PATH] * 100)),
    "instructions has 25200000000 numbers in its pairs": (
        ValueError,
        lambda: TensorProduct.fully_connected("60000x1o", "60000x1o", "0e"),
    ),
    "irreps_out give 64000000000 paths": (ValueError, lambda: TensorProduct.fully_connected(*[["0e"] * 4000] * 3)),
    "weight_numel is 3600000000; expected at most": (
        ValueError,
        lambda: TensorProduct.fully_connected("60000x0e", "0e", "60000x0e"),
    ),
    "instructions is None; expected a list": (TypeError, lambda: product(instructions=None)),
    "instructions[0] is 0; expected (i_in1": (ValueError, lambda: product(instructions=PATH)),
    "instructions[1] is (0, 0, 0); expected (i_in1": (ValueError, lambda: product(instructions=[PATH, (0, 0, 0)])),
    "i_in2 of instructions[0] is 1; expected an integer from 0 to 0": (
        ValueError,
        lambda: product(instructions=[(0, 1, 0, "uvu", True)]),
    ),
    "i_out of instructions[0] is -1": (ValueError, lambda: product(instructions=[(0, 0, -1, "uvu", True)])),
    "mode of instructions[0] is 'uvx'; expected one of": (
        ValueError,
        lambda: product(instructions=[(0, 0, 0, "uvx", True)]),
    ),
    "by unweighted 'uvw'; expected has_weight to be True": (
        ValueError,
        lambda: product(instructions=[(0, 0, 0, "uvw", False)]),
    ),
    "takes 2x1o x 1x1o to 2x0e by weighted 'uuu'; expected inputs of equal multiplicity": (
        ValueError,
        lambda: product(instructions=[(0, 0, 0, "uuu", True)]),
    ),
    "by unweighted 'uuw'; expected multiplicity 1": (
        ValueError,
        lambda: product(in2="2x1o", instructions=[(0, 0, 0, "uuw", False)]),
    ),
    "by weighted 'uvu<v'; expected multiplicity 1": (
        ValueError,
        lambda: product(in2="2x1o", instructions=[(0, 0, 0, "uvu<v", True)]),
    ),
    "path weight of instructions[0] is nan": (ValueError, lambda: product(instructions=[(*PATH, np.nan)])),
    "instructions[0] takes 1o x 1o to 1o; expected one of [0e, 1e, 2e]": (ValueError, lambda: product(out="2x1o")),
    "instructions[0] takes 2x1o x 1x1o to 3x0e by weighted 'uvu'; expected multiplicity 2": (
        ValueError,
        lambda: product(out="3x0e"),
    ),
    "w has shape (1, 2); expected (2,): one vector of weight_numel, as tp has shared_weights": (
        ValueError,
        lambda: product(shared_weights=True)(np.ones(6), np.ones(3), np.ones((1, 2))),
    ),
    "deterministic is 0; expected True or False": (TypeError, lambda: Options(deterministic=0)),
    "fusion_limit is -1; expected an integer": (ValueError, lambda: Options(fusion_limit=-1)),
    "weights has type numpy.ndarray; expected a Radial": (TypeError, lambda: explain(weights=INDEX)),
    "layout is 'mul'; expected one of 'mul_ir', 'ir_mul'": (ValueError, lambda: product(layout="mul")),
    "in1_var is [1, 2]; expected one number for each term of 2x1o": (ValueError, lambda: product(in1_var=[1, 2])),
    "out_var holds -1.0": (ValueError, lambda: product(out_var=[-1])),
    "w has shape (3,); expected (..., 2): weight_numel wide": (
        ValueError,
        lambda: product()(np.ones(6), np.ones(3), np.ones(3)),
    ),
    "shapes (2, 6), (3, 3) and (2,); expected leading": (
        ValueError,
        lambda: product()(np.ones((2, 6)), np.ones((3, 3)), np.ones(2)),
    ),
    "senders has dtype float64; expected int32 or int64": (TypeError, lambda: graph(senders=INDEX * 1.0)),
    "senders has type list; expected an array of NumPy, CuPy": (TypeError, lambda: graph(senders=[0, 1, 2])),
    "receivers has shape (2,); expected (3,), as senders has": (ValueError, lambda: graph(receivers=INDEX[:2])),
    "senders has shape (1, 3); expected one axis": (ValueError, lambda: graph(senders=INDEX[None])),
    "num_nodes is 3.0; expected an integer": (TypeError, lambda: graph(num_nodes=3.0)),
    "num_nodes is 2147483648; expected an integer from 0 to": (ValueError, lambda: graph(num_nodes=2**31)),
    "senders[2] is 2; expected 0 <= index < num_senders = 2": (IndexError, lambda: graph(num_senders=2)),
    "check is 'no'; expected True or False": (TypeError, lambda: graph(check="no")),
    "positional": (TypeError, lambda: Graph(INDEX, INDEX, 3)),
    "workspace_limit is -1; expected an integer": (ValueError, lambda: Options(workspace_limit=-1)),
    "like has type list; expected an array of NumPy": (TypeError, lambda: gpuconv.precompile(small(), like=[1.0])),
    "like has dtype int64; expected float16": (TypeError, lambda: gpuconv.precompile(small(), like=INDEX)),
    "threads is 0; expected an integer from 1 to 1024": (ValueError, lambda: Options(threads=0)),
    "vectors has shape (2,); expected (..., 3)": (ValueError, lambda: gpuconv.spherical_harmonics(1, np.ones(2))),
    "vectors has dtype int64; expected float16, bfloat16, float32 or float64": (
        TypeError,
        lambda: gpuconv.spherical_harmonics(1, INDEX),
    ),
    "degrees[1] is -1": (ValueError, lambda: gpuconv.spherical_harmonics([0, -1], np.ones(3))),
    "degrees is '1x2o'; expected parities": (ValueError, lambda: gpuconv.spherical_harmonics("2o", np.ones(3))),
    "target is 'sm_90 -G'; expected 'cpu' or": (ValueError, lambda: explain(target="sm_90 -G")),
    "dtype is 'int16'; expected float16": (TypeError, lambda: explain(dtype="int16")),
    "derivative is 3; expected an integer from 0 to 2": (ValueError, lambda: explain(derivative=3)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    kind, call = REFUSALS[message]
    with pytest.raises(kind, match=re.escape(message)):
        call()


CHANGES = {
    "x has shape (6, 128); expected (7, 128): one row per sender, irreps_in1.dim wide": lambda a: {"x": a["x"][:6]},
    "y has shape (4,); expected (60, 4)": lambda a: {"y": a["y"][0]},
    "w has shape (60, 100); expected (60, 192): one row per edge, weight_numel wide": lambda a: {"w": a["w"][:, :100]},
    "dz has shape (7, 128); expected (7, 512): one row per node": lambda a: {"dz": a["x"]},
    "w has dtype float32; expected float64, as x has": lambda a: {"w": a["w"].astype("float32")},
    "x has dtype complex64; expected float16": lambda a: {"x": a["x"].astype("complex64")},
    "y is a torch tensor on cpu; expected a ": lambda a: {"y": torch.ones(60, 4)},
    "y has type numpy.ma": lambda a: {"y": np.ma.ones((60, 4))},
    "tp has type str; expected a gpuconv.TensorProduct": lambda a: {"tp": "tp"},
    "graph has type tuple; expected a gpuconv.Graph": lambda a: {"graph": (INDEX, INDEX)},
    "options has type dict; expected a gpuconv.Options": lambda a: {"options": {}},
    "workspace_limit is 9; expected at least": lambda a: {"options": Options(workspace_limit=9)},
    "stream is 3; expected": lambda a: {"stream": 3},
    "wrt is 'xx'; expected": lambda a: {"wrt": "xx"},
    "wrt is ''; expected": lambda a: {"wrt": ""},
    "out[1] is given; expected None, as wrt is 'xw'": lambda a: {"wrt": "xw"},
    "out has 2 items; expected a tuple (dx, dy, dw)": lambda a: {"out": a["out"][:2]},
    "out[2] has shape (60, 4); expected (60, 192)": lambda a: {"out": (a["out"][0], None, a["out"][1])},
    "out[2] overlaps w in memory": lambda a: {"out": (*a["out"][:2], a["w"][::-1])},
    "out[0] overlaps dz in memory": lambda a: {"out": (a["dz"][:, 5:133], *a["out"][1:])},
    "out[1] overlaps out[2] in memory": lambda a: {"out": (None, a["out"][2][:, :4], a["out"][2])},
    "out[1] has strides (1536, 16)": lambda a: {"out": (a["out"][0], a["out"][2][:, :8:2], None)},
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_refused_call_writes_nothing(device, message):
    arguments = dict(zip(("tp", "x", "y", "w", "graph", "dz"), sample(small()).on(device), strict=True))
    arguments["out"] = tuple(device.from_host(np.full(arguments[name].shape, 7.0)) for name in "xyw")
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        gpuconv.conv_vjp(**arguments | CHANGES[message](arguments))
    assert all((device.to_host(array) == 7).all() for array in arguments["out"])


def test_a_read_only_output_is_refused():
    case = sample(small())
    case.dz.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        gpuconv.conv(
            case.tp,
            case.x,
            case.y,
            case.w,
            graph(senders=case.senders, receivers=case.receivers, num_nodes=7),
            out=case.dz,
        )


def test_libraries_do_not_mix(cuda):
    case = sample(small())
    tp, x, y, _, edges, _ = case.on(cuda)
    with pytest.raises(TypeError, match="w is a NumPy array; expected a CuPy array on device 0, as x is"):
        gpuconv.conv(tp, x, y, case.w, edges)
    with pytest.raises(TypeError, match=r"graph was built from a CuPy array on device 0; expected a NumPy.*graph\.to"):
        gpuconv.conv(tp, case.x, case.y, case.w, edges)

"""Irreps as people type them, against e3nn's parser, and their methods, against e3nn's."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from e3nn import o3

import gpuconv
import gpuconv.nn
from gpuconv import TensorProduct

TIMES = "\N{MULTIPLICATION SIGN}"


def parsed(irreps):
    return str(TensorProduct(irreps, "", "", []).irreps_in1)


@pytest.mark.parametrize(
    "irreps",
    [
        " 32 x 0e +\t1o\n",
        "32X0E+1O",
        f"32{TIMES}0e + 1{TIMES}1o",
        "32*0e+1 o",
        "32x0y+1y",
        "32x0e\N{NO-BREAK SPACE}+1o",
        [(32, "0e"), (1, "1o")],
        [[32, [0, 1]], [1, [1, -1]]],
        ((np.int64(32), (0, 1)), "1o"),
        ["32x0e", o3.Irrep("1o")],
        [(32, o3.Irrep("0e")), (1, o3.Irrep("1o"))],
        list(o3.Irreps("32x0e+1o")),
        o3.Irreps("32x0e+1o"),
    ],
    ids=repr,
)
def test_spellings(irreps):
    assert TensorProduct.channelwise(irreps, "1o") == TensorProduct.channelwise("32x0e+1x1o", "1o")


@pytest.mark.parametrize(
    ("irreps", "spot"),
    [("32x0e+8x1q", 10), ("32x0e,8x1o", 6), ("32x0e++1o", 7), ("0e+8x13e", 6), ("0e+99999x0e", 4), ("-2x0e", 1)],
)
def test_an_error_points_at_the_spot(irreps, spot):
    with pytest.raises(ValueError, match=rf"irreps_in1 is {re.escape(repr(irreps))}, whose .*character {spot}\)"):
        parsed(irreps)


@pytest.mark.parametrize("item", [(1.5, "0e"), (2, (0, 0)), (2, 1), (2,), (True, "0e"), (2, "0e+1o"), (2, None), 2])
def test_a_bad_pair(item):
    with pytest.raises(ValueError, match=r"irreps_in1\[1\] is .*; expected a pair like"):
        parsed(["0e", item])


def test_fuzzed_strings_are_read_as_e3nn_reads_them_or_are_refused():
    random, accepted = np.random.default_rng(0), 0
    noise = [*"0123456789xXeEoOy+ -*.,;_\n\0\"'\\%{}", TIMES, "\N{ARABIC-INDIC DIGIT THREE}", "9" * 30, ""]
    for _ in range(5000):
        text = list("+".join(f"{random.integers(40)}x{random.integers(13)}{'eo'[n % 2]}" for n in range(3)))
        for at in random.integers(len(text), size=random.integers(3)):
            text[at] = text[at] * random.integers(2) + noise[random.integers(len(noise))]
        text = "".join(text)
        try:
            found = parsed(text)
        except ValueError as error:
            assert re.match(r"irreps_in1 is .*character \d+", str(error), re.DOTALL)
            continue
        accepted += 1
        assert found == str(o3.Irreps(re.sub(r"\s", "", text.lower().replace(TIMES, "x").replace("*", "x"))))
    assert 1000 < accepted < 4000


@pytest.mark.parametrize("irreps", [" " * 10**7, "0e+" * 10**6, ["0e"] * 10**6], ids=["spaces", "terms", "items"])
def test_huge_input_is_refused(irreps):
    with pytest.raises(ValueError, match=r"irreps_in1 has \d+ (characters|terms); expected at most"):
        parsed(irreps)


def random_irreps(random):
    count = random.integers(6)
    return "+".join(f"{random.integers(4)}x{random.integers(3)}{random.choice(['e', 'o'])}" for _ in range(count))


def outcome(expression, **names):
    """The printed result, and whether it is irreps or a plain tuple; or None for an error."""
    try:
        result = eval(expression, {"o3": o3, "np": np, "copy": copy, "pickle": pickle} | names)
    except (TypeError, ValueError, IndexError, NotImplementedError, AssertionError):
        return None
    return repr(result), hasattr(result, "dim"), hasattr(result, "simplify")


# `a` and `b` are irreps, `i` and `j` single ones, `t` a term, and `n` an integer. Capitals stay e3nn's.
EXPRESSIONS = """
    a.dim; a.num_irreps; a.ls; a.lmax; a.slices(); a.simplify(); a.regroup(); a.remove_zero_multiplicities(); len(a)
    tuple(a.sort()); a.sort().irreps; a.sort().p; a.sort().inv; list(a); list(reversed(a)); bool(a)
    a[n]; a[n:]; a[::-1]; a[:n].dim; a[n].ir; type(a)(str(B)); copy.deepcopy(a)
    i in a; I in a; i in A; str(I) in a; (I.l, I.p) in a; '1y' in a; '13e' in a; '1x0e' in a; B in a; 0 in a
    a.count(i); a.count(I); A.count(i); a.count(str(I)); a.count((I.l, I.p)); a.count('0e+1o'); a.count((0, 0))
    a + b; a + B; A + b; a + str(B); str(A) + b; a + i; a + I; a + list(B); a + [(2, I)]; a + None; a + '99999x13o'
    a + (term for term in B); sum([a, b], o3.Irreps()); () + a; a + 1; a * n; n * a; a * np.int64(n); a * B; a * 1.5
    a == b; a == A; A == a; a != B; a == str(A); a < B; A <= b; hash(a); o3.Irreps(a); o3.Irreps(list(a))
    i.dim; i.is_scalar(); i + j; i + J; i + b; i + B; I + b; i + str(B); n * i; 1.5 * i; list(i * n); str(I) * i
    list(i * j); list(i * J); list(I * j); list(i * str(J)); J in i * j; j in I * J; i == J; I == j; i < J; hash(i)
    i == str(I); o3.Irrep(i); o3.Irreps([(2, i)])
    t.dim; t == T; t < T; hash(t); t + t; 2 * t; I in t; pickle.loads(pickle.dumps(a + '13e'))
"""


def test_irreps_answer_as_e3nns_do():
    random = np.random.default_rng(0)
    expressions = [compile(text.strip(), text, "eval") for text in re.split("[;\n]", EXPRESSIONS.strip())]
    for _ in range(60):
        texts = random_irreps(random), random_irreps(random), f"{random_irreps(random)}+2x1o+0e".lstrip("+")
        tp, n = TensorProduct(*texts, []), int(random.integers(-1, 4))
        ours, theirs = (
            {"a": a, "b": b, "i": c[0].ir, "j": c[1].ir, "t": c[0]}
            for a, b, c in ((tp.irreps_in1, tp.irreps_in2, tp.irreps_out), map(o3.Irreps, texts))
        )
        fixed = {name.upper(): value for name, value in theirs.items()} | {"n": n}
        for expression in expressions:
            found, right = (outcome(expression, **names, **fixed) for names in (ours, theirs))
            assert found == right, (expression.co_filename, texts, n)


def test_where_e3nn_has_no_answer_they_give_a_tuples():
    irreps = TensorProduct("3x0e+2x1o+3x0e", "", "", []).irreps_in1
    assert [irreps.index(term) for term in irreps] == [0, 1, 0] and irreps.count(irreps[0]) == 2
    assert (2, (1, -1)) in irreps and (1, (1, -1)) not in irreps and -1 in irreps[1].ir and irreps[1].index(2) == 0


def test_every_attribute_has_the_interface():
    arguments = "2x1o+2x0e", "2x1o+2x0e", "2x1o+2x0e", []
    products = TensorProduct(*arguments), gpuconv.nn.TensorProduct(*arguments)
    contractions = (
        gpuconv.SymmetricContraction(*arguments[:2], 1),
        gpuconv.nn.SymmetricContraction(*arguments[:2], 1, 1),
    )
    owners = [*products, *contractions]
    owners += pickle.loads(pickle.dumps(owners))
    found = [value for owner in owners for name, value in vars(owner).items() if name.startswith("irreps")]
    assert [(irreps.count("0e"), o3.Irrep("1o") in irreps) for irreps in found] == [(2, True)] * 20


def test_irreps_that_an_earlier_version_pickled():
    irreps = pickle.loads(b"cgpuconv._irreps\nparse_irreps\n(Virreps\nV3x0e+1x1o\ntR.")
    assert irreps == o3.Irreps("3x0e+1o") and irreps.count("0e") == 3


@pytest.mark.parametrize("normalization", ["component", "norm"])
@pytest.mark.parametrize("text", ["2x1o+0x2e+3x0e", ""])
@pytest.mark.parametrize("size", [(-1,), (4, -1), (2, -1, 3)])
def test_randn(size, text, normalization):
    results = []
    for irreps in (gpuconv.nn.TensorProduct(text, "", "", []).irreps_in1, o3.Irreps(text)):
        torch.manual_seed(0)
        results.append(irreps.randn(*size, normalization=normalization, dtype=torch.float64, requires_grad=True))
    torch.testing.assert_close(*results, rtol=0, atol=1e-15)
    assert results[0].is_leaf and results[0].requires_grad

"""Irreps as people type them, against e3nn's parser."""

import re

import numpy as np
import pytest
from e3nn import o3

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

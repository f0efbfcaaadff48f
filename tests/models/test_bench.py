"""How the benchmark of whole models judges and prints results, and what it refuses."""

import pytest

from gpuconv._bench import models
from gpuconv._cli import main


def measured(seconds, force):
    values = {"energy": 1.0, "forces": [[force, 0, 0]], "stress": [0.0] * 6}
    return {"status": "ok", "seconds": seconds, "first_seconds": 1.0, "peak_bytes": 2e9, "values": values}


def judged(**variants):
    models.compare(variants, 8)
    return {"atoms": 8, "device": "cpu", "threads": 1, "models": {"nequip": variants}}


def test_a_wrong_result_has_no_speedup():
    results = judged(stock=measured(4.0, 1e-3), exact=measured(0.5, 1e-3), tabulated=measured(0.1, 1.01e-3))
    exact, tabulated = models.render(results).splitlines()[-2:]
    assert "8.0x" in exact and "ok against stock" in exact
    assert "40.0x" not in tabulated and "wrong against stock" in tabulated
    assert not models.passed(results)


def test_nothing_passes_unchecked():
    results = judged(stock={"status": "failed", "reason": "out of memory"}, exact=measured(0.5, 1.0))
    assert "failed: out of memory" in models.render(results) and "no stock result" in models.render(results)
    assert not models.passed(judged(stock=measured(1.0, 1.0), exact=measured(1.0, float("nan"))))
    assert "hold NaN" in models.render(judged(stock=measured(1.0, float("nan"))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model 7net", "--model is '7net'"),
        ("--model nequip --atoms 7", "atoms is 7"),
        ("--model nequip --dtype float64", "--dtype is float64; expected none with --model"),
        ("--no-stock", "expected it with --model"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err

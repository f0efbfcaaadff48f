"""What `gpuconv convert` refuses before it opens a model. tests/models/test_potential.py has real conversions."""

import os
import zipfile

import pytest

from gpuconv._cli import main


@pytest.mark.parametrize(
    ("model", "out", "message"),
    [
        ("a.model", "a.model", "the same file as MODEL"),
        ("a.model", "link", "the same file as MODEL"),
        ("link", "./hard", "the same file as MODEL"),
        ("a.model", "b.model", "a checkpoint or other archive"),
        ("7net-0", ".", "a directory"),
        ("7net-0", "new/", "a directory"),
        ("7net-0", "absent/out", "a directory that exists"),
        ("absent.model", "old", "no such file"),
        ("a.model", "old", "not a file that torch saved"),
        ("b.model", "old", "holds no model"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, monkeypatch, capsys, model, out, message):
    monkeypatch.chdir(tmp_path)
    for name in ("a.model", "old"):
        (tmp_path / name).write_text(name)
    with zipfile.ZipFile("b.model", "w") as archive:
        archive.writestr("notes", "none")
    os.symlink("a.model", "link")
    os.link("a.model", "hard")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["convert", model, out]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_the_help_warns_of_pickles(capsys):
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    assert "is a pickle, which runs code" in " ".join(capsys.readouterr().out.split())

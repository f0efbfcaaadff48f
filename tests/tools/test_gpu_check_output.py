"""Where the GPU check writes its report."""

import json

import pytest

from tools import gpu_check


@pytest.mark.parametrize(
    ("given", "written"),
    [("new/", "new/gpu-check.json"), ("old", "old/gpu-check.json"), ("new/report", "new/report")],
)
def test_the_output_is_a_file_or_a_folder(tmp_path, given, written):
    (tmp_path / "old").mkdir()
    # With no time, no step starts.
    gpu_check.main(["--output", f"{tmp_path}/{given}", "--device", "cpu", "--only", "device", "--seconds", "1e-9"])
    assert json.loads((tmp_path / written).read_text())["steps"]["device"]["status"] == "not run"

"""A repeated call skips its checks and planning, so it must not be taken for an earlier one that differs from it."""

import numpy as np
import pytest

import gpuconv
from gpuconv.interop import named_device

from ..oracle import sample, small


def test_other_options():
    *arguments, _ = sample(small()).on(named_device("cpu"))
    gpuconv.conv(*arguments)
    with pytest.raises(ValueError, match="workspace_limit"):
        gpuconv.conv(*arguments, options=gpuconv.Options(workspace_limit=1))


def test_another_out():
    case = sample(small())
    *arguments, dz = case.on(named_device("cpu"))
    gpuconv.conv(*arguments, out=np.empty_like(dz))
    wide = np.zeros((len(dz), 2 * dz.shape[1]))
    gpuconv.conv(*arguments, out=wide[:, : dz.shape[1]])
    np.testing.assert_allclose(wide, np.hstack([case.expected()[0], 0 * dz]), rtol=0, atol=1e-12)
    with pytest.raises(ValueError, match=r"out has shape \(14, "):
        gpuconv.conv(*arguments, out=wide.reshape(-1, dz.shape[1]))
    with pytest.raises(TypeError, match="out has dtype float32"):
        gpuconv.conv(*arguments, out=np.empty(dz.shape, np.float32))

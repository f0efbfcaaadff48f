"""No comparison that the tests share passes a NaN or an infinity, on either side."""

import numpy as np
import pytest
import torch

from .contraction import reference as contraction
from .distributed import ranks
from .interop.torch import cases
from .oracle import assert_segments

COMPARISONS = {
    "oracle": lambda found, right: assert_segments("z", found, right, [1, 2], 1e-6),
    "contraction": lambda found, right: contraction.assert_close([found], [right]),
    "jax": lambda found, right: pytest.importorskip("tests.interop.jax.reference").assert_close(found, right),
    "torch": lambda found, right: cases.assert_close(torch.tensor(found), torch.tensor(right)),
    "distributed": lambda found, right: ranks.assert_close(torch.tensor(found), torch.tensor(right)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", COMPARISONS)
def test_only_finite_numbers_agree(name):
    good = np.array([1.0, 2.0, 3.0])
    COMPARISONS[name](good, good)
    for value in (np.nan, np.inf, -np.inf):
        bad = np.array([1.0, 2.0, value])
        for found, right in ((bad, good), (good, bad), (bad * [1, 9, 1], bad)):
            with pytest.raises(AssertionError):
                COMPARISONS[name](found, right)

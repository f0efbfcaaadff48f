"""One small product whose weights OpenEquivariance keeps in an order of its own, and e3nn's results for it."""

import itertools
import math
import subprocess
import sys
from pathlib import Path

import numpy as np

import gpuconv
import gpuconv.openequivariance as oeq

from .. import oracle

ARGUMENTS = "2x0e+34x1o", "0e+2x1o", "2x0e+34x0e", [(0, 0, 0, "uvu", True), (1, 1, 1, "uvu", True, 0.5)]
TP = gpuconv.TensorProduct(*ARGUMENTS)
CASE = oracle.sample(TP, nodes=4, edges=9)


def problem(**options):
    return oeq.TPProblem(*ARGUMENTS, **{"shared_weights": False} | options)


def their_order(instructions):
    """For each of OpenEquivariance's weights, its place in e3nn's, by plain loops."""
    order = []
    for path in instructions:
        shape = (*path.path_shape, 1)[:3]
        places = len(order) + np.arange(math.prod(shape)).reshape(shape)
        for u, v, w in itertools.product(*(range(0, length, 32) for length in shape)):
            order += places[u : u + 32, v : v + 32, w : w + 32].swapaxes(0, 1).ravel().tolist()
    return np.array(order)


ORDER = their_order(problem().instructions)


def inputs(case=CASE):
    """X, Y, W, rows and cols, with W as a checkpoint of OpenEquivariance's has it."""
    return case.x, case.y, case.w[..., ORDER], case.receivers, case.senders


def expected(case=CASE):
    """z, dx, dy and dw by e3nn, with dw in the order of `inputs`."""
    z, dx, dy, dw = case.expected()
    return z, dx, dy, dw[..., ORDER]


def assert_close(results, wanted, tolerance=1e-12):
    for result, value in zip(results, wanted, strict=True):
        result, value = (np.asarray(one.detach() if hasattr(one, "detach") else one) for one in (result, value))
        oracle.assert_segments("result", result, value, value.shape[-1:], tolerance)


def without(library, code):
    """Run `code` in a process that cannot import `library`."""
    command = sys.executable, "-c", f"import sys; sys.modules[{library!r}] = None\n{code}"
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout

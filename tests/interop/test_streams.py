"""Work goes to the arrays' device and the current stream."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuconv
from gpuconv.interop.cupy import cuda_device

from ..oracle import assert_matches, sample, small


def test_results_on_a_stream_of_the_users(cuda):
    case = sample(small())
    with cuda.namespace.cuda.Stream(non_blocking=True):
        assert_matches(case.tp, case.computed(cuda), case.expected())


@pytest.mark.parametrize("by_argument", [False, True])
def test_everything_is_sent_to_one_stream_after_the_graph_is_built(emulator, by_argument):
    first, second = emulator.cuda.Stream(), emulator.cuda.Stream()
    with first:
        arguments = sample(small()).on(cuda_device(emulator, 0), check=False)
    assert {record.stream for record in emulator._log} == {first.ptr}
    assert "synchronize" not in {record.what for record in emulator._log}
    emulator._log.clear()
    with first if by_argument else second:
        gpuconv.conv_vjp(*arguments, stream=second if by_argument else None)
    assert {record.stream for record in emulator._log} == {second.ptr}
    ordered = [record.what for record in emulator._log if record.what in ("wait", "launch", "synchronize")]
    assert ordered[0] == "wait" and set(ordered[1:]) == {"launch"}


def test_arrays_on_another_device(emulator):
    case, other = sample(small()), cuda_device(emulator, 1)
    with other.active():
        tp, x, y, w, graph, _ = case.on(other)
    z = gpuconv.conv(tp, x, y, w, graph)
    assert z.device.id == 1 and {record.device for record in emulator._log} == {1}
    with other.active():
        np.testing.assert_allclose(z.get(), case.expected()[0], rtol=0, atol=1e-12)
    with pytest.raises(TypeError, match="y is a CuPy array on device 0; expected a CuPy array on device 1, as x is"):
        gpuconv.conv(tp, x, emulator.asarray(case.y), w, graph)
    with pytest.raises(ValueError, match="stream is on device 0; expected the arrays' device 1"):
        gpuconv.conv(tp, x, y, w, graph, stream=emulator.cuda.Stream())


def test_a_new_thread_creates_no_context_on_its_default_device(emulator):
    case, other = sample(small()), cuda_device(emulator, 1)
    with other.active():
        arguments = case.on(other, check=False)[:-1]
    emulator._contexts.clear()
    with ThreadPoolExecutor(1) as executor:
        z, device = executor.submit(lambda: (gpuconv.conv(*arguments), emulator.cuda.runtime.getDevice())).result()
    assert emulator._contexts == {1} and device == 0
    with other.active():
        np.testing.assert_allclose(z.get(), case.expected()[0], rtol=0, atol=1e-12)

"""Work goes to the arrays' device and the current stream, and the caller's choice of both stays as it was."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import gpuconv
from gpuconv.interop.cupy import cuda_device
from gpuconv.kernels.cuda.driver import Function

from ..oracle import assert_matches, sample, small
from .test_dlpack import Foreign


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


@pytest.mark.gpu
def test_arrays_on_another_device(gpu, second_gpu):
    case, cupy = sample(small()), gpu.namespace
    with second_gpu.active():
        tp, x, y, w, graph, _ = case.on(second_gpu)
    z = gpuconv.conv(tp, x, y, w, graph)
    assert z.device.id == 1
    np.testing.assert_allclose(z.get(), case.expected()[0], rtol=0, atol=1e-12)
    with pytest.raises(TypeError, match="y is a CuPy array on device 0; expected a CuPy array on device 1, as x is"):
        gpuconv.conv(tp, x, cupy.asarray(case.y), w, graph)
    with pytest.raises(ValueError, match="stream is on device 0; expected the arrays' device 1"):
        gpuconv.conv(tp, x, y, w, graph, stream=cupy.cuda.Stream())


@pytest.mark.gpu
def test_a_new_thread_gets_no_context_on_its_default_device(second_gpu):
    case, cuda = sample(small()), second_gpu.namespace.cuda
    with second_gpu.active():
        arguments = case.on(second_gpu, check=False)[:-1]

    def call():
        return gpuconv.conv(*arguments), cuda.driver.ctxGetCurrent(), cuda.runtime.getDevice()

    with ThreadPoolExecutor(1) as executor:
        z, context, device = executor.submit(call).result()
    assert context == device == 0
    np.testing.assert_allclose(z.get(), case.expected()[0], rtol=0, atol=1e-12)


def test_a_context_of_the_callers_own_is_put_back(emulator, monkeypatch):
    contexts = []
    monkeypatch.setattr(emulator.cuda.driver, "ctxGetCurrent", lambda: 77)
    monkeypatch.setattr(emulator.cuda.driver, "ctxSetCurrent", contexts.append)
    with cuda_device(emulator, 1).active():
        pass
    assert contexts == [77]


@pytest.mark.gpu
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("inside_with", [False, True])
def test_no_call_changes_the_current_stream_or_device(gpu, request, monkeypatch, index, inside_with):
    """The caller chose its streams by `use`, which the end of CuPy's `with stream` forgets."""
    cuda, case, device = gpu.namespace.cuda, sample(small()), request.getfixturevalue("second_gpu") if index else gpu
    with device.active():
        tp, x, y, w, graph, dz = case.on(device)
        given, chosen = cuda.Stream(), cuda.Stream()

    def interrupted(*_):
        raise KeyboardInterrupt

    def fails():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Function, "__call__", interrupted)
            gpuconv.conv(tp, x, y, w, graph, stream=given)

    def borrows(handle):
        with device.driver.borrowed(handle):
            assert cuda.get_current_stream().ptr == handle

    calls = [
        lambda: gpuconv.conv(tp, x, y, w, graph, stream=given),
        lambda: gpuconv.conv_vjp(tp, x, y, w, graph, dz, stream=cuda.Stream.null),
        lambda: gpuconv.conv(tp, Foreign(x), y, w, graph, stream=given),
        lambda: graph.to(like=case.x).to(like=x),
        lambda: gpuconv.precompile(tp, like=x),
        gpuconv.workspace.release,
        fails,
        *(partial(borrows, handle) for handle in (0, 2, given.ptr)),
    ]
    with cuda.Device(index), cuda.Stream() if inside_with else contextlib.nullcontext():
        try:
            chosen.use()
            with cuda.Device(0):
                for call in calls:
                    call()
                    assert cuda.runtime.getDevice() == 0 and cuda.get_current_stream(index) is chosen
        finally:
            cuda.Stream.null.use()

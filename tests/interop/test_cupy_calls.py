"""The emulator's stand-in offers nothing that the installed CuPy does not, so calls that work on it exist there."""

import inspect
import re
import weakref

import cupy
import pytest

from ..emulator import cupy as stand_in


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def parameters(function):
    """Names in order. Cython puts the signature of a compiled function at the top of its docstring."""
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__.strip())[1]
        names = [item.split("=")[0].split()[-1].lstrip("*") for item in re.sub(r"\(.*?\)", "", listed).split(",")]
    return [name for name in names if name not in ("self", "")]


def test_every_name_exists(emulator):
    pairs = [
        (emulator, cupy),
        (emulator.cuda, cupy.cuda),
        (emulator.cuda.runtime, cupy.cuda.runtime),
        (emulator.empty((1,)), cupy.ndarray),
        (emulator.empty((1,)).data, cupy.cuda.MemoryPointer),
        (emulator.empty((1,)).device, cupy.cuda.Device),
        (emulator.get_default_memory_pool(), cupy.cuda.MemoryPool),
        (emulator.cuda.Stream, cupy.cuda.Stream),
        (emulator.cuda.Event, cupy.cuda.Event),
        (emulator.cuda.driver, cupy.cuda.driver),
        (emulator.cuda.nvrtc, cupy.cuda.nvrtc),
        (emulator.cuda.Device, cupy.cuda.Device),
        (stand_in.Graph, cupy.cuda.Graph),
        (emulator.RawModule, cupy.RawModule),
    ]
    for ours, real in pairs:
        assert public(ours) and set(public(ours)) <= set(public(real))
    for name in ("null", "ptds"):
        ours, real = getattr(emulator.cuda.Stream, name), getattr(cupy.cuda.Stream, name)
        assert (ours.ptr, ours.device_id) == (real.ptr, real.device_id) and weakref.ref(real) in {weakref.ref(real)}


@pytest.mark.parametrize(
    "path",
    [
        "empty",
        "asarray",
        "concatenate",
        "from_dlpack",
        "RawModule",
        "RawModule.get_function",
        "cuda.Device",
        "cuda.Stream",
        "cuda.Stream.from_external",
        "cuda.Stream.wait_event",
        "cuda.Event",
        "cuda.Event.record",
        "cuda.runtime.getDeviceProperties",
        "cuda.nvrtc.createProgram",
        "cuda.nvrtc.compileProgram",
        "cuda.nvrtc.getCUBIN",
        "cuda.nvrtc.getPTX",
        "cuda.driver.ctxSetCurrent",
        "cuda.runtime.setDevice",
        "ndarray.copy",
        "ndarray.fill",
        "ndarray.astype",
    ],
)
def test_every_parameter_exists_in_that_order(emulator, path):
    ours, real = emulator, cupy
    for name in path.split("."):
        ours, real = getattr(ours, name), getattr(real, name)
    ours, real = parameters(ours), parameters(real)
    assert ours[0] == real[0] and ours == [name for name in real if name in ours]


def test_the_launch_takes_the_same_arguments():
    assert parameters(stand_in.RawKernel.__call__) == parameters(cupy.RawKernel.__call__)[:3]

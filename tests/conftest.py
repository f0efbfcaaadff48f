"""Tests that take `device` run on the CPU, in the CUDA emulator, and on a GPU where there is one."""

import itertools
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

import pytest

from gpuconv import interop, workspace
from gpuconv.interop.cupy import cuda_device, recognise

from . import hostcuda
from .emulator.cupy import Cupy

# `make gpu-check` has to run where little is installed. The test extra has it.
collect_ignore = [] if find_spec("ml_dtypes") else ["api/test_halves.py"]
collect_ignore += [] if hostcuda.ACTIVE else ["hostcuda/test_translator.py"]

EMULATOR = Cupy()
interop.RECOGNISERS.append(partial(recognise, cupy=EMULATOR))


@cache
def has_gpu():
    try:
        interop.named_device("cuda")
    except RuntimeError:
        return False
    return True


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need some 18 GB of memory")


def pytest_generate_tests(metafunc):
    gpu = [pytest.param("gpu", marks=pytest.mark.gpu)] if has_gpu() else []
    for fixture, names in (("device", ["cpu", "emulator"]), ("cuda", ["emulator"]), ("hardware", ["cpu"])):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names + gpu, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--huge"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("huge")])
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUCONV_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def emulator():
    """The stand-in for CuPy. Each test starts with no workspace, an empty log, and the same orders and guards."""
    EMULATOR._log.clear()
    EMULATOR._turn, EMULATOR._scheduler.turns = itertools.count(), itertools.count()
    yield EMULATOR
    EMULATOR._watch = EMULATOR._pool._limit = None
    workspace.release(captured=True)
    EMULATOR._pool.free_all_blocks()


@pytest.fixture
def device(request, emulator):
    if request.param == "emulator":
        return cuda_device(emulator, 0)
    return interop.named_device({"gpu": "cuda", "cpu": "cpu"}[request.param])


cuda = pytest.fixture(device.__wrapped__, name="cuda")
hardware = pytest.fixture(device.__wrapped__, name="hardware")


@pytest.fixture
def retuned(monkeypatch):
    """Makes a device use other tuning constants, or another processor, for the length of a test."""

    def retune(device, tuning, **fields):
        changed = replace(device, runtime=replace(device.runtime, tuning=tuning, **fields))
        recognisers = [lambda array, own=own: changed if own(array) == device else None for own in interop.RECOGNISERS]
        monkeypatch.setattr(interop, "RECOGNISERS", recognisers)
        return changed

    return retune

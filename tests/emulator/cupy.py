"""A stand-in for the `cupy` module, with two devices. Work runs at once, and is logged with its stream.

test_cupy_calls.py holds every public name and signature here against the real CuPy's.
"""

import itertools
import threading
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from . import arrays, module


class Record(NamedTuple):
    what: str
    device: int
    stream: object
    detail: object = None


class _Current(threading.local):
    device = 0
    stream = None


class Cupy:
    ndarray = arrays.ndarray

    def __init__(self):
        self._current = _Current()
        self._turn = itertools.count()
        self._log = []
        self._watch = None
        self.RawModule = _bound(RawModule, self)
        self.cuda = SimpleNamespace(
            Device=_bound(Device, self),
            Stream=_bound(Stream, self),
            ExternalStream=_bound(ExternalStream, self),
            Event=_bound(Event, self),
            get_current_stream=lambda: self._current.stream or self._null,
            runtime=SimpleNamespace(getDeviceProperties=lambda device: {"name": b"host emulator"}),
        )
        self._null = self.cuda.Stream(null=True)
        for name in ("arange", "broadcast_to", "copyto", "matmul", "maximum", "ones_like", "sqrt"):
            setattr(self, name, partial(self._apply, getattr(np, name)))

    def empty(self, shape, dtype=float):
        host = arrays.guarded(shape, dtype, flush_with_end=next(self._turn) % 2)
        self._note("allocate", host.nbytes)
        return self.ndarray(self, host, self._current.device)

    def asarray(self, a):
        array = self.empty(a.shape, a.dtype)
        array._host[...] = a
        return array

    def get_default_memory_pool(self):
        # A pool that never reuses a block.
        def sizes():
            return sum(record.detail for record in self._log if record.what == "allocate")

        return SimpleNamespace(free_all_blocks=lambda: None, total_bytes=sizes)

    def _note(self, what, detail=None):
        self._log.append(Record(what, self._current.device, self.cuda.get_current_stream(), detail))

    def _apply(self, function, *args, **kwargs):
        """Run a NumPy function on device arrays."""

        def host(value):
            assert not isinstance(value, np.ndarray), "a NumPy array in a CuPy call"
            return value._host if isinstance(value, self.ndarray) else value

        result = function(*map(host, args), **{name: host(value) for name, value in kwargs.items()})
        if result is None:
            return None
        for value in args:
            if isinstance(value, self.ndarray) and result.base is not None and result.base is value._host.base:
                return self.ndarray(self, result, value.device.id)
        return self.asarray(result)


def _bound(kind, cupy):
    return type(kind.__name__, (kind,), {"_cupy": cupy})


class _Scope:
    def __enter__(self):
        self._previous = getattr(self._cupy._current, self._field)
        setattr(self._cupy._current, self._field, self._value)
        return self

    def __exit__(self, *args):
        setattr(self._cupy._current, self._field, self._previous)


class Device(_Scope):
    _field = "device"

    def __init__(self, device=None):
        assert device in (0, 1)
        self._value = device


class Stream(_Scope):
    _field = "stream"

    def __init__(self, null=False, non_blocking=False):
        self._value = self
        self.device_id = -1 if null else self._cupy._current.device

    def wait_event(self, event):
        self._cupy._note("wait", event._stream)

    def synchronize(self):
        self._cupy._note("synchronize")


class ExternalStream:
    def __init__(self, ptr, device_id=-1):
        raise NotImplementedError


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream = None

    def record(self, stream=None):
        self._stream = stream


class RawModule:
    def __init__(self, code=None, *, options=()):
        assert isinstance(options, tuple)
        self._code = code

    def get_function(self, name):
        return RawKernel(self._cupy, self._code, name)


class RawKernel:
    def __init__(self, *parts):
        self._cupy, self._code, self._name = parts

    def __call__(self, grid, block, args):
        self._cupy._note("launch", self._name)
        order = module.ORDERS[next(self._cupy._turn) % len(module.ORDERS)]
        module.launch(self._code, self._name, grid, block, args, order, self._cupy._watch)

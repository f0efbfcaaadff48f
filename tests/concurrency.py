"""Ways to hold up and to wait for CUDA work, on a card or in the emulator."""

import contextlib
import functools

import numpy as np

_SPIN = """extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


@functools.cache
def _spin(cupy):
    return cupy.RawKernel(_SPIN, "spin")


def stall(cupy, stream):
    """Put a long kernel on the stream. Warm everything up first: on a card, compiling would outlast it."""
    if hasattr(stream, "_queue"):
        stream._queue().stalled = True
    else:
        with stream:
            _spin(cupy)((1,), (1,), (np.int64(400_000_000),))


def new_stream(cupy):
    """One that starts after all earlier work, and is not ordered against the default stream."""
    cupy.cuda.runtime.deviceSynchronize()
    return cupy.cuda.Stream(non_blocking=True)


def fetch(cupy, arrays):
    cupy.cuda.runtime.deviceSynchronize()
    return [array.get() for array in arrays]


@contextlib.contextmanager
def capture(stream, graphs):
    """Append the captured graph to `graphs`."""
    with stream:
        stream.begin_capture()
        try:
            yield
        finally:
            graphs.append(stream.end_capture())

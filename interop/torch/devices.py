"""Finds the runtime and the stream that serve a torch device."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch

from ...kernels.runtime.protocols import Queue, Runtime
from .. import cupy, numpy


def cuda_stream(device: torch.device) -> tuple[int, int] | None:
    """The device's index and the handle of torch's current stream on it; None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        raise TypeError(f"the tensors are on {device}; expected the CPU or an NVIDIA GPU")
    return device.index, torch.cuda.current_stream(device).cuda_stream


def locate(device: torch.device) -> tuple[Runtime, AbstractContextManager[Queue], int | None]:
    """The runtime, a context in which it works in order with torch, and the CPU threads that torch may use."""
    if (stream := cuda_stream(device)) is None:
        host = numpy.host_device()
        return host.runtime, host.active(), torch.get_num_threads()
    card = cupy.device_at(stream[0])
    return card.runtime, card.driver.borrowed(stream[1]), None

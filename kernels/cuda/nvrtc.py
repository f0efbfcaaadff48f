"""Compiles CUDA source with the NVRTC that CuPy binds. It needs no GPU or driver."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

# Subnormals are flushed, as in all of CuPy's own kernels.
_OPTIONS = ("--std=c++17", "-ftz=true")
# From this version on, NVRTC may answer from the driver's cache, with no ptxas log. Earlier ones refuse --no-cache.
_CACHES_FROM = (12, 9)


@dataclass(frozen=True)
class Resources:
    """What ptxas reports of one kernel."""

    registers: int
    spill_bytes: int
    stack_bytes: int


def version(cupy: Any) -> str:
    return f"NVRTC {cupy.cuda.nvrtc.getVersion()} {_OPTIONS}"


def architectures(cupy: Any) -> list[str]:
    return [f"sm_{number}" for number in cupy.cuda.nvrtc.getSupportedArchs()]


def target(cupy: Any, architecture: int) -> str:
    """A card that is newer than NVRTC gets PTX, which its driver compiles."""
    known = cupy.cuda.nvrtc.getSupportedArchs()
    return f"compute_{max(known)}" if architecture > max(known) else f"sm_{architecture}"


def build(cupy: Any, source: str, target: str) -> tuple[bytes, dict[str, Resources]]:
    """The code, and each kernel's resources. ptxas sometimes spills a few registers; other usage levels may not."""
    attempts = []
    for level in (None, 3, 7):
        code, used = _build(cupy, source, target, level)
        attempts.append((sum(kernel.spill_bytes for kernel in used.values()), code, used))
        if not attempts[-1][0]:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1:]


def _build(cupy: Any, source: str, target: str, register_level: int | None) -> tuple[bytes, dict[str, Resources]]:
    nvrtc = cupy.cuda.nvrtc
    options = [*_OPTIONS, f"-arch={target}", "--ptxas-options=-v"]
    if register_level:
        options.append(f"--ptxas-options=--register-usage-level={register_level}")
    if nvrtc.getVersion() >= _CACHES_FROM:
        options.append("--no-cache")
    program = nvrtc.createProgram(source, "gpuconv.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"NVRTC cannot compile for {target}: {nvrtc.getProgramLog(program)}") from error
        # CuPy drops the last byte of both, which is a NUL.
        code = (nvrtc.getCUBIN if target.startswith("sm_") else nvrtc.getPTX)(program) + b"\0"
        log = nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)
    pattern = r"properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    return code, {
        name: Resources(int(registers), int(spill), int(stack))
        for name, stack, spill, registers in re.findall(pattern, log, re.DOTALL)
    }

"""Points CuPy at the stub as it is imported, in this process's memory only."""

import ctypes
import hashlib
import mmap
import os
import struct
import subprocess
import tempfile
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

from . import compile_once

CACHE, STUB = Path(os.environ["HOSTCUDA_CACHE"]), Path(os.environ["HOSTCUDA_STUB"])

_ELF, _ELF_HEADER_BYTES = b"\x7fELF", 64
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"


class Finder:
    """Changes three modules, each just after it has been imported."""

    def find_spec(self, name, path, target=None):
        change = {
            "cupy_backends.cuda.api.runtime": _redirect_runtime,
            "cupy_backends.cuda.libs.nvrtc": _keep_ptx,
            "cuda.pathfinder": _find_only_nvrtc,
        }.get(name)
        spec = change and PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), change(module))
        return spec


def _redirect_runtime(module):
    """CuPy links CUDA's runtime statically, so each of its entry points is overwritten with a jump to the stub."""
    stub = ctypes.CDLL(str(STUB))
    ctypes.c_void_p.in_dll(stub, "hostcuda_load").value = _address(_load)
    rows = map(str.split, subprocess.check_output(["nm", module.__file__], text=True).splitlines())
    offsets = {row[2]: int(row[0], 16) for row in rows if row[1] in ("t", "T")}
    base = _address(ctypes.CDLL(module.__file__).PyInit_runtime) - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and name[4].isupper() and name.isidentifier():
            target = _address(getattr(stub, name, stub.hostcuda_unsupported))
            _overwrite(base + offset, _JUMP_TO_NEXT_WORD + struct.pack("<Q", target))


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _overwrite(address, code):
    protect, within = ctypes.CDLL(None).mprotect, address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address - within), ctypes.c_size_t(within + len(code))
    assert protect(*pages, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) == 0
    ctypes.memmove(address, code, len(code))
    protect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)


def _keep_ptx(nvrtc):
    """The host cannot run a cubin, so the PTX that each was assembled from is filed under its digest."""
    plain = nvrtc.getCUBIN

    def get_cubin(program):
        if cubin := plain(program):
            with tempfile.NamedTemporaryFile(dir=CACHE, delete=False) as file:
                file.write(nvrtc.getPTX(program))
            os.replace(file.name, _ptx_path(cubin))
        return cubin

    nvrtc.getCUBIN = get_cubin


def _ptx_path(cubin):
    # Less the last byte, which CuPy drops.
    return CACHE / f"{hashlib.sha256(cubin[: _elf_size(cubin) - 1]).hexdigest()}.ptx"


def _elf_size(header):
    """An ELF file ends with one of its two tables."""
    programs, sections, *counts = struct.unpack_from("<32xQQ6x4H", header)
    return max(programs + counts[0] * counts[1], sections + counts[2] * counts[3])


def _find_only_nvrtc(pathfinder):
    """CuPy would search the system for cuBLAS and the like, which cannot run here."""
    plain = pathfinder.load_nvidia_dynamic_lib

    def load(name):
        if name != "nvrtc":
            raise pathfinder.DynamicLibNotFoundError(f"the stub of CUDA has no {name}")
        return plain(name)

    pathfinder.load_nvidia_dynamic_lib = load


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
def _load(path, image):
    """The stub calls this with a module's file or its address, and gets a shared library's handle or else null."""
    from .ptx import translate

    try:
        source = translate(_ptx(path, image), traced="HOSTCUDA_L1_BYTES" in os.environ).encode()
        library = STUB.with_name(f"{hashlib.sha256(source).hexdigest()}.so")
        command = ["gcc", "-xc", "-", "-pipe", "-w", "-ffp-contract=off", "-frounding-math", "-lm"]
        return ctypes.CDLL(str(compile_once(library, command, source)))._handle
    except Exception:
        traceback.print_exc()
        return None


def _ptx(path, image):
    code = Path(os.fsdecode(path)).read_bytes() if path else ctypes.string_at(image)
    if code.startswith(_ELF):
        if not path:
            code = ctypes.string_at(image, _elf_size(ctypes.string_at(image, _ELF_HEADER_BYTES)))
        assert len(code) >= _elf_size(code), "the cubin is cut short"
        code = _ptx_path(code).read_bytes()
    return code.decode().rstrip("\0")

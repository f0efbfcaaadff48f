"""Compiles CUDA source with g++ and launches it, refusing what a card would refuse."""

import ctypes
import functools
import hashlib
import os
import re
import threading
from pathlib import Path

import numpy as np

from ..hostcuda import compile_once

ORDERS = ("ascending", "descending", "shuffled")

_FAILURES = ("out of bounds", "misaligned access", "deadlock", "more than 48 kB of shared memory", "partial lane mask")
_TYPES = {"p": np.uint64, "l": np.int64}
_HERE = Path(__file__).parent
# A kernel runs for far less time than it takes to compile, so these leave out all that g++ can do without.
_FAST = "-O0 -w -pipe -fno-exceptions -fno-asynchronous-unwind-tables -nostdlib"
_STRICT = "-ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error"
# What each PTX instruction that a kernel may hold does to its operands.
_PTX = {
    "prefetch.global.L2": "",
    "ld.global.nc.L1::no_allocate.f32": "{} = __ldg({})",
    "ld.global.nc.L1::no_allocate.f64": "{} = __ldg({})",
    "mad.lo.s64": "{} = (const T*)({} * {} + (long long){})",
    "mad.wide.u32": "{} = (const T*)((long long){} * {} + (long long){})",
    "cvt.f32.f16": "{} = __builtin_bit_cast(_Float16, {})",
    "cvt.rn.f16.f32": "{} = __builtin_bit_cast(unsigned short, (_Float16){})",
}
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(")
_ONE_LAUNCH = threading.Lock()


class LaunchError(RuntimeError):
    pass


class Watch(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("begin", "end", "loads", "loader"))


def _compiled(text, flags, *libraries):
    """The path of a shared library. Its folder is the same for all the workers of a run, and new for each run."""
    library = Path(os.environ["EMULATOR_CACHE"], f"{hashlib.sha256(text.encode()).hexdigest()}.so")
    command = ["g++", "-std=c++17", *flags.split(), "-I", _HERE, "-xc++", "-", "-xnone", *libraries]
    return str(compile_once(library, command, text.encode()))


@functools.cache
def _fibers():
    return _compiled(
        (_HERE / "fibers.cpp").read_text(),
        "-O2 -U_FORTIFY_SOURCE -fno-semantic-interposition",
        "-Wl,--no-as-needed",
        "-lm",
    )


@functools.cache
def _library(source):
    kernels = _KERNEL.findall(source)
    plain = re.sub(
        r'asm(?: volatile)?\("(\w\S+) (.*)\);',
        lambda m: _PTX[m[1]].format(*re.findall(r"\((\w+)\)", m[2])) + ";",
        source,
    )
    # Each kernel's shared memory is a section of its own.
    plain = _KERNEL.sub(r'\n#undef SHARED_SECTION\n#define SHARED_SECTION "shared_\1"\n\g<0>', plain)
    text = "\n".join(['#include "cuda.h"', plain, *(f"EMULATOR_EXPORT({name})" for name in kernels)])
    return ctypes.CDLL(_compiled(text, f"{_FAST} {_STRICT}", _fibers(), "-lgcc"))


def launch(source, name, grid, block, arguments, order, watch=None):
    library = _library(source)
    describe = getattr(library, f"emulator_signature_{name}")
    describe.restype = ctypes.c_char_p
    expected, came = [_TYPES.get(letter) for letter in describe().decode()], [type(value) for value in arguments]
    if came != expected:
        raise LaunchError(f"argument types of {name} are {came}; expected {expected}")
    (grid_x, grid_y), (threads,) = (*grid, 1)[:2], block
    bound = re.search(rf"__launch_bounds__\((\d+).*?\) {name}\(", source)
    if not (0 < grid_x < 2**31 and 0 < grid_y < 2**16 and 0 < threads <= (int(bound[1]) if bound else 1024)):
        raise LaunchError(f"invalid configuration of {name}: grid {grid}, block {block}")
    values = (ctypes.c_longlong * len(arguments))(*map(int, arguments))
    body, shared = (getattr(library, f"emulator_{what}_{name}") for what in ("body", "shared"))
    with _ONE_LAUNCH:
        status = library.emulator_launch(
            body, shared, values, grid_x, grid_y, threads, ORDERS.index(order), ctypes.byref(watch or Watch())
        )
    if status:
        raise LaunchError(f"{_FAILURES[status - 1]} in {name}")

"""LLVM IR that converts between float32 vectors and the bits of 16-bit ones."""

from __future__ import annotations

from collections.abc import Callable

Put = Callable[[str], str]
"""Appends an instruction, and returns the name of its result."""


def unpack(put: Put, dtype: str, lanes: int, bits: str) -> str:
    shorts, integers, floats = (f"<{lanes} x {kind}>" for kind in ("i16", "i32", "float"))
    if dtype == "float16":
        return put(f"fpext <{lanes} x half> {put(f'bitcast {shorts} {bits} to <{lanes} x half>')} to {floats}")
    high = put(f"shl {integers} {put(f'zext {shorts} {bits} to {integers}')}, splat (i32 16)")
    return put(f"bitcast {integers} {high} to {floats}")


def pack(put: Put, dtype: str, lanes: int, value: str) -> str:
    """Rounds to the nearest, and ties to even."""
    shorts, integers, floats = (f"<{lanes} x {kind}>" for kind in ("i16", "i32", "float"))
    if dtype == "float16":
        return put(f"bitcast <{lanes} x half> {put(f'fptrunc {floats} {value} to <{lanes} x half>')} to {shorts}")
    # In integers: LLVM's own conversion calls a library on most processors, and flushes subnormals on the others.
    bits = put(f"bitcast {floats} {value} to {integers}")
    odd = put(f"and {integers} {put(f'lshr {integers} {bits}, splat (i32 16)')}, splat (i32 1)")
    raised = put(f"add {integers} {put(f'add {integers} {bits}, splat (i32 32767)')}, {odd}")
    rounded = put(f"trunc {integers} {put(f'lshr {integers} {raised}, splat (i32 16)')} to {shorts}")
    is_nan = put(f"fcmp uno {floats} {value}, zeroinitializer")
    return put(f"select <{lanes} x i1> {is_nan}, {shorts} splat (i16 32704), {shorts} {rounded}")

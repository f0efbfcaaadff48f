"""Prints a Kernel as self-contained CUDA source, with one warp for each task and column."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence

from .. import ir
from ..dtypes import computing_size
from ..plan import Plan
from ..tuning import Tuning

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "and": "&&"}
_PRECEDENCE = {"and": 0, "lt": 1, "le": 1, "add": 2, "sub": 2, "mul": 3, "div": 3}

_PRELUDE = """\
typedef {real} real;
typedef long long i64;

static __device__ __forceinline__ i64 lesser(i64 a, i64 b) {{ return a < b ? a : b; }}
static __device__ __forceinline__ i64 greater(i64 a, i64 b) {{ return a < b ? b : a; }}

static __device__ __forceinline__ void prefetch(const void* address) {{
  asm("prefetch.global.L2 [%0];" : : "l"(address));
}}

// Sums two values over the lanes that differ in `bit`. Lanes with that bit clear keep the first sum.
static __device__ __forceinline__ real fold(real first, real second, int bit, int lane) {{
  const bool upper = lane & bit;
  return (upper ? second : first) + __shfl_xor_sync(0xffffffffu, upper ? first : second, bit);
}}

static __device__ __forceinline__ real fold(real value, int bit) {{
  return value + __shfl_xor_sync(0xffffffffu, value, bit);
}}
"""


_HALVES = {
    "float16": """\
static __device__ __forceinline__ float unpack(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

static __device__ __forceinline__ unsigned short pack(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
""",
    "bfloat16": """\
static __device__ __forceinline__ float unpack(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }

// In integers, as cards before sm_80 have no instruction for it.
static __device__ __forceinline__ unsigned short pack(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
""",
}


def geometry(columns: int, tasks: int, tuning: Tuning) -> tuple[tuple[int, int], int]:
    """The grid, and the threads in a block."""
    abreast = _abreast(columns, tuning)
    return (-(-tasks * abreast // tuning.warps_per_block), -(-columns // abreast)), 32 * tuning.warps_per_block


def _abreast(columns: int, tuning: Tuning) -> int:
    return max(min(tuning.columns_abreast, columns), -(-columns // 65535))


def emit(plan: Plan, kernels: Sequence[ir.Kernel], tuning: Tuning) -> str:
    texts = ["\n".join(_Printer(plan).kernel(kernel, tuning)) + "\n" for kernel in kernels]
    prelude = _PRELUDE.format(real="double" if plan.dtype == "float64" else "float")
    return "\n".join(filter(None, [prelude, _HALVES.get(plan.dtype), *texts]))


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self.itemsize = computing_size(plan.dtype)
        self.halves = set(plan.halves)
        self.masked = False
        self.writes: frozenset[str] = frozenset()
        self.written: set[str] = set()

    def kernel(self, kernel: ir.Kernel, tuning: Tuning) -> Iterator[str]:
        parameters = kernel.parameters
        self.writes = kernel.writes
        threads, abreast = 32 * tuning.warps_per_block, _abreast(kernel.columns, tuning)
        registers = tuning.crowded_registers if kernel.crowded else tuning.registers
        blocks = max(1, 65536 // (threads * min(256, registers * self.itemsize // 4)))
        declarations = [
            *(f"const {self.element(name)}* __restrict__ {name}" for name in parameters.reads),
            *(f"{self.element(name)}* __restrict__ {name}" for name in parameters.writes),
            *(f"const int* __restrict__ {name}" for name in parameters.lookups),
            *(f"const i64 {name}" for name in parameters.scalars),
        ]
        yield f'extern "C" __global__ void __launch_bounds__({threads}, {blocks}) {kernel.name}('
        yield ",\n".join(f"    {declaration}" for declaration in declarations) + ") {"
        yield "  const int lane = threadIdx.x % 32;"
        yield f"  const i64 warp = (i64)blockIdx.x * {tuning.warps_per_block} + threadIdx.x / 32;"
        yield f"  const i64 task = warp / {abreast};"
        yield f"  const i64 column = (i64)blockIdx.y * {abreast} + warp % {abreast}, column_end = column + 1;"
        yield f"  if (task >= {self.expression(kernel.tasks)}) return;"
        yield from self.block(kernel.body)
        yield "}"

    def element(self, buffer: str) -> str:
        return "unsigned short" if buffer in self.halves else "real"

    def block(self, body: Sequence[ir.Statement]) -> Iterator[str]:
        return (f"  {line}" for statement in body for line in self.statement(statement))

    def expression(self, expr: ir.Expr, outer: int = 0) -> str:
        match expr:
            case int():
                return str(expr)
            case float() if not math.isfinite(expr):
                return f"(real)__uint_as_float({struct.unpack('I', struct.pack('f', expr))[0]:#x}u)"
            case float():
                return f"{expr!r}f" if self.itemsize == 4 else repr(expr)
            case ir.Name(text):
                return text
            case ir.Lookup(buffer, at):
                return f"(i64)__ldg({buffer} + {self.expression(at, 3)})"
            case ir.Op("neg", (value,)):
                return f"-{self.expression(value, 4)}"
            case ir.Op("widen" | "narrow" as kind, (value,)):
                return f"({'double' if kind == 'widen' else 'real'}){self.expression(value, 4)}"
            case ir.Op("select", args):
                return "({} ? {} : {})".format(*map(self.expression, args))
            case ir.Op("if_below", args):
                return "({} < {} ? {} : {})".format(*(self.expression(arg, 2) for arg in args))
            case ir.Op("fma" | "floor" | "min" | "max" as kind, args):
                function = {"min": "lesser", "max": "greater"}.get(kind, f"{kind}f" if self.itemsize == 4 else kind)
                return f"{function}({', '.join(map(self.expression, args))})"
        level = _PRECEDENCE[expr.kind]
        text = f"{self.expression(expr.args[0], level)} {_INFIX[expr.kind]} {self.expression(expr.args[1], level + 1)}"
        return f"({text})" if level < outer else text

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        guard = "if (active) " if self.masked else ""
        match statement:
            case ir.Let(name, value, mutable):
                kind = "double" if name.wide else "real" if name.real else "i64"
                yield f"{kind if mutable else 'const ' + kind} {name.text} = {self.expression(value)};"
            case ir.Set(name, value):
                yield f"{name.text} = {self.expression(value)};"
            case ir.Branch(name, test, first, second):
                options = (f"{buffer} + {self.expression(at, 3)}" for buffer, at in (first, second))
                yield f"real* {name} = {self.expression(test)} ? {' : '.join(options)};"
            case ir.Pointer(name, buffer, at):
                (self.written.add if buffer in self.writes else self.written.discard)(name)
                (self.halves.add if buffer in self.halves else self.halves.discard)(name)
                kind = f"{'' if buffer in self.writes else 'const '}{self.element(buffer)}"
                yield f"{kind}* {name} = {buffer} + ({self.expression(at)});"
            case ir.Load(pointer, stride, targets):
                for offset, name in targets:
                    at_lane = _element(offset, stride)
                    # The read-only path may not see what this kernel writes.
                    load = f"{pointer}[{at_lane}]" if pointer in self.written else f"__ldg({pointer} + {at_lane})"
                    load = f"unpack({load})" if pointer in self.halves else load
                    yield f"const real {name.text} = {f'active ? {load} : 0' if self.masked and stride else load};"
            case ir.Store(pointer, add=True) | ir.StoreSums(pointer) if pointer in self.halves:
                raise AssertionError(f"a kernel would sum in the 16-bit {pointer}")
            case ir.Store(pointer, stride, sources, add, atomic):
                for offset, source in sources:
                    target, number = f"{pointer}[{_element(offset, stride)}]", self.expression(source)
                    if atomic:
                        yield f"{guard}atomicAdd(&{target}, {number});"
                    else:
                        number = f"pack({number})" if pointer in self.halves else number
                        yield f"{guard}{target} {'+=' if add else '='} {number};"
            case ir.StoreSums():
                yield from self.store_sums(statement)
            case ir.Prefetch(pointer, offset, stride):
                yield f"{guard}prefetch({pointer} + {_element(offset, stride)});"
            case ir.Comment(text):
                yield f"// {text}"
            case ir.For(name, start, stop, body, step):
                lowest, end, stride_text = (self.expression(bound) for bound in (start, stop, step))
                if statement.unroll or not isinstance(stop, int):
                    yield f"#pragma unroll {statement.unroll or 1}"
                yield f"for (i64 {name.text} = {lowest}; {name.text} < {end}; {name.text} += {stride_text}) {{"
                yield from self.block(body)
                yield "}"
            case ir.If(test, body):
                yield f"if ({self.expression(test)}) {{"
                yield from self.block(body)
                yield "}"
            case ir.Lanes(_, active, body, idle):
                bounds = (("<", active), (">=", idle))
                tests = [f"lane {test} {self.expression(bound)}" for test, bound in bounds if bound is not None]
                outer, self.masked = self.masked, bool(tests)
                yield "{"
                if tests:
                    yield f"  const bool active = {' && '.join(tests)};"
                yield from self.block(body)
                yield "}"
                self.masked = outer

    def store_sums(self, statement: ir.StoreSums) -> Iterator[str]:
        # Each round halves the number of values, and lane n ends with the sum of value n.
        values = [self.expression(value) for value in statement.values]
        yield "{"
        for bit in (1, 2, 4, 8, 16) if any(value != 0.0 for value in statement.values) else ():
            pairs = [values[at : at + 2] for at in range(0, len(values), 2)]
            values = [f"fold{bit}_{n}" for n in range(len(pairs))]
            for name, pair in zip(values, pairs, strict=True):
                yield f"  const real {name} = fold({', '.join(pair)}, {bit}{', lane' if len(pair) == 2 else ''});"
        target = f"{statement.pointer}[{_element(statement.offset, 1)}]"
        yield f"  if (lane < {len(statement.values)}) {target} {'+=' if statement.add else '='} {values[0]};"
        yield "}"


def _element(offset: int, stride: int) -> str:
    lane = {0: [], 1: ["lane"]}.get(stride, [f"lane * {stride}"])
    return " + ".join(lane + ([str(offset)] if offset or not lane else []))

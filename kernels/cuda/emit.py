"""Prints a Kernel as self-contained CUDA source, with one warp for each task and column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .. import ir
from ..tuning import Tuning

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "and": "&&"}
_PRECEDENCE = {"and": 0, "lt": 1, "le": 1, "add": 2, "sub": 2, "mul": 3, "div": 3}

_PRELUDE = """\
typedef {real} real;
typedef long long i64;

static __device__ __forceinline__ i64 lesser(i64 a, i64 b) {{ return a < b ? a : b; }}
static __device__ __forceinline__ i64 greater(i64 a, i64 b) {{ return a < b ? b : a; }}

static __device__ __forceinline__ void prefetch(const real* address) {{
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


def geometry(columns: int, tasks: int, tuning: Tuning) -> tuple[tuple[int, int], int]:
    """The grid, and the threads in a block."""
    abreast = _abreast(columns, tuning)
    return (-(-tasks * abreast // tuning.warps_per_block), -(-columns // abreast)), 32 * tuning.warps_per_block


def _abreast(columns: int, tuning: Tuning) -> int:
    return max(min(tuning.columns_abreast, columns), -(-columns // 65535))


def emit(kernels: Sequence[ir.Kernel], itemsize: int, tuning: Tuning) -> str:
    printer = _Printer(itemsize)
    texts = ["\n".join(printer.kernel(kernel, tuning)) + "\n" for kernel in kernels]
    return "\n".join([_PRELUDE.format(real="float" if itemsize == 4 else "double"), *texts])


class _Printer:
    def __init__(self, itemsize: int) -> None:
        self.itemsize = itemsize
        self.masked = False
        self.writes: frozenset[str] = frozenset()
        self.written: set[str] = set()

    def kernel(self, kernel: ir.Kernel, tuning: Tuning) -> Iterator[str]:
        parameters = kernel.parameters
        self.writes = kernel.writes
        threads, abreast = 32 * tuning.warps_per_block, _abreast(kernel.columns, tuning)
        blocks = max(1, 65536 // (threads * tuning.registers * self.itemsize // 4))
        declarations = [
            *(f"const real* __restrict__ {name}" for name in parameters.reads),
            *(f"real* __restrict__ {name}" for name in parameters.writes),
            *(f"const int* __restrict__ {name}" for name in parameters.lookups),
            *(f"const i64 {name}" for name in parameters.scalars),
        ]
        yield f'extern "C" __global__ void __launch_bounds__({threads}, {blocks}) {kernel.name}('
        yield ",\n".join(f"    {declaration}" for declaration in declarations) + ") {"
        yield "  const int lane = threadIdx.x % 32;"
        yield f"  const i64 warp = (i64)blockIdx.x * {tuning.warps_per_block} + threadIdx.x / 32;"
        yield f"  const i64 task = warp / {abreast};"
        yield f"  const i64 column = (i64)blockIdx.y * {abreast} + warp % {abreast}, column_end = column + 1;"
        tasks = " + ".join(ir.task_counts(kernel.index, kernel.walks))
        yield f"  if (task >= {tasks}) return;"
        yield from self.block(kernel.body)
        yield "}"

    def block(self, body: Sequence[ir.Statement]) -> Iterator[str]:
        return (f"  {line}" for statement in body for line in self.statement(statement))

    def expression(self, expr: ir.Expr, outer: int = 0) -> str:
        match expr:
            case int():
                return str(expr)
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
            case ir.Op("fma" | "min" | "max" as kind, args):
                function = {"min": "lesser", "max": "greater", "fma": "fmaf" if self.itemsize == 4 else "fma"}[kind]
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
                yield f"{'' if buffer in self.writes else 'const '}real* {name} = {buffer} + ({self.expression(at)});"
            case ir.Load(pointer, stride, targets):
                for offset, name in targets:
                    at_lane = _element(offset, stride)
                    # The read-only path may not see what this kernel writes.
                    load = f"{pointer}[{at_lane}]" if pointer in self.written else f"__ldg({pointer} + {at_lane})"
                    yield f"const real {name.text} = {f'active ? {load} : 0' if self.masked and stride else load};"
            case ir.Store(pointer, stride, sources, add):
                for offset, source in sources:
                    target = f"{pointer}[{_element(offset, stride)}]"
                    yield f"{guard}{target} {'+=' if add else '='} {self.expression(source)};"
            case ir.StoreSums():
                yield from self.store_sums(statement)
            case ir.Prefetch(pointer, offset, stride):
                yield f"{guard}prefetch({pointer} + {_element(offset, stride)});"
            case ir.Comment(text):
                yield f"// {text}"
            case ir.For(name, start, stop, body, step):
                lowest, end, stride_text = (self.expression(bound) for bound in (start, stop, step))
                if not isinstance(stop, int):
                    yield "#pragma unroll 1"
                yield f"for (i64 {name.text} = {lowest}; {name.text} < {end}; {name.text} += {stride_text}) {{"
                yield from self.block(body)
                yield "}"
            case ir.If(test, body):
                yield f"if ({self.expression(test)}) {{"
                yield from self.block(body)
                yield "}"
            case ir.Lanes(_, active, body):
                self.masked = active is not None
                yield "{"
                if active is not None:
                    yield f"  const bool active = lane < {self.expression(active)};"
                yield from self.block(body)
                yield "}"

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

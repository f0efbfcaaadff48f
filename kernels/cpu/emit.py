"""Prints Kernels as LLVM IR with explicit vectors.

A module's entry point is `void run(i64 *table, i64 worker)`. The table holds the arguments that
`table_names` lists, and then SHARING numbers for each kernel. Any number of threads may call it with one table.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import count

from .. import ir
from ..dtypes import computing_size
from ..plan import WORKSPACE, Plan
from ..tiles import run_of_tasks
from . import halves

_INTEGER = {"add": "add nsw", "sub": "sub nsw", "mul": "mul nsw", "div": "udiv"}
_TEST = {"lt": "icmp slt i64", "le": "icmp sle i64", "and": "and i1"}

SHARING = 4
"""Runs of tasks (0 skips the kernel), spans of columns, and two counters that start at zero: see share.ll."""


def table_names(plan: Plan) -> list[str]:
    """The Plan's addresses, then every integer."""
    scalars = (name for launch in plan.launches for name in launch.parameters.scalars)
    return list(dict.fromkeys((*plan.addresses, *(buffer.name for buffer in plan.buffers), *scalars)))


def emit(plan: Plan, kernels: Sequence[ir.Kernel]) -> str:
    """A module that runs the kernels in order."""
    slots = {name: at for at, name in enumerate(table_names(plan))}
    declarations: set[str] = set()
    functions = [
        _Function(kernel, plan, declarations).text(slots, {b.name for b in plan.buffers}) for kernel in kernels
    ]
    entry = ["define void @run(ptr %table, i64 %worker) nounwind {"]
    for n, kernel in enumerate(kernels):
        entry.append(f"  %sharing{n} = getelementptr i64, ptr %table, i64 {len(slots) + SHARING * n}")
        entry.append(
            f"  call void @share(ptr @{kernel.name}, ptr %table, ptr %sharing{n}, i64 {kernel.columns}, i64 %worker)"
        )
    # Without alignstack, spilled vectors straddle cache lines.
    attributes = 'attributes #0 = { nounwind alignstack=64 "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
    share = files(__package__).joinpath("share.ll").read_text(encoding="utf-8")
    return "\n".join([*functions, *entry, "  ret void\n}", share, *sorted(declarations), attributes, ""])


def _mask(indices: Iterable[int]) -> str:
    items = [f"i32 {index}" for index in indices]
    return f"<{len(items)} x i32> <{', '.join(items)}>"


class _Function:
    def __init__(self, kernel: ir.Kernel, plan: Plan, declarations: set[str]) -> None:
        self.kernel = kernel
        self.dtype, self.itemsize = plan.dtype, computing_size(plan.dtype)
        self.real = "float" if self.itemsize == 4 else "double"
        self.halves = set(plan.halves)
        self.declarations = declarations
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.numbers = count()
        self.values: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.lanes = 1
        self.active: str | None = None
        self.idle: str | None = None

    def text(self, slots: Mapping[str, int], scratch: Container[str]) -> str:
        parameters = self.kernel.parameters
        for name in (WORKSPACE, *parameters.names):
            address = self.put(f"getelementptr i64, ptr %arguments, i64 {slots[name]}")
            integer = name in parameters.scalars or name in scratch
            self.values[name] = self.put(f"load {'i64' if integer else 'ptr'}, ptr {address}")
            if name in scratch:
                self.values[name] = self.put(f"getelementptr i8, ptr {self.values[WORKSPACE]}, i64 {self.values[name]}")
        runs = ir.Name("runs")
        given = [name.text for name in (ir.PART, runs, ir.COLUMN, ir.COLUMN_END, ir.WORKER)]
        self.values |= {name: f"%{name}" for name in given}
        self.block(run_of_tasks(self.kernel, runs))
        head = f"define void @{self.kernel.name}(ptr %arguments, {', '.join(f'i64 %{n}' for n in given)}) #0 {{"
        return "\n".join([head, *self.entry, *self.lines, "  ret void", "}"])

    def put(self, instruction: str) -> str:
        result = f"%v{next(self.numbers)}"
        self.lines.append(f"  {result} = {instruction}")
        return result

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})")
        return f"call {result} @llvm.{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"

    def vector(self, width: int | None = None) -> str:
        return f"<{width or self.lanes} x {self.real}>"

    def type_of(self, expr: ir.Expr) -> str:
        return f"<{self.lanes} x double>" if ir.is_wide(expr) else self.vector() if ir.is_real(expr) else "i64"

    def suffix(self, width: int) -> str:
        return f"v{width}{'i' if self.itemsize == 2 else 'f'}{8 * self.itemsize}"

    def shuffle(self, width: int, first: str, second: str, indices: Iterable[int]) -> str:
        return self.put(f"shufflevector {self.vector(width)} {first}, {self.vector(width)} {second}, {_mask(indices)}")

    def splat(self, kind: str, value: str, width: int) -> str:
        one = self.put(f"insertelement <{width} x {kind}> poison, {kind} {value}, i32 0")
        return self.put(
            f"shufflevector <{width} x {kind}> {one}, <{width} x {kind}> poison, <{width} x i32> zeroinitializer"
        )

    def expression(self, expr: ir.Expr) -> str:
        match expr:
            case int():
                return str(expr)
            case float():
                rounded = struct.unpack("f", struct.pack("f", expr))[0] if self.itemsize == 4 else expr
                return f"splat ({self.real} 0x{struct.pack('>d', rounded).hex()})"
            case ir.Name(text):
                if text in self.variables:
                    return self.put(f"load {self.type_of(expr)}, ptr {self.variables[text]}")
                return self.values[text]
            case ir.Lookup(buffer, at, True):
                return self.put(
                    f"fptosi {self.real} {self.put(f'load {self.real}, ptr {self.address(buffer, at)}')} to i64"
                )
            case ir.Lookup(buffer, at):
                address = self.put(f"getelementptr i32, ptr {self.values[buffer]}, i64 {self.expression(at)}")
                return self.put(f"sext i32 {self.put(f'load i32, ptr {address}')} to i64")
        args = [self.expression(arg) for arg in expr.args]
        if expr.kind in ("fma", "floor"):
            vector, name = self.vector(), "fmuladd" if expr.kind == "fma" else "floor"
            return self.put(self.call(vector, f"{name}.{self.suffix(self.lanes)}", *((vector, arg) for arg in args)))
        if expr.kind == "if_below":
            vector = self.vector()
            test = self.put(f"fcmp olt {vector} {args[0]}, {args[1]}")
            return self.put(f"select <{self.lanes} x i1> {test}, {vector} {args[2]}, {vector} {args[3]}")
        if expr.kind in ("widen", "narrow"):
            cast = "bitcast" if self.itemsize == 8 else "fpext" if expr.kind == "widen" else "fptrunc"
            return self.put(f"{cast} {self.type_of(expr.args[0])} {args[0]} to {self.type_of(expr)}")
        if ir.is_real(expr):
            return self.put(f"f{expr.kind} {self.type_of(expr)} {', '.join(args)}")
        if expr.kind in ("min", "max"):
            return self.put(self.call("i64", f"s{expr.kind}.i64", *(("i64", arg) for arg in args)))
        if expr.kind == "select":
            return self.put(f"select i1 {args[0]}, i64 {args[1]}, i64 {args[2]}")
        return self.put(f"{_TEST.get(expr.kind) or _INTEGER[expr.kind] + ' i64'} {args[0]}, {args[1]}")

    def address(self, pointer: str, at: ir.Expr) -> str:
        element = "i16" if pointer in self.halves else self.real
        return self.put(f"getelementptr {element}, ptr {self.values[pointer]}, i64 {self.expression(at)}")

    @contextmanager
    def as_bits(self) -> Iterator[None]:
        """Move 16-bit numbers as integers."""
        self.real, self.itemsize = "i16", 2
        yield
        self.real, self.itemsize = "float", 4

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(name, value, mutable=False):
                self.values[name.text] = self.expression(value)
            case ir.Let(name, value):
                self.variables[name.text] = f"%v{next(self.numbers)}"
                self.entry.append(f"  {self.variables[name.text]} = alloca {self.type_of(name)}")
                self.statement(ir.Set(name, value))
            case ir.Set(name, value):
                self.do(f"store {self.type_of(name)} {self.expression(value)}, ptr {self.variables[name.text]}")
            case ir.Pointer(name, buffer, at):
                self.values[name] = self.address(buffer, at)
                (self.halves.add if buffer in self.halves else self.halves.discard)(name)
            case ir.Branch(name, test, first, second):
                options = self.address(*first), self.address(*second)
                self.values[name] = self.put(f"select i1 {self.expression(test)}, ptr {options[0]}, ptr {options[1]}")
            case ir.Load(pointer, stride, targets) if pointer in self.halves:
                with self.as_bits():
                    loaded = self.load(pointer, stride, [offset for offset, _ in targets])
                for (_, name), bits in zip(targets, loaded, strict=True):
                    self.values[name.text] = halves.unpack(self.put, self.dtype, self.lanes, bits)
            case ir.Store(pointer, stride, sources, False) if pointer in self.halves:
                values = [halves.pack(self.put, self.dtype, self.lanes, self.expression(v)) for _, v in sources]
                with self.as_bits():
                    self.store(pointer, stride, [offset for offset, _ in sources], values)
            case ir.Store(pointer) | ir.StoreSums(pointer) if pointer in self.halves:
                raise AssertionError(f"{self.kernel.name} would sum in the 16-bit {pointer}")
            case ir.Load(pointer, stride, targets):
                loaded = self.load(pointer, stride, [offset for offset, _ in targets])
                self.values |= {name.text: value for (_, name), value in zip(targets, loaded, strict=True)}
            case ir.Store(pointer, stride, sources, add):
                offsets = [offset for offset, _ in sources]
                values = [self.expression(source) for _, source in sources]
                if add:
                    pairs = zip(self.load(pointer, stride, offsets), values, strict=True)
                    values = [self.put(f"fadd {self.vector()} {old}, {new}") for old, new in pairs]
                self.store(pointer, stride, offsets, values)
            case ir.StoreSums():
                self.store_sums(statement)
            case ir.Prefetch(pointer, offset, _, near):
                hints = (("i32", "0"), ("i32", "3" if near else "2"), ("i32", "1"))  # read, locality, data
                self.do(self.call("void", "prefetch.p0", ("ptr", self.address(pointer, offset)), *hints))
            case ir.Comment(text):
                self.do(f"; {text}")
            case ir.For():
                self.loop(statement)
            case ir.If(test, body):
                label = f"if{next(self.numbers)}"
                self.do(f"br i1 {self.expression(test)}, label %{label}, label %{label}.end")
                self.lines.append(f"{label}:")
                self.block(body)
                self.do(f"br label %{label}.end")
                self.lines.append(f"{label}.end:")
            case ir.Lanes(lanes, active, body, idle):
                outer = self.lanes, self.active, self.idle
                self.lanes, active = lanes, lanes if active is None and idle is not None else active
                self.active, self.idle = (None if bound is None else self.expression(bound) for bound in (active, idle))
                self.block(body)
                self.lanes, self.active, self.idle = outer

    def block(self, body: Sequence[ir.Statement]) -> None:
        for statement in body:
            self.statement(statement)

    def loop(self, loop: ir.For) -> None:
        label = f"for{next(self.numbers)}"
        start, stop, step = map(self.expression, (loop.start, loop.stop, loop.step))
        self.do(f"br label %{label}.start")
        self.lines.append(f"{label}.start:")
        enter = "true" if loop.nonempty else self.put(f"icmp slt i64 {start}, {stop}")
        self.do(f"br i1 {enter}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}:")
        at = self.values[loop.name.text] = self.put(f"phi i64 [{start}, %{label}.start], [%{label}.at, %{label}.next]")
        self.block(loop.body)
        self.do(f"br label %{label}.next")
        self.lines.append(f"{label}.next:")
        self.do(f"%{label}.at = add nsw i64 {at}, {step}")
        self.do(f"br i1 {self.put(f'icmp slt i64 %{label}.at, {stop}')}, label %{label}, label %{label}.end")
        self.lines.append(f"{label}.end:")

    def active_mask(self, repeat: int = 1) -> tuple[str, str]:
        """A mask with `repeat` bits for each lane."""
        width = self.lanes * repeat
        if self.active is None:
            return f"<{width} x i1>", "splat (i1 true)"
        lanes = _mask(at // repeat for at in range(width))

        def compared(test: str, bound: str) -> str:
            return self.put(f"icmp {test} {lanes}, {self.splat('i32', self.put(f'trunc i64 {bound} to i32'), width)}")

        mask = compared("slt", self.active)
        if self.idle is not None:
            mask = self.put(f"and <{width} x i1> {mask}, {compared('sge', self.idle)}")
        return f"<{width} x i1>", mask

    def is_block(self, stride: int, offsets: Sequence[int]) -> bool:
        return stride <= ir.INTERLEAVED_AT_ONCE and list(offsets) == list(range(offsets[0], offsets[0] + stride))

    def load(self, pointer: str, stride: int, offsets: Sequence[int]) -> list[str]:
        lanes, alignment = self.lanes, ("i32", str(self.itemsize))
        if stride == 0:
            scalars = (self.put(f"load {self.real}, ptr {self.address(pointer, offset)}") for offset in offsets)
            return [self.splat(self.real, scalar, lanes) for scalar in scalars]

        def run(offset: int) -> str:
            vector, address = self.vector(lanes * stride), self.address(pointer, offset)
            if self.active is None:
                return self.put(f"load {vector}, ptr {address}, align {self.itemsize}")
            arguments = ("ptr", address), alignment, self.active_mask(stride), (vector, "zeroinitializer")
            return self.put(self.call(vector, f"masked.load.{self.suffix(lanes * stride)}.p0", *arguments))

        def gather(offset: int) -> str:
            arguments = self.lane_addresses(pointer, offset, stride), alignment, self.active_mask()
            name = f"masked.gather.{self.suffix(lanes)}.v{lanes}p0"
            return self.put(self.call(self.vector(), name, *arguments, (self.vector(), "zeroinitializer")))

        if stride == 1:
            return [run(offset) for offset in offsets]
        if not self.is_block(stride, offsets):
            return [gather(offset) for offset in offsets]
        block = run(offsets[0])
        return [self.shuffle(lanes * stride, block, "poison", range(c, lanes * stride, stride)) for c in range(stride)]

    def store(self, pointer: str, stride: int, offsets: Sequence[int], values: Sequence[str]) -> None:
        lanes, alignment = self.lanes, ("i32", str(self.itemsize))
        if stride > 1 and self.is_block(stride, offsets):
            offsets, values = offsets[:1], [self.interleave(values)]
        elif stride > 1:
            for offset, value in zip(offsets, values, strict=True):
                arguments = (self.vector(), value), self.lane_addresses(pointer, offset, stride), alignment
                name = f"masked.scatter.{self.suffix(lanes)}.v{lanes}p0"
                self.do(self.call("void", name, *arguments, self.active_mask()))
            return
        vector = self.vector(lanes * stride)
        for offset, value in zip(offsets, values, strict=True):
            address = self.address(pointer, offset)
            if self.active is None:
                self.do(f"store {vector} {value}, ptr {address}, align {self.itemsize}")
            else:
                arguments = (vector, value), ("ptr", address), alignment
                name = f"masked.store.{self.suffix(lanes * stride)}.p0"
                self.do(self.call("void", name, *arguments, self.active_mask(stride)))

    def lane_addresses(self, pointer: str, offset: int, stride: int) -> tuple[str, str]:
        offsets = _mask(range(0, self.lanes * stride, stride))
        return f"<{self.lanes} x ptr>", self.put(
            f"getelementptr {self.real}, ptr {self.address(pointer, offset)}, {offsets}"
        )

    def interleave(self, values: Sequence[str]) -> str:
        joined, width = list(values), self.lanes
        while len(joined) > 1:
            pairs = zip(joined[::2], [*joined[1::2], "poison"], strict=False)
            joined = [self.shuffle(width, first, second, range(2 * width)) for first, second in pairs]
            width *= 2
        order = (c * self.lanes + lane for lane in range(self.lanes) for c in range(len(values)))
        return self.shuffle(width, joined[0], "poison", order)

    def store_sums(self, statement: ir.StoreSums) -> None:
        # Each round halves the lanes that a value takes, and packs two vectors into one.
        values = [self.expression(value) for value in statement.values]
        for _ in range(self.lanes.bit_length() - 1):
            merged = []
            for first, second in zip(values[::2], [*values[1::2], "zeroinitializer"], strict=False):
                even, odd = (self.shuffle(self.lanes, first, second, range(n, 2 * self.lanes, 2)) for n in (0, 1))
                merged.append(self.put(f"fadd {self.vector()} {even}, {odd}"))
            values = merged
        vector = self.vector(len(statement.values))
        sums = self.shuffle(self.lanes, values[0], "poison", range(len(statement.values)))
        address = self.address(statement.pointer, statement.offset)
        if statement.add != 0:
            old = self.put(f"load {vector}, ptr {address}, align {self.itemsize}")
            # A mask, because a select would become a branch.
            count, bits = len(statement.values), f"i{8 * self.itemsize}"
            mask = self.splat(bits, self.put(f"sext i1 {self.expression(statement.add)} to {bits}"), count)
            mask = self.put(f"freeze <{count} x {bits}> {mask}")
            kept = self.put(
                f"and <{count} x {bits}> {mask}, {self.put(f'bitcast {vector} {old} to <{count} x {bits}>')}"
            )
            old = self.put(f"bitcast <{count} x {bits}> {kept} to {vector}")
            sums = self.put(f"fadd {vector} {old}, {sums}")
        self.do(f"store {vector} {sums}, ptr {address}, align {self.itemsize}")

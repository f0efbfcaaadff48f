"""Prints expressions as CUDA source, and keeps track of what is known of each integer.

A GPU has no 64-bit integer instructions. Rows and positions fit 32 bits and are kept so; sums and products widen.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..ir import kernel

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "and": "&&"}
_PRECEDENCE = {"and": 0, "lt": 1, "le": 1, "add": 2, "sub": 2, "mul": 3, "div": 3}


class _Known(NamedTuple):
    int32: bool = False
    multiple: int = 1


class Expressions:
    def __init__(self, itemsize: int) -> None:
        self.itemsize = itemsize
        self._known = dict.fromkeys((kernel.THREAD, kernel.COLUMN, kernel.COLUMN_END), _Known(int32=True))

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self._known)
        yield
        self._known = outer

    def declare(self, name: kernel.Name, value: kernel.Expr, mutable: bool) -> str:
        """Notes a variable, and returns its type."""
        if name.real:
            return "double" if name.wide else "real"
        if mutable:
            self._known[name] = _Known(isinstance(value, kernel.Op) and value.kind == "int32")
        else:
            self._known[name] = _Known(self.is_int32(value), self.multiple(value))
        return "int" if self._known[name].int32 else "i64"

    def declare_counter(self, loop: kernel.For) -> str:
        small = self.is_int32(loop.start) and self.is_int32(loop.stop) and loop.step == 1
        self._known[loop.name] = _Known(small, math.gcd(self.multiple(loop.start), self.multiple(loop.step)))
        return "int" if small else "i64"

    def is_int32(self, expr: kernel.Expr) -> bool:
        match expr:
            case int():
                return abs(expr) < 1 << 31
            case kernel.Name():
                return self._known.get(expr, _Known()).int32
            case kernel.Op("min" | "max" | "div", args) | kernel.Op("select", (_, *args)):
                return all(map(self.is_int32, args))
        return isinstance(expr, kernel.Lookup) or (isinstance(expr, kernel.Op) and expr.kind == "int32")

    def multiple(self, expr: kernel.Expr) -> int:
        """A number that an integer is sure to be a multiple of. Zero is a multiple of all."""
        match expr:
            case int():
                return abs(expr)
            case kernel.Name():
                return self._known.get(expr, _Known()).multiple
            case kernel.Op("mul", args):
                return math.prod(map(self.multiple, args))
            case kernel.Op("add" | "sub" | "min" | "max" | "int32", args):
                return math.gcd(*map(self.multiple, args))
        return 1

    def expression(self, expr: kernel.Expr, outer: int = 0) -> str:
        match expr:
            case int():
                return str(expr)
            case float() if not math.isfinite(expr):
                return f"(real)__uint_as_float({struct.unpack('I', struct.pack('f', expr))[0]:#x}u)"
            case float():
                return f"{expr!r}f" if self.itemsize == 4 else repr(expr)
            case kernel.Name(text):
                return text
            case kernel.Lookup(buffer, at, real):
                return f"{'(int)' * real}__ldg({buffer} + {self.expression(at, 3)})"
            case kernel.Op("neg", (value,)):
                return f"-{self.expression(value, 4)}"
            case kernel.Op("int32", (value,)) if self.is_int32(value):
                return self.expression(value, outer)
            case kernel.Op("widen" | "narrow" | "int32" as kind, (value,)):
                return f"({ {'widen': 'double', 'narrow': 'real', 'int32': 'int'}[kind] }){self.expression(value, 4)}"
            case kernel.Op("select", args):
                return "({} ? {} : {})".format(*map(self.expression, args))
            case kernel.Op("if_below", args):
                return "({} < {} ? {} : {})".format(*(self.expression(arg, 2) for arg in args))
            case kernel.Op("fma" | "floor" as kind, args):
                return f"{kind}{'f' * (self.itemsize == 4)}({', '.join(map(self.expression, args))})"
            case kernel.Op("min" | "max" as kind, args):
                function = ("lesser" if kind == "min" else "greater") + "32" * self.is_int32(expr)
                return f"{function}({', '.join(map(self.expression, args))})"
        (first, second), level = expr.args, _PRECEDENCE[expr.kind]
        cast = ""
        if expr.kind in ("add", "sub", "mul") and not kernel.is_real(expr) and self.is_int32(first):
            # A row that is multiplied by a stride is never negative, and unsigned it takes two instructions fewer.
            by_stride = expr.kind == "mul" and isinstance(second, kernel.Name) and second.text.endswith("_stride")
            cast = "(unsigned)" if by_stride else "(i64)" * self.is_int32(second)
        left = cast + self.expression(first, 4 if cast else level)
        text = f"{left} {_INFIX[expr.kind]} {self.expression(second, level + 1)}"
        return f"({text})" if level < outer else text

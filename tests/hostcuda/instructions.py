"""One PTX instruction as C. Anything unknown raises KeyError on the way, and becomes code that fails."""

import re

# The numbers are the operands after the first. `n` is the type's bits, and `f` the suffix of its libm functions.
_FORMULAS = {
    "mov": "{0}",
    "cvta": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "div": "{1} ? {0} / {1} : -1",
    "rem": "{1} ? {0} % {1} : -1",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - 64 + {n} : {n}",
    "prmt": "prmt((u64){1} << 32 | {0}, {2})",
    "bfi": "{1} & ~((1ull << (u8){3}) - 1 << (u8){2}) | ({0} & (1ull << (u8){3}) - 1) << (u8){2}",
    "exch": "{1}",
    "cas": "{0} == {1} ? {2} : {0}",
}
_FLOAT_FORMULAS = _FORMULAS | {
    "div": "{0} / {1}",
    "abs": "fabs({0})",
    "min": "fmin({0}, {1})",
    "max": "fmax({0}, {1})",
    "fma": "fma{f}({0}, {1}, {2})",
    "sqrt": "sqrt({0})",
    "rsqrt": "1 / sqrt({0})",
    "rcp": "1 / {0}",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "tanh": "tanh({0})",
    "copysign": "copysign({1}, {0})",
}
_TESTS = {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "lo": "<",
    "ls": "<=",
    "hi": ">",
    "hs": ">=",
}
_ROUNDINGS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_PAST_L1 = {"L1::no_allocate", "cg", "cv", "volatile"}
_SOURCE_LANES = {"up": "l - b", "down": "l + b", "bfly": "l ^ b", "idx": "l & s | b & ~s"}


class Scope:
    """The names of one function. Each register gets a slot of the thread's frame when it is first used."""

    def __init__(self, symbols, sites):
        self.symbols, self.sites, self.declared, self.branch_targets = symbols, sites, set(), {}
        self.slots = self.waits = 0
        self._registers = {}

    def reserve(self, count):
        self.slots += count
        return self.slots - count

    def _register(self, name):
        if name not in self._registers:
            self._registers[name] = self.reserve(1)
        return f"r[{self._registers[name]}]"

    def get(self, operand, kind):
        if operand[0] == "!":
            return f"(!{self.get(operand[1:], kind)})"
        if re.match("0[fd]", operand):
            return f"(R){{.u64 = 0x{operand[2:]}}}.{kind}"
        if re.match(r"-?\d", operand):
            return f"(({kind}){operand}{'' if '.' in operand else 'LL'})"
        if operand in self.symbols or operand == "WARP_SZ":
            return f"(({kind})(u64){self.symbols.get(operand, 32)})"
        if re.fullmatch(r"%(n?(tid|ctaid)\.[xyz]|laneid)", operand):
            return f"(({kind})t->{operand[1:]})"
        if operand in ("%clock", "%clock64"):
            return f"(({kind})cycles())"
        if operand[0] == "%" and operand.rstrip("0123456789") not in self.declared:
            raise KeyError(operand)
        return f"{self._register(operand)}.{kind}"

    def put(self, name, kind, value):
        # Integers are extended, as a load or a conversion may fill a wider register.
        value = f"({value}) & 1" if kind == "pred" else value
        return f"{self._register(name)}.{kind if kind[0] == 'f' else 'u64'} = ({kind})({value});"

    def wait(self, state):
        self.waits += 1
        return f"t->resume = &&wait{self.waits}; return {state}; wait{self.waits}:;"


class Instruction:
    """Such as `@%p1 ld.global.f32 %f1, [%rd1+4]`: a guard, a name, words, and operands."""

    def __init__(self, scope, text):
        self.scope, self.get, self.put = scope, scope.get, scope.put
        self.guard, self.opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
        self.name, *self.words = self.opcode.split(".")
        self.out, *self.given = re.findall(r"\{.*?\}|\(.*?\)|\[.*?\]|[^,\s]+", rest) or [""]
        types = [word for word in self.words if re.fullmatch(r"([usfb]|bf)\d+|pred", word)]
        self.kinds = [re.sub(r"^b(?=\d)", "u", word) for word in types] or ["u32"]
        self.kind = self.kinds[-1]
        self.bits, self.real = int(re.sub(r"\D", "", self.kind) or 1), self.kind[0] == "f"

    def code(self):
        try:
            saturates = "sat" in self.words or self.kind == "bf16"
            if "cc" in self.words or "16x2" in self.opcode or (saturates and self.name != "cvt") or self.bits > 64:
                raise KeyError(self.opcode)
            code = getattr(self, f"_{self.name}", self._formula)()
        except KeyError:
            code = f'return fault("cannot run {self.opcode}");'
        for mode in _ROUNDINGS.keys() & self.words:
            code = f"fesetround({_ROUNDINGS[mode]}); {code} fesetround(FE_TONEAREST);"
        return f"if ({self.get(self.guard, 'pred')}) {{ {code} }}" if self.guard else f"{{ {code} }}"

    def _values(self):
        return [self.get(operand, self.kind) for operand in self.given]

    def _apply(self, name, values):
        formula = (_FLOAT_FORMULAS if self.real else _FORMULAS)[name]
        return formula.format(*values, n=self.bits, f="f" * (self.bits == 32))

    def _formula(self):
        return self.put(self.out, self.kind, self._apply(self.name, self._values()))

    # Memory.

    def _pointer(self, operand, count, access):
        """Declares `p`, the address of `count` elements."""
        base, _, offset = operand[1:-1].replace(" ", "").partition("+")
        narrow = "(u32)" * ("shared" in self.words)
        code = f"{self.kind}* p = (void*)(u64){narrow}({self.get(base, 'u64')} + {offset or 0});"
        if count > 1 and "param" not in self.words:
            code += f'if ((u64)p % {count * self.bits // 8}) return fault("misaligned {self.opcode}");'
        if self.scope.sites and not {"shared", "local", "param", "const"} & {*self.words}:
            code += f"t->access({next(self.scope.sites)}, (u64)p, {count * self.bits // 8}, {access});"
        return code

    def _ld(self):
        targets = _parts(self.out)
        loads = [self.put(target, self.kind, f"p[{at}]") for at, target in enumerate(targets)]
        access = "UNCACHED_LOAD" if _PAST_L1 & {*self.words} else "LOAD"
        return self._pointer(self.given[0], len(targets), access) + "".join(loads)

    _ldu = _ld

    def _st(self):
        stores = [f"p[{at}] = {self.get(source, self.kind)};" for at, source in enumerate(_parts(self.given[0]))]
        return self._pointer(self.out, len(stores), "STORE") + "".join(stores)

    def _atom(self):
        """Threads never run at once, so it is a plain update."""
        out, (address, *given) = (self.out, self.given) if self.name == "atom" else ("_", [self.out, *self.given])
        operation = self.words[-3 if "noftz" in self.words else -2]
        new = self._apply(operation, ["old", *(self.get(operand, self.kind) for operand in given)])
        update = f"{self.kind} old = *p; *p = {new};"
        return self._pointer(address, 1, "ATOMIC") + update + self.put(out, self.kind, "old")

    _red = _atom

    def _prefetch(self):
        return self._pointer(self.out, 1, "PREFETCH") if self.scope.sites else ""

    def _fence(self):
        return ""

    _membar = _fence

    # Control.

    def _bra(self):
        return f"goto {self.out};"

    def _brx(self):
        cases = [f"case {at}: goto {label};" for at, label in enumerate(self.scope.branch_targets[self.given[0]])]
        return f"switch ({self.get(self.out, 'u32')}) {{ {' '.join(cases)} }}"

    def _ret(self):
        return "return DONE;"

    _exit = _ret

    def _call(self):
        returns = self.out[0] == "("
        results, (callee, *rest) = (_parts(self.out), self.given) if returns else ([], [self.out, *self.given])
        addresses = ", ".join(self.scope.symbols[name] for name in results + _parts("".join(rest)))
        return f"if ({self.scope.symbols[callee]}(t, (void*[]){{{addresses}}}) != DONE) return FAULT;"

    def _bar(self):
        if "sync" not in self.words or self.given:
            raise KeyError(self.opcode)
        return self.scope.wait("AT_WARP" if "warp" in self.words else "AT_BLOCK")

    _barrier = _bar

    # Exchanges within a warp.

    def _exchange(self, read):
        """Every lane posts its value, then reads, and only then may any post again."""
        post = f"t->posted[t->laneid] = {self.get(self.given[0], self.kind)};"
        return post + self.scope.wait("AT_WARP") + read + self.scope.wait("AT_WARP")

    def _shfl(self):
        # The names are those of PTX's manual: the lane, its two operands, and the mask of its segment.
        out, _, flag = self.out.partition("|")
        b, c = (self.get(operand, "u32") for operand in self.given[1:3])
        return self._exchange(
            f"int l = t->laneid, b = {b} & 31, c = {c}, s = c >> 8 & 31, from = {_SOURCE_LANES[self.words[1]]},"
            f" inside = from {'>=' if 'up' in self.words else '<='} (l & s | c & 31 & ~s);"
            + self.put(out, self.kind, "t->posted[inside ? from : l]")
            + (self.put(flag, "pred", "inside") if flag else "")
        )

    def _match(self):
        if "all" in self.words:
            raise KeyError(self.opcode)
        lanes = f"match(t->posted, t->posted[t->laneid], {self.get(self.given[1], 'u32')})"
        return self._exchange(self.put(self.out, "u32", lanes))

    def _vote(self):
        against = f"match(t->posted, 0, {self.get(self.given[1], 'u32')})"
        ballot = f"({self.get(self.given[1], 'u32')} & ~{against})"
        result = {"ballot": ballot, "any": f"{ballot} != 0", "all": f"!{against}"}[self.words[1]]
        read, self.kind = self.put(self.out, self.kind, result), "pred"
        return self._exchange(read)

    # Arithmetic that no formula covers.

    def _mov(self):
        """With braces, it splits a register into pieces or joins them."""
        splits, source = "{" in self.out, self.given[0]
        if not splits and "{" not in source:
            return self._formula()
        names = _parts(self.out if splits else source)
        width = self.bits // len(names)
        pieces, kind = zip(names, range(0, self.bits, width), strict=True), f"u{width}"
        if splits:
            return "".join(self.put(name, kind, f"{self.get(source, self.kind)} >> {at}") for name, at in pieces)
        return self.put(self.out, self.kind, " | ".join(f"(u64){self.get(name, kind)} << {at}" for name, at in pieces))

    def _cvt(self):
        value, to = self.get(self.given[0], self.kind.replace("bf", "u")), self.kinds[0]
        if self.kind == "bf16":
            value = f"(R){{.u32 = {value} << 16}}.f32"
        if self.words[0] in _TO_INTEGER:
            value = f"{_TO_INTEGER[self.words[0]]}({value})"
        if to == "bf16":
            return self.put(self.out, "u16", f"to_bf16({value})")
        if self.real and to[0] != "f":
            top = 2 ** (int(to[1:]) - (to[0] == "s"))
            bottom = -top if to[0] == "s" else 0
            value = f"isnan({value}) ? 0 : {value} >= {top}.0 ? {top - 1}ull : ({to})fmax({value}, {bottom}.0)"
        elif "sat" in self.words and to[0] == "f":
            value = f"fmin(fmax({value}, 0), 1)"
        return self.put(self.out, to, value)

    def _setp(self):
        (first, second, *_), comparison = self._values(), self.words[0]
        unordered = f"isunordered((f64){first}, (f64){second})"
        if comparison in ("nan", "num"):
            test = unordered if comparison == "nan" else f"!{unordered}"
        else:
            test = f"{first} {_TESTS[comparison[:2]]} {second}"
            test = f"{unordered} ? {int(comparison[2:] == 'u')} : {test}" if self.real else test
        if self.given[2:]:
            test = _FORMULAS[self.words[1]].format(f"({test})", self.get(self.given[2], "pred"))
        return self.put(self.out, "pred", test)

    def _selp(self):
        first, second, _ = self._values()
        return self.put(self.out, self.kind, f"{self.get(self.given[2], 'pred')} ? {first} : {second}")

    def _shl(self):
        count, shift = self.get(self.given[1], "u32"), "<<" if self.name == "shl" else ">>"
        value = f"({self.kind[0]}128){self.get(self.given[0], self.kind)}"
        return self.put(self.out, self.kind, f"{value} {shift} ({count} < 64 ? {count} : 64)")

    _shr = _shl

    def _shf(self):
        low, high, count = self._values()
        count = f"({count} & 31)" if "wrap" in self.words else f"({count} < 32 ? {count} : 32)"
        count = f"32 - {count}" if "l" in self.words else count
        return self.put(self.out, self.kind, f"((u64){high} << 32 | {low}) >> {count}")

    def _bfe(self):
        start, length = (self.get(operand, "u8") for operand in self.given[1:])
        at_top = f"({self.kind[0]}128)((u128){self.get(self.given[0], self.kind)} << 128 - {start} - {length})"
        return self.put(self.out, self.kind, f"{length} ? {at_top} >> 128 - {length} : 0")

    def _mul(self):
        first, second, *_ = self._values()
        wide = f"{self.kind[0]}{2 * self.bits}" if {"wide", "hi"} & {*self.words} else self.kind
        product = f"(({wide}){first} * {second}{f' >> {self.bits}' if 'hi' in self.words else ''})"
        kind = wide if "wide" in self.words else self.kind
        return self.put(self.out, kind, f"{product} + {self.get(self.given[2], kind)}" if self.given[2:] else product)

    _mad = _mul


def _parts(operand):
    return re.findall(r"[^{}(),\s]+", operand)

"""Translates a module of PTX to C. An instruction that it does not know fails the launch that reaches it."""

import itertools
import re

from .instructions import Instruction, Scope

# These give the bits of an element, the name, and the length if it is an array.
_VARIABLE = r"\.[a-z](\d+) +(?:\.ptr *(?:\.[a-z]+ *)?\.align \d+ +)?([\w$]+)(?:\[(\d*)\])?"
_STATIC = rf"\.(global|const|shared) (?:\.align \d+ )?{_VARIABLE}(?: = \{{?([-\d, ]*)\}}?)?;"
# Inline assembly may close a brace at the start of a line too, so a body ends where a declaration follows.
_FUNCTION = (
    r"\.(entry|func)\s*(\([^)]*\))?\s*([\w$]+)\s*(\([^)]*\))?([^;{()]*)"
    r"\{(.*?)\n\}(?=\s*(?:\Z|\.(?:visible|entry|func|weak|section|global|extern)))"
)
_LABEL_OR_STATEMENT = r"[\s{}]*(?:([\w$]+):(?!:)|([^;]+);)"


def translate(ptx, traced=False):
    """If `traced`, each access to global memory is reported to the model of traffic."""
    sites = itertools.count() if traced else None
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.MULTILINE)
    symbols, definitions = _statics(ptx)
    functions = re.findall(_FUNCTION, ptx, re.DOTALL)
    symbols |= {name: f"function{at}" for at, (_, _, name, *_) in enumerate(functions)}
    declarations = [f"static int function{at}(Thread*, void**);" for at in range(len(functions))]
    bodies = [_function(symbols, sites, *function) for function in functions]
    return "\n".join(['#include "prelude.h"', *definitions, *declarations, *bodies])


def _bytes(bits, count):
    return int(bits) // 8 * int(count or 1)


def _aligned(size):
    return size + -size % 16


def _statics(ptx):
    """The address of each variable outside threads, as C, and the definitions of those that are not shared."""
    symbols, definitions, shared = {}, [], 0
    # Dynamic shared memory, which has no length, follows all the rest.
    for space, bits, name, count, values in sorted(re.findall(_STATIC, ptx), key=lambda row: f"{row[2]}[]" in ptx):
        if space == "shared":
            symbols[name] = f"(t->shared + {shared})"
            shared += 0 if f"{name}[]" in ptx else _aligned(_bytes(bits, count))
        else:
            symbols[name] = f"global{len(symbols)}"
            definitions.append(f"static _Alignas(16) u{bits} {symbols[name]}[{count or 1}] = {{{values}}};")
    return symbols, definitions


def _function(symbols, sites, role, result, name, parameters, directives, body):
    """In C, `t` is the thread, `a` holds the addresses of the arguments, and `r` the registers."""
    parameters = re.findall(_VARIABLE, result + parameters)
    scope = Scope(symbols | {each: f"a[{at}]" for at, (_, each, _) in enumerate(parameters)}, sites)
    code = "\n".join(_statements(scope, body))
    if role == "func":
        start = 'return fault("only a kernel can wait");' if scope.waits else f"_Alignas(16) R r[{scope.slots}];"
    else:
        start = "R* r = t->frame;" + "if (t->resume) goto *t->resume;" * bool(scope.waits)
    text = f"static int {symbols[name]}(Thread* t, void** a) {{\n{start}\n{code}\nreturn DONE;\n}}"
    if role == "entry":
        most = re.search(r"maxntid (\d+)", directives)
        sizes = [_bytes(bits, count) for bits, _, count in parameters]
        fields = symbols[name], _aligned(8 * scope.slots), most[1] if most else 1024, len(sizes), *sizes
        text += f"\nconst Kernel kernel_{name} = {{{', '.join(map(str, fields))}}};"
    return text


def _statements(scope, body):
    last_label = None
    for label, text in re.findall(_LABEL_OR_STATEMENT, body):
        text = " ".join(text.split())
        if label:
            last_label = label
            yield f"{label}:;"
        elif text.startswith(".reg"):
            scope.declared.update(name.rstrip("0123456789") for name in re.findall(r"%\w+", text))
        elif text.startswith((".local", ".param")):
            bits, name, count = re.search(_VARIABLE, text).groups()
            # A slot has 8 bytes, so an even one is aligned to 16.
            first = scope.reserve(_bytes(bits, count) // 8 + 2)
            scope.symbols[name] = f"(r + {first + first % 2})"
        elif text.startswith(".branchtargets"):
            scope.branch_targets[last_label] = re.findall(r"[\w$]+", text)[1:]
        elif text and not text.startswith("."):
            yield Instruction(scope, text).code()

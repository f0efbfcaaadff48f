"""Irreps of O(3), parsed from e3nn's notation."""

from __future__ import annotations

import re
import reprlib
from typing import Any, NamedTuple

MAX_DEGREE = 12
MAX_MULTIPLICITY = 1 << 16
MAX_TERMS = 4096

_TERM = re.compile(r"\s*(?:([0-9]{1,9})\s*x\s*)?([0-9]{1,9})([eoy])\s*")


class Irrep(NamedTuple):
    """Sorts as e3nn's does: by degree, odd before even."""

    l: int  # noqa: E741
    p: int

    @property
    def dim(self) -> int:
        return 2 * self.l + 1

    def __repr__(self) -> str:
        return f"{self.l}{'e' if self.p == 1 else 'o'}"

    def products(self, other: Irrep) -> list[Irrep]:
        return [Irrep(degree, self.p * other.p) for degree in range(abs(self.l - other.l), self.l + other.l + 1)]


class Term(NamedTuple):
    mul: int
    ir: Irrep

    @property
    def dim(self) -> int:
        return self.mul * self.ir.dim

    def __repr__(self) -> str:
        return f"{self.mul}x{self.ir}"


class Irreps(tuple[Term, ...]):
    """A sequence of (multiplicity, (l, parity)) that prints as e3nn's irreps do."""

    __slots__ = ()

    @property
    def dim(self) -> int:
        return sum(term.dim for term in self)

    def __repr__(self) -> str:
        return "+".join(map(str, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_irreps, ("irreps", str(self))


def parse_irreps(name: str, irreps: object) -> Irreps:
    """Read argument `name`, a string or anything that prints as one."""
    text = str(irreps)
    if not text.strip():
        return Irreps()
    if text.count("+") >= MAX_TERMS:
        raise ValueError(f"{name} has {text.count('+') + 1} terms; expected at most {MAX_TERMS}")
    terms = []
    for number, piece in enumerate(text.split("+")):
        match = _TERM.fullmatch(piece)
        if not match:
            problem = "a term like '32x1o': a multiplicity, 'x', a degree, and 'e' or 'o'"
        elif int(match[2]) > MAX_DEGREE:
            problem = f"a degree of at most {MAX_DEGREE}"
        elif int(match[1] or 1) > MAX_MULTIPLICITY:
            problem = f"a multiplicity of at most {MAX_MULTIPLICITY}"
        else:
            degree = int(match[2])
            terms.append(Term(int(match[1] or 1), Irrep(degree, {"e": 1, "o": -1, "y": (-1) ** degree}[match[3]])))
            continue
        raise ValueError(f"{name} is {_short(text)}, whose term {number} is {_short(piece)}; expected {problem}")
    return Irreps(terms)


def _short(text: str) -> str:
    return repr(text) if len(text) <= 120 else reprlib.repr(text)

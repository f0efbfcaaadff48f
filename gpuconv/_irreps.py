"""Irreps of O(3), parsed from e3nn's notation."""

from __future__ import annotations

import numbers
import re
import reprlib
from typing import Any, NamedTuple

MAX_DEGREE = 12
MAX_MULTIPLICITY = 1 << 16
MAX_TERMS = 4096

_TERM = re.compile(r"\s*(?:([0-9]{1,9})\s*[x\N{MULTIPLICATION SIGN}*]\s*)?([0-9]{1,9})\s*([eoy])\s*", re.IGNORECASE)
# The longest start of a term that could still become one.
_START = re.compile(
    r"\s*(?:[0-9]{1,9}\s*[x\N{MULTIPLICATION SIGN}*]\s*)?(?:[0-9]{1,9}\s*(?:[eoy]\s*)?)?", re.IGNORECASE
)
_MOST_CHARACTERS = 64 * MAX_TERMS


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
    """Read argument `name`: a string, anything that prints as one, or a list of those and of (multiplicity, irrep)."""
    text = _joined(name, irreps) if isinstance(irreps, list) or type(irreps) is tuple else str(irreps)
    if text.count("+") >= MAX_TERMS:
        raise ValueError(f"{name} has {text.count('+') + 1} terms; expected at most {MAX_TERMS}")
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"{name} has {len(text)} characters; expected at most {_MOST_CHARACTERS}")
    if not text.strip():
        return Irreps()
    terms, start = [], 0
    for number, piece in enumerate(text.split("+")):
        match = _TERM.fullmatch(piece)
        if not match:
            at = found.end() if (found := _START.match(piece)) else 0
            problem = "a term like '32x1o': a multiplicity, 'x', a degree, and 'e' or 'o'"
        elif int(match[2]) > MAX_DEGREE:
            at, problem = match.start(2), f"a degree of at most {MAX_DEGREE}"
        elif int(match[1] or 1) > MAX_MULTIPLICITY:
            at, problem = match.start(1), f"a multiplicity of at most {MAX_MULTIPLICITY}"
        else:
            degree = int(match[2])
            parity = {"e": 1, "o": -1, "y": (-1) ** degree}[match[3].lower()]
            terms.append(Term(int(match[1] or 1), Irrep(degree, parity)))
            start += len(piece) + 1
            continue
        raise ValueError(
            f"{name} is {_short(text)}, whose term {number} is {_short(piece)}; "
            f"expected {problem} (see character {start + at + 1})"
        )
    return Irreps(terms)


def _joined(name: str, items: Any) -> str:
    if len(items) > MAX_TERMS:
        raise ValueError(f"{name} has {len(items)} terms; expected at most {MAX_TERMS}")
    pieces = []
    for number, item in enumerate(items):
        if isinstance(item, numbers.Number) or item is None:
            raise ValueError(f"{name}[{number}] is {item}; expected a pair like (32, '1o'), in a list of them")
        if type(item) not in (list, tuple):
            pieces.append(str(item))
            continue
        pair: Any = item if len(item) == 2 else (None, None)
        mul, irrep = pair
        if type(irrep) in (list, tuple):
            whole = len(irrep) == 2 and all(map(_is_count, irrep)) and irrep[1] in (1, -1)
            irrep = f"{irrep[0]}{'e' if irrep[1] == 1 else 'o'}" if whole else None
        if not _is_count(mul) or irrep is None or _is_count(irrep) or "+" in str(irrep):
            raise ValueError(
                f"{name}[{number}] is {reprlib.repr(item)}; expected a pair like (32, '1o') or (32, (1, -1))"
            )
        pieces.append(f"{mul}x{irrep}")
    return "+".join(piece for piece in pieces if piece.strip())


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _short(text: str) -> str:
    return repr(text) if len(text) <= 120 else reprlib.repr(text)

"""Splits a Form into a sum of Forms with a bounded number of inputs and results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .form import Form, Path, partials
from .terms import Definition, Term


def split(form: Form, most_inputs: int, most_results: int) -> Iterator[Form]:
    """Each Form holds only the operands that it uses. A partial that is zero is in none of them."""
    wanted = [name for name in form.wanted if name in form.used]
    for first in range(0, len(wanted), most_results):
        some = partials(form, wanted[first : first + most_results])
        alike: dict[tuple[str, ...], list[Path]] = {}
        for path in some.paths:
            alike.setdefault(tuple(slot.operand for slot in path.slots), []).append(path)
        summands: list[tuple[set[str], set[tuple[str, ...]]]] = []
        for operands, paths in alike.items():
            alone = _trimmed(some, paths)
            if len(alone.inputs) > most_inputs:
                for half in _bisected(alone, most_inputs):
                    yield from split(half, most_inputs, most_results)
                continue
            summand = next(
                (summand for summand in summands if len(summand[0].union(alone.inputs)) <= most_inputs), None
            )
            if summand is None:
                summands.append(summand := (set(), set()))
            summand[0].update(alone.inputs)
            summand[1].add(operands)
        for _, members in summands:
            yield _trimmed(some, [path for path in some.paths if tuple(s.operand for s in path.slots) in members])


def _trimmed(form: Form, paths: Sequence[Path]) -> Form:
    kept = partials(replace(form, paths=tuple(paths)), form.wanted)
    operands = tuple(operand for operand in kept.operands if operand.name in kept.used)
    return Form(operands, kept.paths, tuple(name for name in form.wanted if name in kept.used), kept.definitions)


def _bisected(form: Form, most_inputs: int) -> Iterator[Form]:
    """Two Forms that add up to this one, whose paths all have the same operands: it halves one definition's terms.

    That is the last definition whose terms differ in their operands. The paths are linear in what it defines.
    """
    for definition in reversed(form.definitions):
        kinds = list(dict.fromkeys(map(_operands, definition.terms)))
        if len(kinds) > 1:
            for half in (kinds[: len(kinds) // 2], kinds[len(kinds) // 2 :]):
                summand = Definition(definition.operand, tuple(t for t in definition.terms if _operands(t) in half))
                yield replace(form, definitions=tuple(summand if d is definition else d for d in form.definitions))
            return
    raise ValueError(f"one term of this derivative reads {len(form.inputs)} arrays; expected at most {most_inputs}")


def _operands(term: Term) -> tuple[str, ...]:
    return tuple(span.operand for span in term.spans)

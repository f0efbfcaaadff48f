"""Cuts a Form into a sum of Forms with a bounded number of inputs and results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .form import Form, Path, partials


def split(form: Form, most_inputs: int, most_results: int) -> Iterator[Form]:
    """Each part holds only the operands that it uses. A partial that is zero is in none of them."""
    used = {slot.operand for path in form.paths for slot in path.slots}
    wanted = [name for name in form.wanted if name in used]
    for first in range(0, len(wanted), most_results):
        some = partials(form, wanted[first : first + most_results])
        parts: list[tuple[set[str], list[Path]]] = []
        for path in some.paths:
            read = {slot.operand for slot in some.read_slots(path)}
            part = next((part for part in parts if len(part[0] | read) <= most_inputs), None)
            if part is None:
                parts.append(part := (set(), []))
            part[0].update(read)
            part[1].append(path)
        yield from (_trimmed(some, paths) for _, paths in parts)


def _trimmed(form: Form, paths: Sequence[Path]) -> Form:
    used = {slot.operand for path in paths for slot in path.slots}
    operands = tuple(operand for operand in form.operands if operand.name in used)
    return Form(operands, tuple(paths), tuple(name for name in form.wanted if name in used))

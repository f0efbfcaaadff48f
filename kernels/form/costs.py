"""The least traffic and arithmetic that any kernel for a Form needs."""

from __future__ import annotations

from collections.abc import Mapping

from .form import EDGE, SHARED, Form


def least_bytes(form: Form, counts: Mapping[str, int], itemsize: int) -> int:
    """Each input read once, and each partial written once."""
    return sum(operand_bytes(form, names, counts, itemsize) for names in (form.inputs, form.wanted))


def operand_bytes(form: Form, names: tuple[str, ...], counts: Mapping[str, int], itemsize: int) -> int:
    return itemsize * sum({**counts, SHARED: 1}[form[name].index] * form[name].width for name in names)


def multiply_adds(form: Form, counts: Mapping[str, int]) -> int:
    """Paths take one for each edge, channel and coefficient that is left once broadcast operands are contracted.

    For a convolution these are the non-zero M[i,k] = sum of c[i,j,k] * y[j]. It is two if partials are wanted by
    both broadcast operands and others. Each term of a definition counts for itself.
    """
    total = 0
    for path in form.paths:
        broadcast = [form[slot.operand].broadcast for slot in path.slots]
        kept = {
            tuple(c for c, gone in zip(components, broadcast, strict=True) if not gone)
            for components, _ in path.coefficients
        }
        directions = {flag for slot, flag in zip(path.slots, broadcast, strict=True) if slot.operand in form.active}
        total += form.channels(path) * len(kept) * len(directions)
    total *= counts[EDGE]
    for name, definition in form.defined.items():
        forward = definition.terms if name in form.read else ()
        backward = (term for term, _ in form.active_sources(definition))
        total += counts[form[name].index] * sum(term.multiply_adds for term in (*forward, *backward))
    return total

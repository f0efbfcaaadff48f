"""Rewrites a convolution whose paths all have one channel, which would leave all lanes but one idle."""

from __future__ import annotations

from ..kernels.form.form import RECEIVER, Form, Operand, Path, Segment, Slot, partials
from ..kernels.form.formula import Formula, Value
from ..kernels.form.terms import Definition, Pointwise, Span, Spread

# With fewer coefficients the rewrite gains little. With more, the formula for a node compiles slowly.
_COEFFICIENTS = range(64, 4096)
_MOST_PAIRS = 4096


def through_outer_products(form: Form) -> Form:
    """Edges only sum the outer product of x and y, with x's whole row across the lanes. Coefficients move to the nodes.

    `form` is a forward pass. It is returned as it is unless its weights, if any, are all applied at the receivers.
    """
    if sum(len(path.coefficients) for path in form.paths) not in _COEFFICIENTS or not all(
        [slot.operand for slot in path.slots[:-1]] == ["x", "y"]
        and form.channels(path) == 1
        and form[path.slots[-1].operand].index == RECEIVER
        for path in form.paths
    ):
        return form
    x, y = form["x"], form["y"]
    if not y.broadcast or x.width * y.width > _MOST_PAIRS:
        return form

    def column(slot: Slot, component: int) -> int:
        return form[slot.operand].offsets[slot.segment] + component

    # pairs[j, i] is the factor of x[i] * y[j]: a sum of the receiver's numbers, each times a coefficient.
    results = list(dict.fromkeys(path.slots[-1].operand for path in form.paths))
    formula = Formula()
    factors: list[Value] = [formula.value(0)] * (y.width * x.width)
    for path in form.paths:
        for components, value in path.coefficients:
            i, j, k = map(column, path.slots, components)
            factors[j * x.width + i] += value * formula.input(1 + results.index(path.slots[-1].operand), k)
    whole = Operand("x_whole", x.index, (Segment(x.width, 1),))
    pairs = Operand("pairs", RECEIVER, tuple(Segment(x.width, count) for _, count in y.segments), interleaved=False)
    copy = Spread((Span(whole.name, 0, x.width), Span("x", 0, x.width)), 1)
    sums = Pointwise.of(Span(pairs.name), [(Span(name), form[name].width) for name in results], factors)
    paths = tuple(
        Path((Slot(whole.name, 0), Slot("y", at), Slot(pairs.name, at)), tuple(((0, j, j), 1.0) for j in range(count)))
        for at, (_, count) in enumerate(y.segments)
    )
    definitions = (*form.definitions, Definition(whole.name, (copy,)), Definition(pairs.name, (sums,)))
    return partials(Form((*form.operands, whole, pairs), paths, (), definitions), form.wanted)

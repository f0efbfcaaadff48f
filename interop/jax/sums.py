"""A Sum: what one equation of a jaxpr computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...kernels.form.operation import Operation, Summand
from ...kernels.lazy import lazy
from ...kernels.memo import FORMS_BYTES, memoized


@dataclass(frozen=True)
class Sum:
    """The `wanted` results of an Operation or, if some values are `moved` (have a tangent), those results' tangents.

    Positions count the Operation's values, and then a tangent for each that is moved.

    jax gets a gradient by transposing a tangent. A tangent's Form has a monomial for each moved value, and so has its
    transpose, which would share no arithmetic between the gradients. A Sum remembers what it is the tangent of, so
    that its transpose is that Operation's own backward pass.
    """

    operation: Operation
    moved: tuple[int, ...]
    wanted: tuple[int, ...]

    @lazy
    def summands(self) -> tuple[Summand, ...]:
        form = self.operation.form
        itself = Summand(self.operation, tuple(range(len(form.inputs))), tuple(range(len(form.wanted))))
        whole = self.operation.jvp(self.moved) if self.moved else (itself,)
        return tuple(part for summand in whole for part in _restricted(summand, self.wanted))

    @lazy
    def reads(self) -> tuple[int, ...]:
        """The positions of the equation's operands. The CSR arrays come after them."""
        return tuple(sorted({at for summand in self.summands for at in summand.values}))

    @lazy
    def results(self) -> tuple[int, ...]:
        """The positions of the results that are `wanted` and not zero."""
        return tuple(sorted({at for summand in self.summands for at in summand.results}))

    def __str__(self) -> str:
        form = self.operation.form
        along = f" along {', '.join(form.inputs[at] for at in self.moved)}" if self.moved else ""
        return f"d/d({', '.join(form.wanted[at] for at in self.results)}) of {len(form.paths)} paths{along}"


@memoized(FORMS_BYTES, lambda total: total.operation.form.nbytes * (1 + len(total.moved)))
def sum_of(operation: Operation, moved: tuple[int, ...] = (), wanted: tuple[int, ...] | None = None) -> Sum:
    return Sum(operation, moved, tuple(range(len(operation.form.wanted))) if wanted is None else wanted)


def _restricted(summand: Summand, wanted: Sequence[int]) -> Iterator[Summand]:
    kept = [at for at, result in enumerate(summand.results) if result in wanted]
    if len(kept) == len(summand.results):
        yield summand
    elif kept:
        for part in summand.operation.only(tuple(kept)):
            values = tuple(summand.values[at] for at in part.values)
            yield Summand(part.operation, values, tuple(summand.results[kept[at]] for at in part.results))

"""From a Model's layers to a Program, for the species that are present.

Linear layers are only noted, and multiplied out. They are computed where a layer of another kind needs its input.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._radial.fitting import Fit
from .._radial.layout import laid_out, power_of_two, table_pitch
from ..interop.numpy import host_device
from ..kernels.form.form import Form, Segment
from ..kernels.program.program import GEOMETRY, ONE, Program, Step
from . import forms, layers, tables
from .affine import Affine, total
from .layers import Contraction, Convolution, EdgeSum, Gate, Linear, Model, Reals, Scale, Segments
from .radial import RadialFunction

# Past this size, tables of a convolution's weights would come from memory more slowly than a matrix product makes them.
_MOST_TABLE_BYTES = 64 << 20
# Constants start on a cache line.
_ALIGNED = 16

Value = dict[int, Affine]
"""The segments of a layer's value that later layers need, by number."""


class Lowered(NamedTuple):
    program: Program
    constants: np.ndarray[Any, Any]
    references: Reals
    """The part of an atom's energy that depends on its species alone, which is added in float64."""
    digest: str
    """Of the Program. Other elements may have the same one, with other constants."""


def lower(model: Model, species: Sequence[int], pairs: Sequence[tuple[int, int]], dtype: str) -> Lowered:
    """The Program numbers its species as in `species`. `pairs` are the (sender, receiver) of those that can meet."""
    lowering = _Lowering(species, pairs, dtype)
    segments = lowering.layer_segments
    for layer in model.layers:
        segments[layer.name] = layers.segments_of(layer, segments)
    needed = _needed(model, segments)
    for layer in model.layers:
        if wanted := {number: segments[layer.name][number] for number in sorted(needed[layer.name])}:
            lowering.values[layer.name] = getattr(lowering, type(layer).__name__.lower())(layer, wanted)
    energy = lowering.values[model.layers[-1].name][0]
    name = lowering.computed([energy._replace(bias=None)])
    references = np.zeros(len(species)) + (0 if energy.bias is None else energy.bias[:, 0])
    widths = {name: forms.width(segments) for name, segments in lowering.segments.items()}
    program = Program(tuple(lowering.steps), widths, lowering.places, name, dtype)
    constants = host_device().empty((sum(map(len, lowering.constants)),), dtype)  # Aligned, and on huge pages.
    np.concatenate(lowering.constants, out=constants)
    return Lowered(
        program, constants, references, hashlib.sha256(repr(program).encode()).hexdigest()
    )


def _needed(model: Model, segments: Mapping[str, Segments]) -> dict[str, set[int]]:
    """The segments of each value that the energy depends on."""
    needed: dict[str, set[int]] = {name: set() for name in segments} | {model.layers[-1].name: {0}}
    for layer in reversed(model.layers):
        wanted = needed[layer.name]
        match layer:
            case Linear():
                for link in layer.links:
                    needed[link.source].update([link.source_segment] * (link.segment in wanted))
            case Convolution():
                needed[layer.source].update(layer.couplings[number].source_segment for number in wanted)
            case Gate():
                runs = [layer.runs[number] for number in wanted]
                needed[layer.source].update(n for run in runs for n in (run.scalars, run.gated) if n is not None)
            case Scale() if wanted:
                needed[layer.source] |= wanted
                needed[layer.factor].add(0)
            case Contraction() if wanted:
                needed[layer.source].update(range(len(segments[layer.source])))
    return needed


class _Lowering:
    """It has a method for each kind of layer, which takes the wanted segments and returns them."""

    def __init__(self, species: Sequence[int], pairs: Sequence[tuple[int, int]], dtype: str) -> None:
        self.species, self.pairs, self.dtype = list(species), pairs, dtype
        self.values: dict[str, Value] = {}
        self.layer_segments: dict[str, Segments] = {}
        self.segments: dict[str, Segments] = {}
        """Of the Program's values."""
        self.steps: list[Step] = []
        self.constants = [np.ones(_ALIGNED, dtype)]
        self.places = {ONE: (0, 0)}

    def linear(self, layer: Linear, wanted: Mapping[int, Segment]) -> Value:
        terms: dict[int, list[Affine]] = {number: [] for number in wanted}
        for link in (link for link in layer.links if link.segment in wanted):
            terms[link.segment].append(self.values[link.source][link.source_segment].times(self._present(link.matrix)))
        for bias in (bias for bias in layer.biases if bias.segment in wanted):
            terms[bias.segment].append(Affine(wanted[bias.segment], {}, self._present(bias.values)))
        return {number: total(wanted[number], found) for number, found in terms.items()}

    def gate(self, layer: Gate, wanted: Mapping[int, Segment]) -> Value:
        runs = [layer.runs[number] for number in wanted]
        x, at = self._input(layer.source, (n for run in runs for n in (run.scalars, run.gated) if n is not None))
        placed = [
            (run.activation, run.scale, at[run.scalars], None if run.gated is None else at[run.gated]) for run in runs
        ]
        outputs = tuple(wanted.values())
        return self._step(wanted, {"x": x}, forms.gate, self.segments[x], outputs, placed, by_terms=True)

    def scale(self, layer: Scale, wanted: Mapping[int, Segment]) -> Value:
        factor, value = self.values[layer.factor][0], self.values[layer.source]
        plain = factor.plain and len(self.segments[factor.plain[0]]) == 1 and factor.plain[0]
        names = {name for number in wanted for name, _ in value[number].matrices}
        # A scale commutes with a linear map, and so is applied on its narrower side.
        narrower = len(names) == 1 and self._width(names) <= forms.width(tuple(wanted.values()))
        if not narrower or any(value[number].bias is not None for number in wanted):
            x, at = self._input(layer.source, wanted)
            names, value = {x}, {number: Affine(wanted[number], {(x, at[number]): None}) for number in wanted}
        reads = {"x": (x := names.pop()), "factor": plain or self.computed([factor])}
        self._step(dict(enumerate(self.segments[x])), reads, forms.scale, self.segments[x])
        z = self.steps[-1].result
        return {n: value[n]._replace(matrices={(z, at): m for (_, at), m in value[n].matrices.items()}) for n in wanted}

    def contraction(self, layer: Contraction, wanted: Mapping[int, Segment]) -> Value:
        """The weights are folded into one coefficient for each monomial and species."""
        x, at = self._input(layer.source, given := self.values[layer.source])
        places = [(at[number], c) for number, affine in given.items() for c in range(affine.segment.components)]
        kept = np.isin(layer.monomials[:, 0], list(wanted))
        rows, numbers = layer.monomials[kept], list(wanted)
        keys, merged = np.unique(np.delete(rows, 2, axis=1), axis=0, return_inverse=True)
        weights = self._present(layer.weights)
        matrix = np.zeros((len(keys), weights.shape[1]))
        np.add.at(matrix, (merged.ravel(), rows[:, 2]), layer.coefficients[kept])
        monomials = [((numbers.index(z), c), *(places[n] for n in rest if n >= 0)) for z, c, *rest in keys.tolist()]
        reads = {"x": x, "w": self._constant(_padded(matrix @ weights), by_species=True)}
        return self._step(wanted, reads, forms.contraction, self.segments[x], tuple(wanted.values()), monomials)

    def edgesum(self, layer: EdgeSum, wanted: Mapping[int, Segment]) -> Value:
        ones = np.ones((1, wanted[0].channels))
        return self._folded(layer.radial, layer.radial.matrix, wanted, [0], ones, True)

    def convolution(self, layer: Convolution, wanted: Mapping[int, Segment]) -> Value:
        value, zeros = self.values[layer.source], {number: Affine(segment) for number, segment in wanted.items()}
        couplings = {number: layer.couplings[number] for number in wanted}
        couplings = {
            n: c
            for n, c in couplings.items()
            if value[c.source_segment].matrices or value[c.source_segment].bias is not None
        }
        if not couplings:
            return zeros
        wanted, inputs = (
            {number: wanted[number] for number in couplings},
            [value[c.source_segment] for c in couplings.values()],
        )
        starts = list(accumulate((channels for channels, _ in self.layer_segments[layer.name]), initial=0))
        matrix = np.concatenate(
            [layer.radial.matrix[:, starts[n] : starts[n + 1]] * c.scale for n, c in couplings.items()], 1
        )
        if not any(x.matrices for x in inputs) and self._fits_cache(layer.radial, matrix, by_sender=True):
            biases = np.concatenate(
                [np.zeros((len(self.species), 1)) + x.bias for x in inputs if x.bias is not None], 1
            )
            degrees = [coupling.degree for coupling in couplings.values()]
            return zeros | self._folded(layer.radial, matrix, wanted, degrees, biases, layer.normalize)
        x, at = self._input(layer.source, (coupling.source_segment for coupling in couplings.values()))
        direct = self._fits_cache(layer.radial, matrix, by_sender=False)
        fits = self._fits(layer.radial)
        choices, kinds = tables.numbered({kind: id(fit) for kind, fit in fits.items()})
        table = laid_out(
            [fits[k]._replace(coefficients=fits[k].coefficients @ matrix) if direct else fits[k] for k in kinds],
            True,
            choices,
        )
        reads = {"x": x, GEOMETRY: GEOMETRY, "table": self._constant(table.numbers)}
        reads |= {} if direct else {"matrix": self._constant(_padded(matrix[None]))}
        paths = [(at[coupling.source_segment], coupling.degree) for coupling in couplings.values()]
        edges = forms.Edges(table.text, 0 if direct else len(matrix), layer.normalize, layer.radial.singular)
        return zeros | self._step(
            wanted, reads, forms.convolution, self.segments[x], tuple(wanted.values()), paths, edges
        )

    def _folded(
        self,
        radial: RadialFunction,
        matrix: Reals,
        wanted: Mapping[int, Segment],
        degrees: Sequence[int],
        x: Reals,
        normalize: bool,
    ) -> Value:
        """A convolution whose x, with a column for each of w's, depends on the species alone and so joins the table."""
        fits, count = self._fits(radial), len(self.species)
        choices, kinds = tables.numbered({kind: (id(fit), kind // count % len(x)) for kind, fit in fits.items()})
        folded = [
            fits[k]._replace(coefficients=fits[k].coefficients @ (matrix * x[k // count % len(x)])) for k in kinds
        ]
        groups = [slice(*ends) for ends in pairwise(accumulate((s.channels for s in wanted.values()), initial=0))]
        if bases := tables.narrowed(folded, groups, self.dtype):
            wanted = {number: segment._replace(channels=len(bases[0])) for number, segment in wanted.items()}
            parts = [
                [fit.coefficients[:, group] @ basis.T for group, basis in zip(groups, bases, strict=True)]
                for fit in folded
            ]
            folded = [
                fit._replace(coefficients=np.concatenate(part, 1)) for fit, part in zip(folded, parts, strict=True)
            ]
        table = laid_out(folded, True, choices)
        reads, edges = (
            {GEOMETRY: GEOMETRY, "table": self._constant(table.numbers)},
            forms.Edges(table.text, 0, normalize, radial.singular),
        )
        value = self._step(
            wanted, reads, forms.convolution, (), tuple(wanted.values()), [(None, n) for n in degrees], edges
        )
        return (
            {n: one.times(basis[None]) for (n, one), basis in zip(value.items(), bases, strict=True)}
            if bases
            else value
        )

    def _fits(self, radial: RadialFunction) -> dict[int, Fit]:
        """By an edge's type."""
        fits = tables.fits_of(radial, [(self.species[s], self.species[r]) for s, r in self.pairs], self.dtype)
        return {s * len(self.species) + r: fit for (s, r), fit in zip(self.pairs, fits, strict=True)}

    def _fits_cache(self, radial: RadialFunction, matrix: Reals, by_sender: bool) -> bool:
        rows = {
            (id(fit), by_sender * kind // len(self.species)): fit.knots.rows for kind, fit in self._fits(radial).items()
        }
        return sum(rows.values()) * len(matrix.T) * np.dtype(self.dtype).itemsize <= _MOST_TABLE_BYTES

    def _input(self, source: str, numbers: Iterable[int]) -> tuple[str, dict[int, int]]:
        """One of the Program's values that holds these segments of a layer's, and where it has each."""
        value, listed = self.values[source], sorted(set(numbers))
        plain = [place for number in listed if (place := value[number].plain)]
        if len(set(plain)) == len(listed) and len(names := {name for name, _ in plain}) == 1:
            return names.pop(), {number: at for number, (_, at) in zip(listed, plain, strict=True)}
        name = self.computed([value[number] for number in listed])
        if self._width([name]) < self._width({name for number in listed for name, _ in value[number].matrices}):
            value |= {number: Affine(value[number].segment, {(name, at): None}) for at, number in enumerate(listed)}
        return name, {number: at for at, number in enumerate(listed)}

    def computed(self, affines: Sequence[Affine]) -> str:
        """A new value of these segments. It has a Step for each value that they read, beside that one's other uses."""
        result, outputs = f"value{len(self.segments)}", tuple(affine.segment for affine in affines)
        self.segments[result] = outputs
        groups: dict[tuple[str, bool], dict[tuple[int, int], Reals]] = {}
        for target, affine in enumerate(affines):
            for (name, source), matrix in ((one, affine.matrix(one)) for one in affine.matrices):
                groups.setdefault((name, len(matrix) > 1), {})[source, target] = matrix
        for (name, _), links in groups.items():
            transposed = {(target, source): matrix.swapaxes(1, 2) for (source, target), matrix in links.items()}
            step = self._linear(self.segments[name], outputs, links)
            reverse = self._linear(outputs, self.segments[name], transposed)
            uses = [
                at
                for at, one in enumerate(self.steps)
                if one.result == name or (one.by_terms and name in one.reads.values())
            ]
            self.steps.insert(
                max(uses) + 1, replace(step, reads={**step.reads, "x": name}, result=result, transpose=reverse)
            )
        biases = {at: affine.bias for at, affine in enumerate(affines) if affine.bias is not None}
        if biases or not groups:
            rows = [np.broadcast_to(bias, (len(self.species), bias.shape[1])) for bias in biases.values()]
            reads = {"w": self._constant(np.concatenate(rows, 1), by_species=True)} if biases else {}
            self.steps.append(Step(forms.problem(self.dtype, forms.bias, outputs, list(biases)), reads, result, True))
        return result

    def _linear(self, inputs: Segments, outputs: Segments, links: Mapping[tuple[int, int], Reals]) -> Step:
        packed = np.concatenate([_padded(matrix).reshape(len(matrix), -1) for matrix in links.values()], 1)
        # Rounded up, so that other sets of elements find their kernels compiled.
        types = 0 if len(packed) == 1 else power_of_two(max(len(packed), 8))
        weights = self._constant(np.pad(packed, ((0, max(0, types - len(packed))), (0, 0))))
        return Step(
            forms.problem(self.dtype, forms.linear, inputs, outputs, list(links), types), {"w": weights}, "", True
        )

    def _step(
        self,
        wanted: Mapping[int, Segment],
        reads: dict[str, str],
        make: Callable[..., Form],
        *arguments: Any,
        by_terms: bool = False,
    ) -> Value:
        self.segments[result := f"value{len(self.segments)}"] = tuple(wanted.values())
        self.steps.append(Step(forms.problem(self.dtype, make, *arguments), reads, result, by_terms))
        return {number: Affine(segment, {(result, at): None}) for at, (number, segment) in enumerate(wanted.items())}

    def _constant(self, array: Reals, by_species: bool = False) -> str:
        stride = array[0].size if by_species and len(array) > 1 else 0
        self.places[name := f"constant{len(self.places)}"] = sum(map(len, self.constants)), stride
        with np.errstate(over="ignore"):
            self.constants.append(np.pad(array.astype(self.dtype).ravel(), (0, -array.size % _ALIGNED)))
        if not np.isfinite(self.constants[-1]).all():
            raise ValueError(
                f"the model's weights multiply out to {np.abs(array).max():.1e}; expected them to fit {self.dtype}"
            )
        return name

    def _present(self, by_species: Reals) -> Reals:
        return by_species[self.species] if len(by_species) > 1 else by_species

    def _width(self, names: Iterable[str]) -> int:
        return sum(forms.width(self.segments[name]) for name in names)


def _padded(matrices: Reals) -> Reals:
    columns = matrices.shape[2]
    return np.pad(matrices, ((0, 0), (0, 0), (0, table_pitch(columns) - columns)))

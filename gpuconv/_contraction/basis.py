"""The basis of a symmetric contraction as sparse polynomials: read from MACE's U matrices, or built from irreps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._irreps import Irrep
from .._irreps.coefficients import coefficients

MAX_CORRELATION = 4
MAX_DEGREE = 6
MAX_COMPONENTS = 64
MAX_MONOMIALS = 100_000
MAX_COEFFICIENTS = 200_000
MAX_PATHS = 4096

# Entries this small, relative to a path's largest, are rounding errors where terms cancel: in float32, and in float64.
NOISE_32, NOISE_64 = 5e-7, 1e-13
# A coupling is new if this much of it is left once earlier ones are projected out. Repeats leave only rounding.
_INDEPENDENT = 1e-6


class UMatrix(NamedTuple):
    """MACE's U, kept sparse: the polynomials of one order for one output irrep, one for each of `paths`."""

    output: int
    order: int
    paths: int
    keys: bytes
    """Rows of uint16: the components of x in ascending order, the path, and the component of the output."""
    values: bytes

    @property
    def size(self) -> int:
        return len(self.values) // 8

    def entries(self) -> Iterator[tuple[list[int], float]]:
        keys = np.frombuffer(self.keys, "<u2").reshape(-1, self.order + 2)
        return zip(keys.tolist(), np.frombuffer(self.values, "<f8").tolist(), strict=True)


def sparse(output: int, order: int, paths: int, keys: NDArray[Any], values: NDArray[Any]) -> UMatrix:
    rows = np.lexsort(keys.T[::-1])
    return UMatrix(output, order, paths, keys[rows].astype("<u2").tobytes(), values[rows].astype("<f8").tobytes())


def from_dense(name: str, dense: NDArray[Any], output: int, order: int, dim_in: int, dim_out: int) -> UMatrix:
    """`dense` has MACE's axes: the output's unless that is a scalar, one for each factor, and the paths."""
    right = (dim_out,) * (dim_out > 1) + (dim_in,) * order
    if dense.shape[:-1] != right or dense.shape[-1] > MAX_PATHS:
        raise ValueError(
            f"{name} has shape {dense.shape}; expected {right} and then an axis of at most {MAX_PATHS} paths"
        )
    paths, flat = dense.shape[-1], dense.reshape(-1)
    places = np.flatnonzero(flat != 0)
    values = flat[places].astype(np.float64)
    if not (np.abs(values) <= 1e30).all():
        raise ValueError(f"{name} holds {values[np.argmax(np.abs(values))]}; expected magnitudes of at most 1e30")
    component, *factors, path = np.unravel_index(places, (dim_out, *(dim_in,) * order, paths or 1))
    largest = np.zeros(paths)
    np.maximum.at(largest, path, np.abs(values))
    # A basis that was made in float32 keeps that noise when it is cast to float64.
    noise = NOISE_32 if (values.astype(np.float32) == values).all() else NOISE_64
    shape = (*(dim_in,) * order, paths or 1, dim_out)
    merged, inverse = np.unique(
        np.ravel_multi_index((*np.sort(factors, axis=0), path, component), shape), return_inverse=True
    )
    keys, sums = np.stack(np.unravel_index(merged, shape), axis=1), np.bincount(inverse, values, len(merged))
    kept = np.abs(sums) > noise * largest[keys[:, order]]
    return sparse(output, order, paths, keys[kept], sums[kept])


def to_dense(matrix: UMatrix, dim_in: int, dim_out: int) -> NDArray[np.float64]:
    """A U matrix that `from_dense` reads back. Each monomial is at its ascending indices alone."""
    dense = np.zeros((dim_out, *(dim_in,) * matrix.order, matrix.paths))
    for (*rest, component), value in matrix.entries():
        dense[component, *rest] = value
    return dense if dim_out > 1 else dense[0]


def build(inputs: Sequence[Irrep], result: Irrep, output: int, order: int) -> UMatrix:
    """An orthonormal basis of the equivariant polynomials. Weights depend on its order, so that can never change."""
    starts = list(accumulate((ir.dim for ir in inputs), initial=0))
    keys, values = [np.zeros((0, order + 2), int)], [np.zeros(0)]
    for chosen in combinations_with_replacement(range(len(inputs)), order):
        irreps = [inputs[at] for at in chosen]
        if math.prod(ir.p for ir in irreps) != result.p:
            continue
        factors = np.indices([ir.dim for ir in irreps]).reshape(order, -1).T + [starts[at] for at in chosen]
        monomials, inverse = np.unique(np.sort(factors, axis=1), axis=0, return_inverse=True)
        # With this scale, dot products are those of the symmetric tensors.
        scale = np.sqrt([_arrangements(monomial) for monomial in monomials.tolist()])
        found: list[NDArray[np.float64]] = []
        for tensor in _couplings([ir.l for ir in irreps], result.l):
            vector = np.stack([np.bincount(inverse.reshape(-1), row) for row in tensor]) / scale
            for earlier in (*found, *found):
                vector -= (vector * earlier).sum() * earlier
            if (norm := math.sqrt((vector * vector).sum())) > _INDEPENDENT:
                found.append(vector / norm)
        if len(keys) - 1 + len(found) > MAX_PATHS:
            raise ValueError(f"irreps_in gives over {MAX_PATHS} paths of order {order} to {result}; expected no more")
        for vector in found:
            component, monomial = np.nonzero(np.abs(vector) > 1e-13)
            keys.append(np.column_stack([monomials[monomial], np.full(len(monomial), len(keys) - 1), component]))
            values.append(vector[component, monomial] * scale[monomial] * math.sqrt(result.dim))
    return sparse(output, order, len(keys) - 1, np.concatenate(keys), np.concatenate(values))


def _arrangements(monomial: list[int]) -> int:
    return math.factorial(len(monomial)) // math.prod(math.factorial(monomial.count(at)) for at in set(monomial))


def _couplings(degrees: Sequence[int], result: int) -> Iterator[NDArray[np.float64]]:
    """Each way to couple the degrees from the left, as a matrix from all their components to the result's."""
    *left, last = degrees
    if not left:
        if last == result:
            yield np.eye(2 * last + 1)
        return
    for middle in range(abs(result - last), min(result + last, sum(left)) + 1):
        for tensor in _couplings(left, middle):
            coupled = np.zeros((2 * result + 1, tensor.shape[1], 2 * last + 1))
            for (i, j, k), value in coefficients(middle, last, result):
                coupled[k, :, j] += value * math.sqrt(2 * result + 1) * tensor[i]
            yield coupled.reshape(2 * result + 1, -1)

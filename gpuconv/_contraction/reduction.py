"""Shrinks a redundant basis, such as MACE's of order 4, whose kernels would take minutes to compile."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .basis import NOISE_32, NOISE_64, UMatrix, sparse

_MOST_ENTRIES = 20_000_000
"""Of the dense matrix that is factored."""


def reduced(matrix: UMatrix) -> tuple[UMatrix, NDArray[np.float64]] | None:
    """At most half as many paths, if there are such, and the matrix that makes their weights from the given ones.

    It is Gram-Schmidt with pivoting, which keeps paths of different input irreps apart, and whose bits need no BLAS.
    """
    keys = np.frombuffer(matrix.keys, "<u2").reshape(-1, matrix.order + 2)
    values = np.frombuffer(matrix.values, "<f8")
    monomials, columns = np.unique(np.delete(keys, matrix.order, axis=1), axis=0, return_inverse=True)
    if not 0 < len(monomials) * matrix.paths <= _MOST_ENTRIES:
        return None
    left = np.zeros((matrix.paths, len(monomials)))
    left[keys[:, matrix.order], columns.reshape(-1)] = values
    # Sums of a few float32 numbers end in zero bits. Such paths are dependent only as far as float32 tells.
    noise = NOISE_64 if np.median(values.view("<i8") & 0xFFFF) else NOISE_32
    sizes = np.sqrt((left * left).sum(axis=1))
    norms, new_keys, new_values, mixing = sizes.copy(), [], [], list[NDArray[np.float64]]()
    while (unmet := norms > noise * sizes).any():
        if 2 * len(mixing) >= matrix.paths:
            return None
        pivot = left[np.argmax(norms * unmet)]
        (used,) = np.nonzero(np.abs(pivot) > NOISE_64 * np.abs(pivot).max())
        vector = pivot[used] / np.sqrt((pivot[used] ** 2).sum())
        shares = (left[:, used] * vector).sum(axis=1)
        shares[np.abs(shares) <= NOISE_64 * sizes] = 0
        (touched,) = np.nonzero(shares)
        left[np.ix_(touched, used)] -= shares[touched, None] * vector
        norms[touched] = np.sqrt((left[touched] ** 2).sum(axis=1))
        new_keys.append(np.insert(monomials[used], matrix.order, len(mixing), axis=1))
        new_values.append(vector)
        mixing.append(shares)
    if not mixing:
        return None
    found = sparse(matrix.output, matrix.order, len(mixing), np.concatenate(new_keys), np.concatenate(new_values))
    return (found, np.array(mixing)) if 2 * found.size <= matrix.size else None

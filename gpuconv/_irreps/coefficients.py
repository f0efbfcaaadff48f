"""Clebsch-Gordan coefficients in the real basis, with the signs of e3nn 0.6."""

from __future__ import annotations

import math
from collections import defaultdict
from fractions import Fraction
from functools import cache
from itertools import product
from math import factorial


@cache
def coefficients(l1: int, l2: int, l3: int) -> tuple[tuple[tuple[int, int, int], float], ...]:
    """The non-zero c[i, j, k] of one path. Their squares sum to one, as those of `e3nn.o3.wigner_3j` do."""
    sums: defaultdict[tuple[int, int, int], complex] = defaultdict(complex)
    for m1, m2 in product(range(-l1, l1 + 1), range(-l2, l2 + 1)):
        if abs(m1 + m2) <= l3 and (value := _complex_coefficient(l1, m1, l2, m2, l3)):
            for (i, a), (j, b), (k, c) in product(
                _in_real_basis(l1, m1), _in_real_basis(l2, m2), _in_real_basis(l3, m1 + m2)
            ):
                sums[i, j, k] += value * a * b * c.conjugate()
    # Terms that meet have equal magnitudes, so what cancels leaves at most a rounding error.
    scale = (2 * l3 + 1) ** -0.5
    return tuple((key, total.real * scale) for key, total in sorted(sums.items()) if abs(total.real) > 1e-14)


def _complex_coefficient(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """<l1 m1 l2 m2 | l3 m1+m2> by Racah's formula, exact up to the last square root."""
    m3 = m1 + m2
    series = Fraction(0)
    for n in range(max(0, l2 - l3 - m1, l1 - l3 + m2), min(l1 + l2 - l3, l1 - m1, l2 + m2) + 1):
        below = (n, l1 + l2 - l3 - n, l1 - m1 - n, l2 + m2 - n, l3 - l2 + m1 + n, l3 - l1 - m2 + n)
        series += Fraction((-1) ** n, math.prod(map(factorial, below)))
    above = (l1 + l2 - l3, l1 - l2 + l3, l2 + l3 - l1, l1 + m1, l1 - m1, l2 + m2, l2 - m2, l3 + m3, l3 - m3)
    square = series**2 * Fraction((2 * l3 + 1) * math.prod(map(factorial, above)), factorial(l1 + l2 + l3 + 1))
    return math.copysign(math.sqrt(square), series)


def _in_real_basis(degree: int, m: int) -> list[tuple[int, complex]]:
    """Complex component m as a sum of real ones. The phase (-i)^l makes every coefficient real."""
    phase = (1, -1j, -1, 1j)[degree % 4]
    if m == 0:
        return [(degree, complex(phase))]
    cosine, sine = ((-1) ** m, 1j * (-1) ** m) if m > 0 else (1, -1j)
    return [(degree + abs(m), phase * cosine * math.sqrt(0.5)), (degree - abs(m), phase * sine * math.sqrt(0.5))]

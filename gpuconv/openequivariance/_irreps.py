"""gpuconv's irreps, with the further ways in which OpenEquivariance constructs them."""

from __future__ import annotations

from typing import Any

from .. import _irreps
from .._arguments import integer


class Irrep(_irreps.Irrep):
    """One irrep, as `Irrep("1o")`, `Irrep((1, -1))` or `Irrep(1, -1)`."""

    __slots__ = ()

    def __new__(cls, l: Any, p: Any = None) -> Irrep:  # noqa: E741
        return tuple.__new__(cls, _irreps._irrep(l if p is None else (l, p)))


class Irreps(_irreps.Irreps):
    """A sequence of (multiplicity, irrep), such as `Irreps("32x0e+32x1o")`. It mixes with e3nn's."""

    __slots__ = ()

    def __new__(cls, irreps: object = None) -> Irreps:
        return tuple.__new__(cls, _irreps.Irreps(irreps))

    @staticmethod
    def spherical_harmonics(lmax: int, p: int = -1) -> Irreps:
        """One irrep of each degree up to `lmax`, for a vector of parity `p`."""
        if p not in (1, -1):
            raise ValueError(f"p is {p!r}; expected 1 or -1")
        return Irreps([(1, (degree, p**degree)) for degree in range(integer("lmax", lmax, 0, _irreps.MAX_TERMS) + 1)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Irreps, (str(self),)

"""Linear in jax, against torch's derivatives of e3nn's."""

import jax
import jax.numpy as jnp

from ...linear.reference import Case, assert_close
from ...linear.test_torch import two_derivatives


def test_two_derivatives_with_species():
    case = Case("3x0e+2x1o", "2x1o+4x0e", count=3)

    def derivatives(x, w, species):
        first = jax.grad(lambda x, w: jnp.square(case.linear(x, w, species=species)).sum(), (0, 1))
        second = jax.grad(lambda x, w: sum(jnp.square(one).sum() for one in first(x, w)), (0, 1))
        return case.linear(x, w, species=species), *first(x, w), *second(x, w)

    assert_close(jax.jit(derivatives)(case.x, case.w, case.species), two_derivatives(case.e3nn, case.x, case.w))

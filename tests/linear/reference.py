"""Seeded linear maps, and what e3nn makes of them."""

import numpy as np
import torch
from e3nn import o3

import gpuconv

TOLERANCES = {"float32": 2e-6, "float64": 1e-12}


def random_irreps(seed):
    """Unsorted and repeated, with zero multiplicities, and with an input and an output that have no partner."""
    random = np.random.default_rng(seed)

    def side(alone):
        irreps = [(int(random.choice([1, 2, 5, 9])), ir) for ir in ("0e", "1o", random.choice(["0e", "1o", "2e"]))]
        irreps += [(0, "1o"), (2, alone)]
        return "+".join("{}x{}".format(*irreps[at]) for at in random.permutation(len(irreps)))

    return side("1e"), side("0o")


def assert_close(found, expected, dtype="float64"):
    for one, right in zip(found, expected, strict=True):
        one, right = (np.asarray(a.detach() if isinstance(a, torch.Tensor) else a) for a in (one, right))
        assert one.shape == right.shape
        np.testing.assert_allclose(one, right, rtol=0, atol=TOLERANCES[dtype] * np.abs(right).max(initial=0))


class Case:
    """With `count` species, the last has no node."""

    def __init__(self, irreps_in, irreps_out, rows=11, count=0, layout="mul_ir"):
        self.linear = gpuconv.Linear(irreps_in, irreps_out, layout=layout)
        self.module = o3.Linear(irreps_in, irreps_out, internal_weights=False, _optimize_einsums=False)
        random, weights = np.random.default_rng(0), (*[count] * bool(count), self.module.weight_numel)
        shapes = (rows, self.module.irreps_in.dim), weights, (rows, self.module.irreps_out.dim)
        self.x, self.w, self.dz = (random.standard_normal(shape, np.float32).astype(float) for shape in shapes)
        self.species = random.integers(count - 1, size=rows) if count else None

    def e3nn(self, x, w):
        layout, module = self.linear.layout, self.module
        x = gpuconv.convert_layout(x, module.irreps_in, source=layout, target="mul_ir")
        z = module(x, w) if self.species is None else x.new_zeros(self.dz.shape)
        for kind in () if self.species is None else np.intersect1d(self.species, range(len(w))):
            rows = torch.tensor(np.flatnonzero(self.species == kind))
            z = z.index_add(0, rows, module(x[rows], w[kind]))
        return gpuconv.convert_layout(z, module.irreps_out, source="mul_ir", target=layout)

    def expected(self):
        x, w = (torch.tensor(array, requires_grad=True) for array in (self.x, self.w))
        z = self.e3nn(x, w)
        return z, *torch.autograd.grad(z, (x, w), torch.tensor(self.dz))

    def results(self, device, dtype="float64", **keywords):
        x, w, dz = (device.from_host(array.astype(dtype)) for array in (self.x, self.w, self.dz))
        keywords["species"] = None if self.species is None else device.from_host(self.species)
        return [device.to_host(a) for a in (self.linear(x, w, **keywords), *self.linear.vjp(x, w, dz, **keywords))]

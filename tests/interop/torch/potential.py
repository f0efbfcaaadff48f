"""A small potential, computed by gpuconv or by e3nn, for the tests that trace and store one."""

import torch
from e3nn import o3

import gpuconv
import gpuconv.nn

from .cases import TP, Case, plain


class Potential(torch.nn.Module):
    def __init__(self, reference=False):
        super().__init__()
        self.reference, self.conv = reference, gpuconv.nn.TensorProductConv(TP)
        case = Case(edges=3)
        self.embedding, self.radial, self.readout = (
            torch.nn.Parameter(t.clone()) for t in (case.x[:3], case.w, case.dz[0])
        )

    def forward(self, positions, receivers, senders):
        vectors = positions[senders] - positions[receivers]
        x, w = positions.cos() @ self.embedding, vectors.cos() @ self.radial
        if self.reference:
            z = plain(x, o3.spherical_harmonics([0, 1], vectors, False, "component"), w, receivers, senders)
        else:
            z = self.conv(x, gpuconv.spherical_harmonics("0e+1o", vectors, normalize=False), w, receivers, senders)
        return (z.sin() * self.readout).sum()


def structure(nodes, edges):
    case = Case(nodes, edges)
    return case.x[:, :3].clone(), case.receivers, case.senders


def forces(model, positions, *indices):
    positions = positions.detach().requires_grad_()
    return -torch.autograd.grad(model(positions, *indices), positions, create_graph=True)[0]


def trained(model, result):
    """A result, and the gradient of its square by each parameter."""
    return result, *torch.autograd.grad(result.square().sum(), list(model.parameters()))

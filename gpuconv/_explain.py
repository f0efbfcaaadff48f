"""explain: what a call would run and what it would cost, with no need for the device."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass, field
from typing import Any

from ._arguments import float_dtype, gradient_names, instance, integer
from ._graph import OWNERS
from ._lowering import backward_form, forward_form
from ._options import Options, options_or_default
from ._tensor_product import TensorProduct
from .kernels.costs import least_bytes, multiply_adds
from .kernels.describe import KernelReport, describe
from .kernels.form import EDGE, RECEIVER, SENDER, vjp
from .kernels.walk import MAX_COUNT


@dataclass(frozen=True)
class Report:
    """The cost of one call. Print it for a table."""

    title: str
    workspace_bytes: int
    """Scratch memory beyond inputs and outputs."""
    bytes_moved: int
    """Each input read and each output written once, and scratch written and read once."""
    floor_bytes: int
    """Inputs and outputs alone."""
    multiply_adds: int
    """The arithmetic of the floor."""
    kernels: tuple[KernelReport, ...]
    buffers: dict[str, int] = field(repr=False)
    """The size in bytes of each part of the workspace."""

    def __str__(self) -> str:
        lines = [
            self.title,
            f"bytes moved    {_size(self.bytes_moved)}, of which inputs and outputs are {_size(self.floor_bytes)}",
            f"multiply-adds  {self.multiply_adds:,}",
            f"workspace      {_size(self.workspace_bytes)}",
            *(f"  {name:<22}{_size(size):>12}" for name, size in self.buffers.items()),
        ]
        cuda = any(kernel.warps is not None for kernel in self.kernels)
        lines.append(
            f"{'kernel':<24}{'lines':>12}" + (f"{'warps':>12}{'registers':>11}{'spill':>7}{'stack':>7}" * cuda)
        )
        for kernel in self.kernels:
            line = f"  {kernel.name:<22}{len(kernel.source.splitlines()):>12,}"
            if cuda:
                used = ["?" if n is None else n for n in (kernel.registers, kernel.spill_bytes, kernel.stack_bytes)]
                line += f"{kernel.warps:>12,}{used[0]:>11}{used[1]:>7}{used[2]:>7}"
            lines.append(line)
        if cuda and self.kernels[0].registers is None:
            lines.append("Register counts need NVRTC: install gpuconv with its cuda12 or cuda13 extra.")
        return "\n".join(lines)

    __repr__ = __str__


def _size(size: int) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if max(size, 1) >= pair[1])
    return f"{size / scale:.{int(scale > 1)}f} {unit}"


def explain(
    tp: TensorProduct,
    *,
    num_nodes: int,
    num_edges: int,
    dtype: Any = "float32",
    target: str = "cpu",
    derivative: int = 0,
    wrt: str = "xyw",
    options: Options | None = None,
) -> Report:
    """Report the kernels, scratch memory and traffic of a convolution. It needs no GPU.

    Args:
        tp: the tensor product.
        num_nodes, num_edges: the graph's size.
        dtype: float32 or float64.
        target: "cpu" for this machine, or a CUDA architecture such as "sm_90".
        derivative: 0 for `conv`, 1 for `conv_vjp`, 2 for the backward pass of `conv_vjp`.
        wrt: the gradients that `conv_vjp` computes.
        options: see `Options`.

    Returns:
        A report with `workspace_bytes`, `bytes_moved` and `kernels`. Each kernel has a `name` and its
        `source`. For CUDA it also has `warps` and, if NVRTC is installed, `registers`, `spill_bytes`
        and `stack_bytes`.

    >>> tp = TensorProduct.channelwise("32x0e+32x1o", "0e+1o")
    >>> explain(tp, num_nodes=100, num_edges=4000).floor_bytes
    3392000
    """
    product = instance("tp", tp, TensorProduct)._product
    nodes, edges = integer("num_nodes", num_nodes, 0, MAX_COUNT), integer("num_edges", num_edges, 0, MAX_COUNT)
    dtype = float_dtype("dtype", dtype)
    if not isinstance(target, str) or not re.fullmatch(r"cpu|sm_[0-9]{2,3}[af]?", target):
        raise ValueError(f"target is {reprlib.repr(target)}; expected 'cpu' or a CUDA architecture such as 'sm_90'")
    derivative, names = integer("derivative", derivative, 0, 2), gradient_names(wrt)
    form = backward_form(product, names) if derivative else forward_form(product)
    if derivative == 2:
        form = vjp(form, {name: f"dd{name}" for name in names}, ("x", "y", "w", "dz"))
    counts = {SENDER: nodes, RECEIVER: nodes, EDGE: edges}
    kernels, workspace = describe(form, OWNERS, dtype.itemsize, counts, target, options_or_default(options).threads)
    floor_bytes = least_bytes(form, counts, dtype.itemsize)
    what = ("conv", f"conv_vjp by {''.join(names)}", f"backward pass of conv_vjp by {''.join(names)}")[derivative]
    return Report(
        f"{what} on {target}, {dtype}: {len(tp.instructions)} paths, {nodes:,} nodes, {edges:,} edges",
        workspace.size,
        floor_bytes + 2 * workspace.size,
        floor_bytes,
        multiply_adds(form, edges),
        kernels,
        {name: size for name, (_, size) in workspace.buffers.items()},
    )

"""Measures a peer through torch or jax."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._irreps import Irreps
from . import meters
from .case import Case
from .peers import Peer, load

# Peers sum in other orders, and some in TF32. This only has to tell a wrong result from a right one.
_TOLERANCE = 5e-3


class _Harness(NamedTuple):
    forward: meters.Job
    both: meters.Job
    rows_on_host: Callable[[Any, NDArray[Any]], NDArray[Any]]
    peak: Callable[[], int | None]


def measure(peer: Peer, case: Case, device: str, threads: int, budget: float) -> dict[str, Any]:
    irreps = {"x": case.tp.irreps_in1, "z": case.tp.irreps_out} if peer.ir_mul else {}
    inputs = [a[:, _ir_mul(irreps[n[-1]])].copy() if n[-1] in irreps else a for n, a in case.inputs.items()]
    harness = (_torch if peer.framework == "torch" else _jax)(peer, case, inputs, device, threads)
    rows = case.reference.rows
    results = {n: harness.rows_on_host(result, rows[n]) for n, result in zip("zxyw", harness.both(), strict=True)}
    error = case.reference.error(results | {n: results[n][:, np.argsort(_ir_mul(irreps[n]))] for n in irreps})
    times = meters.medians({"forward": harness.forward, "both": harness.both}, budget)
    return {
        "status": "ok" if error <= _TOLERANCE else "wrong",
        "version": importlib.metadata.version(peer.package),
        "error": error,
        **times,
        "peak_bytes": harness.peak() if device == "cuda" else meters.host_peak(harness.both),
    }


def _ir_mul(irreps: Irreps) -> NDArray[np.intp]:
    """The columns of e3nn's layout, in the order of the other."""
    blocks = np.split(np.arange(irreps.dim), np.cumsum([term.dim for term in irreps])[:-1])
    return np.concatenate([block.reshape(term.mul, -1).T.ravel() for block, term in zip(blocks, irreps, strict=True)])


def _torch(peer: Peer, case: Case, inputs: Sequence[NDArray[Any]], device: str, threads: int) -> _Harness:
    torch = load("torch")
    torch.set_num_threads(threads)
    torch.set_default_dtype(getattr(torch, case.dtype))
    convolve: Callable[..., Any] = peer.build(case, device)
    arrays = (*inputs, case.neighbours.senders, case.neighbours.receivers)
    x, y, w, dz, senders, receivers = (torch.from_numpy(array).to(device) for array in arrays)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, y, w)]

    def finished(result: Any) -> Any:
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    def forward() -> Any:
        with torch.no_grad():
            return finished(convolve(x, y, w, senders, receivers))

    def both() -> Any:
        z = convolve(*leaves, senders, receivers)
        return finished((z.detach(), *torch.autograd.grad(z, leaves, dz)))

    def peak() -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        both()
        return int(torch.cuda.max_memory_allocated() - before)

    return _Harness(forward, both, lambda result, rows: result[torch.from_numpy(rows)].cpu().numpy(), peak)


def _jax(peer: Peer, case: Case, inputs: Sequence[NDArray[Any]], device: str, threads: int) -> _Harness:
    jax = load("jax")
    jax.config.update("jax_platforms", device)
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    convolve = peer.build(case, device)
    x, y, w, dz = map(jax.numpy.asarray, inputs)
    edges = [jax.numpy.asarray(array, "int32") for array in (case.neighbours.senders, case.neighbours.receivers)]

    def with_gradients(x: Any, y: Any, w: Any, dz: Any, *edges: Any) -> Any:
        z, pull_back = jax.vjp(lambda x, y, w: convolve(x, y, w, *edges), x, y, w)
        return z, *pull_back(dz)

    forward = jax.jit(convolve).lower(x, y, w, *edges).compile()
    both = jax.jit(with_gradients).lower(x, y, w, dz, *edges).compile()
    return _Harness(
        lambda: jax.block_until_ready(forward(x, y, w, *edges)),
        lambda: jax.block_until_ready(both(x, y, w, dz, *edges)),
        lambda result, rows: np.asarray(result[rows]),
        lambda: int(both.memory_analysis().temp_size_in_bytes + both.memory_analysis().output_size_in_bytes),
    )

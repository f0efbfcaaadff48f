"""Neighbour lists: of a structure file, or of a built-in silicon crystal."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CUTOFF = 20.0
MAX_ATOMS = 1_000_000

_LEAST_VOLUME = 0.5
_LATTICE_CONSTANT = 5.431
_RATTLE = 0.05
_FACES = np.array([(0, 0, 0), (0, 2, 2), (2, 0, 2), (2, 2, 0)])
_BASIS = np.concatenate([_FACES, _FACES + 1]) / 4


@dataclass(frozen=True)
class Neighbours:
    """Edges sorted by receiver. Each vector points from the receiver to an image of the sender."""

    name: str
    atoms: int
    cutoff: float
    senders: NDArray[np.int64]
    receivers: NDArray[np.int64]
    vectors: NDArray[np.float64]


def silicon_cells(atoms: int) -> tuple[int, int, int]:
    """The block of cubic cells that holds exactly `atoms` atoms and is closest to a cube."""
    if not 8 <= atoms <= MAX_ATOMS or atoms % 8:
        raise ValueError(f"atoms is {atoms}; expected a multiple of 8 from 8 to {MAX_ATOMS}")
    cells = atoms // 8
    divisors = [n for n in range(1, cells + 1) if cells % n == 0]
    return min(((a, b, cells // (a * b)) for a, b in product(divisors, repeat=2) if cells % (a * b) == 0), key=sum)


def silicon_positions(atoms: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Rattled positions, cell by cell, and the edges of their box, in angstroms."""
    shape = silicon_cells(atoms)
    sites = (np.array(list(np.ndindex(shape)))[:, None] + _BASIS).reshape(-1, 3) * _LATTICE_CONSTANT
    rattle = np.random.default_rng(0).normal(0, _RATTLE, sites.shape).clip(-5 * _RATTLE, 5 * _RATTLE)
    return sites + rattle, np.array(shape) * _LATTICE_CONSTANT


def silicon(atoms: int, cutoff: float) -> Neighbours:
    """Rattled silicon. Its neighbours follow from the lattice, so it needs neither ASE nor vesin."""
    _check_cutoff(cutoff)
    shape = silicon_cells(atoms)
    positions, box = silicon_positions(atoms)
    cells = np.array(list(np.ndindex(shape)))
    reach = cutoff + 20 * _RATTLE
    span = int(reach // _LATTICE_CONSTANT) + 1
    found: list[tuple[Any, Any, Any]] = []
    for shift in product(range(-span, span + 1), repeat=3):
        images, wrapped = np.divmod(cells + shift, shape)
        for first, second in product(range(8), repeat=2):
            if 0 < np.linalg.norm(_BASIS[second] + shift - _BASIS[first]) * _LATTICE_CONSTANT < reach:
                receivers = 8 * np.arange(len(cells)) + first
                senders = 8 * np.ravel_multi_index(tuple(wrapped.T), shape) + second
                vectors = positions[senders] + images * box - positions[receivers]
                near = np.linalg.norm(vectors, axis=1) < cutoff
                found.append((senders[near], receivers[near], vectors[near]))
    if not found:
        found.append((np.zeros(0), np.zeros(0), np.zeros((0, 3))))
    return _sorted("rattled silicon", atoms, cutoff, *map(np.concatenate, zip(*found, strict=True)))


def read(path: Path, cutoff: float) -> Neighbours:
    """The last structure in any file that ASE reads."""
    _check_cutoff(cutoff)
    try:
        ase_io, vesin = importlib.import_module("ase.io"), importlib.import_module("vesin")
    except ImportError as error:
        raise RuntimeError(
            f"reading a structure needs {error.name}: install gpuconv with its structures extra"
        ) from error
    if not path.exists():
        raise ValueError(f"STRUCTURE is {str(path)!r}, which does not exist; expected a file that ASE reads")
    if path.is_file() and not path.stat().st_size:
        raise ValueError(f"STRUCTURE is {str(path)!r}, which is empty; expected a file that ASE reads")
    try:
        with _with_newlines(path) as readable:
            atoms = ase_io.read(readable, do_not_split_by_at_sign=True)
    except Exception as error:  # ASE's readers raise whatever a malformed file happens to cause.
        raise ValueError(f"STRUCTURE is {str(path)!r}, which ASE cannot read: {error!r}") from error
    cell, periodic = atoms.cell.array, atoms.pbc
    if not (np.isfinite(atoms.positions).all() and np.isfinite(cell).all()):
        raise ValueError(f"STRUCTURE {str(path)!r} holds NaN or infinity; expected finite positions and cell")
    if not len(atoms) or not np.linalg.norm(cell, axis=1)[periodic].all():
        raise ValueError(f"STRUCTURE {str(path)!r} has no atoms, or is periodic with no cell; expected atoms in a cell")
    if np.linalg.matrix_rank(cell[periodic].T @ cell[periodic]) < periodic.sum():
        raise ValueError(f"STRUCTURE {str(path)!r} has the cell {cell.tolist()}; expected independent vectors")
    if periodic.all() and atoms.cell.volume < _LEAST_VOLUME * len(atoms):
        raise ValueError(
            f"STRUCTURE {str(path)!r} has {atoms.cell.volume / len(atoms):.2g} cubic angstroms for each atom; "
            f"expected at least {_LEAST_VOLUME}: are its lengths in angstroms?"
        )
    neighbours = vesin.NeighborList(cutoff=cutoff, full_list=True)
    receivers, senders, vectors = neighbours.compute(
        atoms.positions, atoms.cell.complete().array, periodic.tolist(), "ijD"
    )
    return _sorted(path.name, len(atoms), cutoff, senders, receivers, vectors)


@contextmanager
def _with_newlines(path: Path) -> Iterator[Path]:
    """The file, or a copy if its lines end in carriage returns alone, which some of ASE's readers take for one line."""
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1 << 16)
    if b"\r" not in start or b"\n" in start or b"\0" in start:
        yield path.resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, path.name)).write_bytes(path.read_bytes().replace(b"\r", b"\n"))
        yield copy


def _check_cutoff(cutoff: float) -> None:
    if not 0 < cutoff <= MAX_CUTOFF:
        raise ValueError(f"cutoff is {cutoff}; expected more than 0 and at most {MAX_CUTOFF} angstroms")


def _sorted(name: str, atoms: int, cutoff: float, senders: Any, receivers: Any, vectors: Any) -> Neighbours:
    order = np.lexsort((senders, receivers))
    return Neighbours(
        name, atoms, cutoff, senders[order].astype(np.int64), receivers[order].astype(np.int64), vectors[order]
    )

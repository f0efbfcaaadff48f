"""`gpuconv convert`: writes a checkpoint, or a named model, as a Potential's file."""

from __future__ import annotations

import argparse
import os
import re
import warnings
import zipfile
from pathlib import Path

from .. import Potential
from .._models import readers


def command(arguments: argparse.Namespace) -> int:
    _check_out(arguments.model, arguments.out)
    try:
        # The models' packages warn of their own use of torch, which would bury an error's one line.
        with warnings.catch_warnings(action="ignore"):
            potential = Potential.from_model(readers.load(arguments.model), head=arguments.head)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(re.sub("^head is", "--head is", " ".join(str(error).split()))) from error
    potential.save(arguments.out)
    print(f"wrote {arguments.out}: {len(potential.elements)} elements, cutoff {potential.cutoff:g} Å")
    return 0


def _check_out(model: str, out: str) -> None:
    """Before the conversion, which takes seconds."""
    path = Path(out)
    if path.is_dir() or out.endswith(("/", os.sep)):
        raise ValueError(f"OUT is {out!r}, a directory; expected a file to write")
    if not path.parent.is_dir():
        raise ValueError(f"OUT is {out!r}; expected a file in a directory that exists")
    if path.is_file() and os.path.exists(model) and path.samefile(model):
        raise ValueError(f"OUT is {out!r}, the same file as MODEL; expected another path")
    # As when a shell's pattern matches two checkpoints.
    if path.is_file() and zipfile.is_zipfile(path):
        raise ValueError(f"OUT is {out!r}, a checkpoint or other archive; expected a new path, or an old Potential")

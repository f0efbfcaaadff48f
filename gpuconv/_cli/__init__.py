"""The command line: `gpuconv bench`, `explain`, `check`, `tune`, `convert` and `run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from . import bench, check, convert, explain, run, tune
from .parser import make_parser

_COMMANDS = {
    "bench": bench.command,
    "explain": explain.command,
    "check": check.command,
    "tune": tune.command,
    "convert": convert.command,
    "run": run.command,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a result was wrong or missing, or 2 for bad input."""
    arguments = make_parser().parse_args(argv)
    try:
        return _COMMANDS[arguments.command](arguments)
    except BrokenPipeError:  # As with `| head`. Python would fail again as it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, RuntimeError, MemoryError, OSError) as error:
        print(f"gpuconv: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

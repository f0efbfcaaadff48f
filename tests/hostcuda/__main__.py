"""Runs a command whose CuPy is to find the stub of CUDA. A command named `python` is this Python."""

import os
import sys

from . import environment

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.hostcuda COMMAND...")
program = sys.executable if sys.argv[1] == "python" else sys.argv[1]
os.execvpe(program, [program, *sys.argv[2:]], environment())

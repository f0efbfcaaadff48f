"""Python imports this as it starts under `gpuconv run`. It may be a Python that lacks gpuconv."""

import importlib
import os
import sys


def _start() -> None:
    try:
        from _gpuconv_hooks import run
    except ImportError:
        sys.stderr.write(
            "gpuconv run: warning: nothing is accelerated in " + sys.executable + ", which lacks gpuconv\n"
        )
    else:
        run.start()


def _run_hidden() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    own = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    try:
        _run_hidden()
    finally:
        _start()

"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import importlib
import importlib.util
import runpy
import sys
from pathlib import Path

# This file hides the other of its name.
runpy.run_path(str(Path(__file__).parents[2] / "site/sitecustomize.py"))
# By its path and under a name of its own, as the process may have another `tests` package, or none.
_spec = importlib.util.spec_from_file_location("_hostcuda", Path(__file__).parents[1] / "__init__.py")
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
sys.meta_path.insert(0, importlib.import_module("_hostcuda.attach").Finder())

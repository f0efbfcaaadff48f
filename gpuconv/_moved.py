"""Keeps alive the paths under which earlier versions pickled what public functions return."""

from __future__ import annotations

import sys
from types import ModuleType

from ._graph.edges import Edges
from ._inspect.report import Report
from ._irreps import MulIrrep
from ._radial.table import Tabulated
from .kernels.runtime.arena import Buffer
from .kernels.runtime.workspace import Stats
from .kernels.targets.describe import KernelReport

_CLASSES = {
    "gpuconv._edges.Edges": Edges,
    "gpuconv._irreps.Term": MulIrrep,
    "gpuconv._report.Report": Report,
    "gpuconv._table.Tabulated": Tabulated,
    "gpuconv.kernels.arena.Block": Buffer,
    "gpuconv.kernels.describe.KernelReport": KernelReport,
    "gpuconv.kernels.workspace.Stats": Stats,
}

for _path, _class in _CLASSES.items():
    _module, _, _name = _path.rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _class)

"""Keeps alive the paths under which earlier versions pickled public functions and their results."""

from __future__ import annotations

import sys
from types import ModuleType

from ._graph.edges import Edges
from ._inspect.explain import explain
from ._inspect.precompile import precompile
from ._inspect.report import Report
from ._irreps import MulIrrep
from ._irreps.layout import convert_layout
from ._radial.table import Tabulated
from .kernels.runtime.arena import Buffer
from .kernels.runtime.workspace import Stats
from .kernels.targets.describe import KernelReport

_OBJECTS = {
    "gpuconv._edges.Edges": Edges,
    "gpuconv._explain.explain": explain,
    "gpuconv._irreps.Term": MulIrrep,
    "gpuconv._layout.convert_layout": convert_layout,
    "gpuconv._precompile.precompile": precompile,
    "gpuconv._report.Report": Report,
    "gpuconv._table.Tabulated": Tabulated,
    "gpuconv.kernels.arena.Block": Buffer,
    "gpuconv.kernels.describe.KernelReport": KernelReport,
    "gpuconv.kernels.workspace.Stats": Stats,
}

for _path, _object in _OBJECTS.items():
    _module, _, _name = _path.rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _object)

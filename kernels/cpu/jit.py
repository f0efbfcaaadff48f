"""Compiles LLVM IR for this machine and loads it."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from .. import tuning
from ..tuning import Tuning

# ctypes releases the GIL for the length of each call.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True)
class Processor:
    """What the compiler may assume, in LLVM's words."""

    name: str
    features: str

    @property
    def tuning(self) -> Tuning:
        features = self.features.split(",")
        if not llvm.get_process_triple().startswith("x86"):
            return tuning.NEON
        return tuning.AVX512 if "+avx512f" in features else tuning.AVX2 if "+avx" in features else tuning.SSE


@cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not list them; there the name implies them.
        features = ""
    return Processor(llvm.get_host_cpu_name(), features)


class Library:
    """A module's machine code, which lives as long as this object. Calling it calls `run`."""

    def __init__(self, source: str, processor: Processor) -> None:
        triple = llvm.get_process_triple()
        machine = _target().create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)
        # A context of its own, so that its constants are freed with it.
        self._context = llvm.create_context()
        module = llvm.parse_assembly(source, self._context)
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        # The code is already as it should be, but for variables in memory. More passes only cost time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._run = _SIGNATURE(self._engine.get_function_address("run"))

    def __call__(self, table: Any, worker: int) -> None:
        self._run(table.buffer_info()[0], worker)

    def __del__(self) -> None:
        # The engine's module refers to the context, so the engine goes first.
        if hasattr(self, "_engine"):
            self._engine.close()


@cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    llvm.add_symbol("gpuconv_yield", ctypes.cast(give_way, ctypes.c_void_p).value)
    return llvm.Target.from_triple(llvm.get_process_triple())

"""Compiles LLVM IR for this machine and loads it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from .. import tuning
from ..tuning import Tuning

# ctypes releases the GIL for the length of each call.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 6)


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
    """Machine code that lives as long as this object."""

    def __init__(self, source: str, processor: Processor) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)
        self._context = llvm.create_context()
        module = llvm.parse_assembly(source, self._context)
        module.triple = llvm.get_process_triple()
        module.data_layout = str(machine.target_data)
        module.verify()
        # The code is already as it should be, but for variables in memory. More passes only cost time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def function(self, name: str) -> Callable[..., None]:
        return _SIGNATURE(self._engine.get_function_address(name))

    def __del__(self) -> None:
        # The engine's module refers to the context, so the engine goes first.
        if hasattr(self, "_engine"):
            self._engine.close()

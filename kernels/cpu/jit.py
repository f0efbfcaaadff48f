"""Turns LLVM IR into a function that this process can call."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from .. import tuning
from ..tuning import Tuning

# Asked once: each call into LLVM takes a lock, which a fork outside a compilation could copy while held.
_TRIPLE = llvm.get_process_triple()

# ctypes releases the GIL for the length of each call.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True)
class Processor:
    """What the compiler may assume, in LLVM's words."""

    name: str
    features: str
    triple: str = _TRIPLE

    @property
    def tuning(self) -> Tuning:
        features = self.features.split(",")
        if not self.triple.startswith("x86"):
            return tuning.NEON
        return tuning.AVX512 if "+avx512f" in features else tuning.AVX2 if "+avx" in features else tuning.SSE

    @property
    def converts_float16(self) -> bool:
        return not self.triple.startswith("x86") or not {"+f16c", "+avx512f"}.isdisjoint(self.features.split(","))


@cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not list them; there the name implies them.
        features = ""
    return Processor(llvm.get_host_cpu_name(), features)


def version() -> str:
    return f"LLVM {llvm.llvm_version_info}"


def _machine(processor: Processor) -> Any:
    _initialise()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(cpu=processor.name, features=processor.features, opt=2, jit=True)


def build(source: str, processor: Processor) -> bytes:
    """An object file."""
    machine = _machine(processor)
    # A context of its own, so that its constants are freed with it.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        # The emitter has done the optimising, but leaves variables on the stack. More passes only cost time.
        with (
            llvm.create_new_module_pass_manager() as passes,
            llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)) as builder,
        ):
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
        return bytes(machine.emit_object(module))


class Library:
    """An object file, loaded for as long as this object lives."""

    def __init__(self, code: bytes, processor: Processor) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(processor))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("run")
        self.run = _SIGNATURE(self.address)


@cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    llvm.add_symbol("gpuconv_yield", ctypes.cast(give_way, ctypes.c_void_p).value)

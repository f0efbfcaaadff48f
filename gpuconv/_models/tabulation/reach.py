"""Finds the state that Python can reach from some modules, and the code there that is the user's own."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ...interop.torch import private
from ..swap import own_class

# The search runs on every call, so it stops at these sizes. A module's buffers may have any size.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_NUMBERS = 2048, 1024, 65536
_STOCK = frozenset({"gpuconv", "torch", "numpy", "e3nn", "sevenn", "nequip", "mace", *sys.stdlib_module_names})
_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_BOOKKEEPING = frozenset(vars(Module()))


@cache
def _is_stock(python_module: str) -> bool:
    parts = python_module.split(".")
    return parts[parts[0].startswith("<torch_package")] in _STOCK


class Reach:
    """A search, nearest first, through attributes, closures, defaults and containers. It does not follow globals."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.collections: list[Any] = []
        """Lists, sets and deques."""
        self.fields: list[tuple[Any, str]] = []
        """Closure cells and slots, each as an object and the name of its attribute."""
        self.arrays: list[Any] = []
        """Tensors and NumPy arrays."""
        self.custom: list[Any] = []
        """The callables that are not from torch or the models' own packages, and so may keep state anywhere."""
        queue: list[Any] = list(modules)
        seen = set(map(id, queue))
        for one, _ in zip(queue, range(_MOST_OBJECTS), strict=False):
            for held in self._visit(one):
                if type(held) not in _ATOMS and id(held) not in seen:
                    seen.add(id(held))
                    queue.append(held)

    def _visit(self, one: Any) -> Iterable[Any]:
        """Note the state that it has, and give the objects that it holds."""
        if isinstance(one, Module):
            return self._module(one)
        if isinstance(one, FunctionType):
            if not _is_stock(one.__globals__.get("__name__", "")):
                self.custom.append(one)
            self.dicts.append(vars(one))
            return *vars(one).values(), *(one.__closure__ or ()), *(one.__defaults__ or ()), one.__kwdefaults__
        if isinstance(one, CellType):
            return [self._field(one, "cell_contents")]
        if isinstance(one, (Tensor, np.ndarray)):
            if (one.numel() if isinstance(one, Tensor) else one.size) <= _MOST_NUMBERS:
                self._array(one)
            return ()
        # e3nn's irreps are tuples that hold no state, and whose `len` may raise.
        if isinstance(one, tuple) and type(one) is not tuple and _is_stock(type(one).__module__):
            return ()
        if isinstance(one, (dict, list, set, deque, tuple)):
            return self._container(one) if len(one) <= _MOST_ITEMS else ()
        if isinstance(one, (MethodType, BuiltinMethodType)):
            return one.__self__, getattr(one, "__func__", None)
        if isinstance(one, (staticmethod, classmethod)):
            return [one.__func__]
        if isinstance(one, partial):
            return one.func, *one.args, one.keywords, vars(one)
        if isinstance(one, type):
            return () if _is_stock(one.__module__) else (*vars(one).values(), *one.__bases__)
        if not _is_stock(type(one).__module__):
            return *self._instance(one), getattr(one, "__dict__", None)
        # Other objects of the libraries, such as loggers and queues, are shared with threads that we must not undo.
        return (
            [getattr(one, "__dict__", None)] if callable(one) or isinstance(one, (SimpleNamespace, Namespace)) else ()
        )

    def _module(self, module: Module) -> Iterable[Any]:
        # A scripted module keeps its state in C++.
        if isinstance(module, torch.jit.ScriptModule):
            return ()
        attributes, kind = vars(module), own_class(module)
        self.dicts.append(attributes)
        if module._buffers:
            self.dicts.append(module._buffers)
            for buffer in module._buffers.values():
                if buffer is not None:
                    self._array(buffer)
        held = [attributes[name] for name in attributes.keys() - _BOOKKEEPING if not name.startswith("_gpuconv_")]
        if not _is_stock(kind.__module__):
            held += *self._instance(module), module._parameters, module._modules, module._buffers
        return *held, *module._modules.values(), kind.forward

    def _instance(self, one: Any) -> Iterable[Any]:
        """The class and the slots of an object of the user's."""
        if callable(one) and hasattr(type(one), "__weakref__"):
            self.custom.append(one)
        kinds = [kind for kind in type(one).__mro__ if "__slots__" in vars(kind)]
        slots = [name for kind in kinds for name, slot in vars(kind).items() if isinstance(slot, MemberDescriptorType)]
        return own_class(one), *(self._field(one, name) for name in slots)

    def _container(self, one: Any) -> Iterable[Any]:
        if isinstance(one, dict):
            self.dicts.append(one)
            return list(one.values())
        if not isinstance(one, tuple):
            self.collections.append(one)
        return list(one)

    def _field(self, owner: Any, name: str) -> Any:
        self.fields.append((owner, name))
        return read(owner, name)

    def _array(self, one: Any) -> None:
        if isinstance(one, np.ndarray) or not (private.is_wrapped(one) or one.is_meta or one.layout != torch.strided):
            self.arrays.append(one)


UNSET = object()


def read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # An empty slot, or an empty cell.
        return UNSET

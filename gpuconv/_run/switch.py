"""Switches a model between plain and accelerated, in far less time than `accelerate` and `restore` take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import ref

from torch.nn import Module

from .._models import surgery
from .._models.swap import _PREFIX, Role

_ABSENT = object()


class Switch:
    """Accelerates a model once, and keeps what that changed. It starts off, and does not keep the model alive.

    Attributes:
        replaced: how many modules are replaced with each thing.
    """

    def __init__(self, model: Module, tabulate: bool) -> None:
        before = [(module, type(module), dict(vars(module)), _children(module)) for module in model.modules()]
        try:
            self.replaced = surgery.accelerate(model, tabulate)
        finally:
            changes = [_Change(*entry) for entry in before]
            self._changes = [change for change in changes if change.matters]
            for module, *_ in before:
                if isinstance(module, Role):
                    module._release()
            self.turn(False)

    def turn(self, on: bool) -> None:
        for change in self._changes:
            if change.on != on:
                change.flip()


class _Change:
    """The class, attributes and children that one module does not have at present, but has in its other state."""

    def __init__(self, module: Module, kind: type, attributes: dict[str, Any], children: dict[str, Any]) -> None:
        self.module, self.kind, self.on = ref(module), kind, True
        self.attributes, self.children = _differing(attributes, vars(module)), _differing(children, _children(module))
        self.matters = bool(kind is not type(module) or self.attributes or self.children)

    def flip(self) -> None:
        module: Any = self.module()
        if module is None:
            return
        if self.on:
            # A role may have added an attribute during the call.
            self.attributes |= {name: _ABSENT for name in vars(module) if name.startswith(_PREFIX)}
        kind, self.kind, self.on = self.kind, type(module), not self.on
        object.__setattr__(module, "__class__", kind)
        _exchange(self.attributes, vars(module))
        _exchange(self.children, module._modules)


def _children(module: Module) -> dict[str, Any]:
    """A ScriptModule's `_modules` is not a dict."""
    return dict(module._modules.items())


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: old.get(name, _ABSENT) for name in {*old, *new} if old.get(name, _ABSENT) is not new.get(name, _ABSENT)
    }


def _exchange(kept: dict[str, Any], live: dict[str, Any]) -> None:
    for name, value in kept.items():
        kept[name] = live.get(name, _ABSENT)
        if value is _ABSENT:
            live.pop(name, None)
        else:
            live[name] = value

"""Gives a live module another `forward` by changing its class.

The object stays the same, so its parameters, buffers, children, hooks and every reference to it do too.
"""

from __future__ import annotations

import inspect
import logging
from typing import Any, ClassVar, TypeVar

import torch

from . import revive

FORMAT = 2
"""The newest format of pickles. They hold each Role's `NAME` and the attributes that start with `_PREFIX`: rename
neither. A Role's `__setstate__` reads the earlier formats too."""
_PREFIX = "_gpuconv_"
_NO_TORCHSCRIPT = (
    "the model is accelerated; expected a plain one, as TorchScript cannot call gpuconv: "
    "call gpuconv.restore(model) first"
)

log = logging.getLogger("gpuconv")


class Role(torch.nn.Module):
    """A mixin that goes in front of a module's original class, `_plain`, which `super()` then reaches."""

    NAME: ClassVar[str]
    _plain: ClassVar[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # MACE's tools and Sequential's slices build new models by calling `module.__class__`.
        return cls._plain(*arguments, **keywords) if arguments or keywords else object.__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return revive, (FORMAT, self.NAME, self._plain), self.__getstate__()  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(_NO_TORCHSCRIPT)

    def _release(self) -> None:
        """Undo any change that `unswap` would not, such as an added hook."""


def refuse_tracing() -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise RuntimeError(_NO_TORCHSCRIPT)


R = TypeVar("R", bound=Role)


_SUBCLASSES: dict[tuple[type, type], type] = {}


def subclass(role: type, plain: type) -> type:
    """The class with `role` in front of `plain`. It has the latter's name, as MACE tells models apart by that."""
    if (role, plain) not in _SUBCLASSES:
        # torch.jit.trace reads the nearest annotations, and would fail on a Role's before `refuse_tracing` is reached.
        annotations = next(filter(None, map(inspect.get_annotations, plain.__mro__)))
        members = {"_plain": plain, "__module__": role.__module__, "__annotations__": annotations}
        _SUBCLASSES[role, plain] = type(plain.__name__, (role, plain), members)
    return _SUBCLASSES[role, plain]


def swap(module: Any, role: type[R]) -> R:
    if not isinstance(module, role):
        module.__class__ = subclass(role, module.__class__)
    swapped: R = module
    return swapped


def unswap(module: Role) -> None:
    module._release()
    for name in [name for name in vars(module) if name.startswith(_PREFIX)]:
        delattr(module, name)
    module.__class__ = module._plain


def as_plain(module: Any) -> Any:
    """An object that shares the module's state, and has its original class."""
    view = object.__new__(own_class(module))
    view.__dict__ = module.__dict__
    return view


def own_class(module: Any) -> Any:
    """The class that it had before it was accelerated, unless something has subclassed it since."""
    kind = type(module)
    return module._plain if isinstance(module, Role) and kind.__bases__[-1] is module._plain else kind


def is_a(module: Any, package: str, *names: str) -> bool:
    """Whether it is of exactly such a class, unpatched: a subclass may compute anything.

    Going by name imports nothing, and also finds the copies of classes that `torch.package` loads.
    """
    kind = own_class(module)
    if kind.__name__ not in names or package not in kind.__module__.split(".")[:2] or "forward" in module.__dict__:
        return False
    # A patched `forward` shows in its globals, which `functools.wraps` does not disguise.
    defined_in = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return not {package, "torch"}.isdisjoint(defined_in.split(".")[:2])

"""torch tensors, through one operator: this module is the `Framework`."""

import sys

import torch as namespace

from ..framework import CONTAINERS
from ..untraced import untraced
from . import private, rules, trees
from .slots import apply, sort
from .tensors import (
    astype,
    beside,
    concrete,
    constant,
    describe,
    differ,
    dtype_name,
    from_host,
    loading,
    on_host,
    promoted,
    symbolic,
    to_host,
    zeros,
)

NAME = "torch"

__all__ = [
    "NAME",
    "apply",
    "astype",
    "beside",
    "concrete",
    "constant",
    "describe",
    "differ",
    "dtype_name",
    "from_host",
    "loading",
    "namespace",
    "on_host",
    "promoted",
    "sort",
    "symbolic",
    "to_host",
    "zeros",
]

rules.register()
# All such wrappers share their code, which would otherwise be compiled again for each function.
private.uncompiled(untraced(print))
for container in CONTAINERS:
    trees.register(container, sys.modules[__name__])

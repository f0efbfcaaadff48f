"""torch tensors, through one operator: this module is the `Framework`."""

import sys

import torch as namespace

from ..framework import CONTAINERS
from . import rules, trees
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
for container in CONTAINERS:
    trees.register(container, sys.modules[__name__])

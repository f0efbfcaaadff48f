"""Makes a Container a pytree, so that it passes through torch.func and torch.export."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..framework import Container
from . import private


def register(container: Container, adapter: Any) -> None:
    def flatten(instance: Any) -> tuple[list[Any], Any]:
        # One that holds another library's arrays has no leaves, and passes through whole.
        return (list(container.flatten(instance)), None) if container.opens(instance, adapter) else ([], instance)

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, whole = flatten(instance)
        return list(zip(map(private.GetAttrKey, container.fields), leaves, strict=False)), whole

    def unflatten(leaves: Iterable[Any], whole: Any) -> Any:
        return container.unflatten(adapter, tuple(leaves)) if whole is None else whole

    # A saved program holds its example inputs, and torch loads them with `weights_only`.
    torch.serialization.add_safe_globals([container.kind])
    private.register_pytree_node(
        container.kind, flatten, unflatten, serialized_type_name=container.name, flatten_with_keys_fn=flatten_with_keys
    )

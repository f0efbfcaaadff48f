"""Makes a Container a pytree, so that it passes through torch.func and torch.export."""

from __future__ import annotations

from typing import Any

import torch

from ..framework import Container
from . import private


def register(container: Container, adapter: Any) -> None:
    def flatten(instance: Any) -> tuple[list[Any], Any]:
        leaves, context = container.split(adapter, instance)
        return list(leaves), context

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, context = flatten(instance)
        return list(zip(map(private.GetAttrKey, container.fields), leaves, strict=False)), context

    def unflatten(leaves: Any, context: Any) -> Any:
        return container.join(adapter, context, leaves)

    # A saved program holds its example inputs, and torch loads them with `weights_only`.
    torch.serialization.add_safe_globals([container.kind])
    private.register_pytree_node(
        container.kind, flatten, unflatten, serialized_type_name=container.name, flatten_with_keys_fn=flatten_with_keys
    )

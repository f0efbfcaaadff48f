"""Lets a Container pass through jax's transforms, and into exported programs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from ..framework import Container


def register(container: Container, adapter: Any) -> None:
    """An instance that holds another library's arrays has no leaves, and comes out as it went in."""
    keys = [jax.tree_util.GetAttrKey(name) for name in container.fields]

    def flatten(instance: Any) -> tuple[tuple[Any, ...], Any]:
        return (container.flatten(instance), None) if container.opens(instance, adapter) else ((), instance)

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, foreign = flatten(instance)
        return list(zip(keys, leaves, strict=False)), foreign

    def unflatten(foreign: Any, leaves: Iterable[Any]) -> Any:
        return container.unflatten(adapter, tuple(leaves)) if foreign is None else foreign

    def serialize(foreign: Any) -> bytes:
        if foreign is not None:
            raise TypeError(f"{foreign!r} holds another library's arrays; expected jax's: use its .to(like=x)")
        return b""

    jax.tree_util.register_pytree_with_keys(container.kind, flatten_with_keys, unflatten, flatten)
    jax.export.register_pytree_node_serialization(
        container.kind, serialized_name=container.name, serialize_auxdata=serialize, deserialize_auxdata=lambda _: None
    )

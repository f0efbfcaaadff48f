"""Lets a Container pass through jax's transforms, and into exported programs."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from ..framework import Container


def register(container: Container, adapter: Any) -> None:
    keys = [jax.tree_util.GetAttrKey(name) for name in container.fields]
    flatten, unflatten = partial(container.split, adapter), partial(container.join, adapter)

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, foreign = flatten(instance)
        return list(zip(keys, leaves, strict=False)), foreign

    def serialize(foreign: Any) -> bytes:
        if foreign is not None:
            raise TypeError(f"{foreign!r} holds another library's arrays; expected jax's: use its .to(like=x)")
        return b""

    jax.tree_util.register_pytree_with_keys(container.kind, flatten_with_keys, unflatten, flatten)
    jax.export.register_pytree_node_serialization(
        container.kind, serialized_name=container.name, serialize_auxdata=serialize, deserialize_auxdata=lambda _: None
    )

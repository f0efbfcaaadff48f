"""Keeps torch.compile out of work on the host, such as building a product. It does not import torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """Make torch.compile break its graph at this function, or with `fullgraph=True` raise an error that says why."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if sys.modules.get("torch._dynamo"):
            return sys.modules["torch"].compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    # torch.compile looks for these attributes, which `torch.compiler.disable` would set.
    vars(call).update(
        _torchdynamo_disable=True,
        _torchdynamo_disable_msg=f"gpuconv's {function.__qualname__.removesuffix('.__init__')} runs on the host: "
        "call it outside the compiled function and pass in its result, or compile without fullgraph=True",
    )
    return cast(F, call)


def constant_result(function: F) -> F:
    """Make torch.compile call it once and keep the result, as `torch.compiler.assume_constant_result` does."""
    vars(function)["_dynamo_marked_constant"] = True
    return function

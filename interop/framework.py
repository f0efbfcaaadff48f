"""What a framework that traces and differentiates has to offer. Each adapter is a module with these names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ..kernels.runtime.protocols import Runtime
from .constant import Constant


class Container(NamedTuple):
    """A class that holds nothing but arrays, and so can pass through a framework's transforms."""

    kind: type
    name: str
    """What exported programs call it."""
    fields: tuple[str, ...]
    flatten: Callable[[Any], tuple[Any, ...]]
    unflatten: Callable[[Any, Sequence[Any]], Any]
    """Takes the adapter and the arrays, which may be placeholders of any type."""
    adapter: Callable[[Any], Any] | None
    """Gives that of an instance, if instances belong to one library."""

    def opens(self, instance: Any, adapter: Any) -> bool:
        """Whether a framework sees the instance's arrays as leaves."""
        return self.adapter is None or self.adapter(instance) is adapter


CONTAINERS: list[Container] = []
"""Each adapter registers these when it is imported."""


class Framework(Protocol):
    NAME: str
    namespace: Any
    """Has NumPy's broadcast_shapes, broadcast_to, concatenate, ones_like, sqrt and where."""

    def describe(self, array: Any) -> str:
        """Such as "a torch tensor on cpu". Arrays may meet in a call if this is equal."""

    def dtype_name(self, array: Any) -> str: ...

    def astype(self, array: Any, dtype: str) -> Any:
        """Where float64 is turned off, it stands for float32."""

    def promoted(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """The arrays as mixed precision wants them, if that is on."""

    def zeros(self, shape: Sequence[Any], like: Any) -> Any: ...

    def symbolic(self, value: Any) -> bool:
        """Whether it is a length that is being traced."""

    def concrete(self, array: Any) -> bool:
        """Whether its values can be read now."""

    def differ(self, first: Any, second: Any) -> bool:
        """Whether two lengths are known to differ. Where it is not known, the operator checks when it runs."""

    def to_host(self, array: Any) -> NDArray[Any]: ...

    def from_host(self, array: NDArray[Any], like: Any) -> Any:
        """On the device of `like`. If that is None, on one that every machine has."""

    def constant(self, numbers: Constant, like: Any) -> Any:
        """Their row, with the device and dtype of `like`."""

    def on_host(self, array: Any) -> bool:
        """Whether its values can be read now, with no wait for a device."""

    def beside(self, arrays: Sequence[Any], like: Any) -> Sequence[Any]:
        """On the device of `like`, which `describe` does not tell from theirs. If they are there, `arrays` itself."""

    def apply(self, text: str, values: Sequence[Any], walk: Sequence[Any]) -> Sequence[Any]:
        """The results of `operation.parse(text)`, differentiable to any order."""

    def sort(self, owners: Sequence[str], indices: Sequence[Any], counts: Sequence[Any]) -> Sequence[Any]:
        """The arrays of `walk.packed_shapes`, and then any more that this adapter's `apply` wants with them."""

    def loading(self, like: Any) -> AbstractContextManager[tuple[Runtime, bool]]:
        """Make the device of `like` ready to load code. Gives its runtime, and whether a capture is under way."""

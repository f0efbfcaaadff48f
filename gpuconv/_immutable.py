"""The base of public classes that are immutable and picklable. `Options` alone is a frozen dataclass instead."""

from __future__ import annotations

from typing import Any, ClassVar, Self


class Immutable:
    """A subclass sets its attributes with `_set`, and says what a pickle holds with `_save` and `_load`.

    Pickles hold plain values and a format number, so attributes are free to change between versions.
    """

    _FORMAT: ClassVar[int] = 1
    """The newest format. `_load` reads every earlier one too."""

    def _set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def _save(self) -> dict[str, Any]:
        """The state to pickle. It may name an earlier "format", if that is enough to hold it."""
        raise NotImplementedError

    def _load(self, state: dict[str, Any], version: int) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name}: a {type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete {name}: a {type(self).__name__} is immutable")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"format": self._FORMAT} | self._save()

    def __setstate__(self, state: dict[str, Any]) -> None:
        rest = dict(state)
        version = rest.pop("format")
        check_format(self, version, self._FORMAT)
        self._load(rest, version)


def check_format(instance: object, version: object, newest: int) -> None:
    """Refuse a pickle that a later gpuconv wrote."""
    if version not in (known := range(1, newest + 1)):
        raise ValueError(
            f"the pickled {type(instance).__name__} has format {version}; "
            f"expected {' or '.join(map(str, known))}: upgrade gpuconv"
        )

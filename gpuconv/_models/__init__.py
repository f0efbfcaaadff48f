"""`accelerate` and `restore`, which speed up other packages' torch models in place.

`surgery` goes through a model and gives its modules *roles* (`swap`): classes that go in front of their own, and
override `forward`. The roles for e3nn's modules and radial networks are in `product`, `nodes`, `gates`, `harmonics`
and `radial`, and those for one package's in `families`. They need torch, so this file imports them only when it is
called.
"""

from __future__ import annotations

from typing import Any, TypeVar

AnyModel = TypeVar("AnyModel")


def accelerate(model: AnyModel, *, tabulate: bool = False) -> AnyModel:
    """Make a model compute the same function with gpuconv's kernels. It is changed in place, and returned.

    Parameters and state-dict keys stay as they are, so optimisers and checkpoints go on working. The logger
    "gpuconv" says what was replaced, what was left and why, and each table's measured error.

    Args:
        model: a SevenNet, NequIP, Allegro or MACE model, an ASE calculator that holds one, or SevenNet's ML-IAP
            wrapper. In any other torch module, each `e3nn.o3.TensorProduct` is replaced.
        tabulate: replace each radial network that depends only on an edge's length and species with a
            `RadialTable`. A table is fitted again when its weights change, and is not used in training. The last
            call decides.

    Raises:
        ValueError: if there is nothing to replace.
    """
    from . import surgery

    surgery.accelerate(model, tabulate)
    return model


def restore(model: AnyModel) -> AnyModel:
    """Undo `accelerate` in place, keeping the current weights, and return the model or calculator."""
    from . import surgery

    surgery.restore(model)
    return model


def revive(version: int, role: str, plain: type) -> Any:
    """An empty accelerated module, for unpickling. Pickles call this, so its path and arguments are fixed."""
    from . import surgery, swap

    if version not in range(1, swap.FORMAT + 1):
        raise ValueError(
            f"the pickled {plain.__name__} has format {version}; expected 1 to {swap.FORMAT}: upgrade gpuconv"
        )
    return object.__new__(swap.subclass(surgery.role_named(role), plain))

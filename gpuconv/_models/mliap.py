"""Accelerates SevenNet's wrapper for LAMMPS's ML-IAP, which builds its model in its first call.

The model is not built any sooner here: the wrapper is pickled for LAMMPS, and each rank builds its own, on its own GPU.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from . import accelerate
from .swap import log

_BUILD = "_ensure_model_initialized"


def is_wrapper(holder: object) -> bool:
    """By name, as importing the class needs LAMMPS."""
    return any(
        (base.__module__, base.__name__) == ("sevenn.mliap", "SevenNetMLIAPWrapper") for base in type(holder).__mro__
    )


def defer(wrapper: Any, tabulate: bool) -> bool:
    """If there is no model yet, has it accelerated once it is built, and returns True."""
    if not hasattr(type(wrapper), _BUILD) or not hasattr(wrapper, "model"):
        raise ValueError(f"model is a SevenNetMLIAPWrapper with no {_BUILD} or model; expected that of sevenn 0.13")
    if wrapper.model is not None:
        return False
    for name in ("use_cueq", "use_flash", "use_oeq"):
        if getattr(wrapper, name, False):
            raise ValueError(f"model is a SevenNetMLIAPWrapper with {name}=True; expected no other accelerator")
    setattr(wrapper, _BUILD, partial(build, wrapper, tabulate))
    log.info("the ML-IAP wrapper's model will be accelerated when its first call builds it")
    return True


def release(wrapper: Any) -> bool:
    """Undoes `defer`. Returns whether there is no model yet."""
    if getattr(vars(wrapper).get(_BUILD), "func", None) is build:
        delattr(wrapper, _BUILD)
    return wrapper.model is None


def build(wrapper: Any, tabulate: bool) -> None:
    """Pickled wrappers call this, so its path and arguments are fixed."""
    if wrapper.model is not None:
        return
    getattr(type(wrapper), _BUILD)(wrapper)
    # After a failure, the next call must fail too, and not run the plain model.
    model, wrapper.model = wrapper.model, None
    wrapper.model = accelerate(model, tabulate=tabulate)

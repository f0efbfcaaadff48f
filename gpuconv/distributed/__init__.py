"""One graph over several processes: parts with ghost rows, and the exchange that fills those rows.

Only `exchange` needs torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._part import Part
from ._partition import partition

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

__all__ = ["Part", "exchange", "partition"]


def exchange(x: Tensor, part: Part, *, group: ProcessGroup | None = None) -> Tensor:
    """`x` followed by its ghost rows, which come from the ranks that own them. It is differentiable to any order.

    This is a collective call, and so is each backward pass through it: every rank of the group has to make it.

    Args:
        x: a torch tensor with a row for each of `part.nodes`. Its dtype and other axes are the same on all ranks.
        part: the one whose `index` is this process's rank in the group.
        group: a `torch.distributed` group with a rank for each part; by default, the whole world.

    Returns:
        A row for each of `part.nodes` and then for each of `part.ghosts`, as `conv` takes them with `part.graph`.

    Raises:
        TypeError, ValueError: on every rank, if the arguments of any are wrong. The group can still be used.
        RuntimeError: if a rank has died, is in another exchange, or does not arrive within the group's timeout.
    """
    from . import _halo

    result: Tensor = _halo.exchange(x, part, group)
    return result


# So that pickles name the public path, and the private modules stay free to move.
Part.__module__ = __name__

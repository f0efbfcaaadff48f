"""The tensor product with no graph, on NumPy or CuPy arrays: one result for each row, with broadcasting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ._arguments import common_dtype
from ._lowering import Product, with_no_graph
from ._options import Options
from ._shapes import leading_shape, shapes_of
from .interop import adopted, common_device
from .kernels.call import Call
from .kernels.form import EDGE
from .kernels.storage import partial_name
from .kernels.walk import MAX_COUNT, lookup_name
from .kernels.workspace import MANAGER


def row_by_row(product: Product, x: Any, y: Any, w: Any) -> Any:
    arrays = {"x": adopted("x", x), "y": adopted("y", y), "w": adopted("w", w)}
    device = common_device(arrays)
    dtype = np.dtype(common_dtype(arrays))
    leading = leading_shape(product, arrays, np)
    rows, width = math.prod(leading), product.widths["z"][0]
    if rows > MAX_COUNT:
        raise ValueError(f"{shapes_of(arrays)}, which give {rows} rows; expected at most {MAX_COUNT}")

    with device.active() as queue:
        z = device.empty((rows, width), dtype)
        if rows:
            # An operand that repeats is read through a table of row numbers, or at stride 0, and never expanded.
            views, indices, lookups, counts = {}, [], {}, {EDGE: rows}
            for name, array in arrays.items():
                count = math.prod(array.shape[:-1])
                view = device.view(array.reshape(count, array.shape[-1]))
                views[name] = view._replace(stride=0) if count == 1 else view
                indices.append(EDGE if count in (1, rows) else f"{name}_row")
                if indices[-1] != EDGE:
                    numbers = device.namespace.arange(count, dtype=np.int32).reshape(array.shape[:-1])
                    lookups[lookup_name(EDGE, indices[-1])] = device.view(
                        device.namespace.broadcast_to(numbers, leading).ravel()
                    )
                    counts[indices[-1]] = count
            views[partial_name("z")] = device.view(z)
            problem = with_no_graph(product, (*indices, EDGE), dtype.itemsize)
            strides = {name: view.stride for name, view in views.items()}
            limit = Options().workspace_limit
            call = Call(device.runtime, problem, counts, strides, limit=limit, threads=None, capturing=queue.capturing)
            views |= lookups
            call.run(
                queue, [views[name].address for name in (*call.plan.inputs, *call.plan.outputs, *call.plan.lookups)]
            )
            if queue.capturing:
                MANAGER.hold(queue, views)
        return z.reshape(*leading, width)

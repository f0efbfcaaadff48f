"""The tensor product with no graph, on NumPy or CuPy arrays: one result for each row, with broadcasting."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._arguments import common_dtype
from .._options import Options
from ..interop import adopted, common_device
from ..kernels.form.csr import MAX_COUNT, lookup_name
from ..kernels.form.form import EDGE
from ..kernels.form.settings import Settings
from ..kernels.form.terms import TYPES
from ..kernels.runtime.call import Call
from ..kernels.runtime.workspace import MANAGER
from ..kernels.schedule.storage import partial_name
from .lowering import Product, with_no_graph
from .shapes import is_shared, leading_shape, shapes_of
from .weights import Weights


def row_by_row(product: Product, x: Any, y: Any, weights: Weights) -> Any:
    arrays = {name: adopted(name, array) for name, array in {"x": x, "y": y, **weights.arrays}.items()}
    device = common_device(arrays)
    weights.check_dtype(str(arrays["x"].dtype))
    dtype = common_dtype(arrays)
    leading = leading_shape(product, weights.source, arrays, np)
    rows, width = math.prod(leading), product.widths["z"][0]
    if rows > MAX_COUNT:
        raise ValueError(f"{shapes_of(arrays)}, which give {rows} rows; expected at most {MAX_COUNT}")

    with device.active() as queue:
        extras = weights.on_device(device, arrays, leading, queue.capturing)
        z = device.empty((rows, width), arrays["x"].dtype)
        if rows:
            # An operand that repeats is read through a table of row numbers, or at stride 0, and never expanded.
            views, indices, counts = (
                {"table" if weights.table else TYPES: device.view(one) for one in extras},
                {},
                {EDGE: rows},
            )
            for name, given in arrays.items():
                if is_shared(product, name):
                    views[name] = device.view(given, whole=True)
                    continue
                array = given[..., None] if name == "lengths" else given
                count = math.prod(array.shape[:-1])
                view = device.view(array.reshape(count, array.shape[-1]))
                views[name] = view._replace(stride=0) if count == 1 else view
                if count not in (1, rows):
                    letter = name if name in ("x", "y") else "w"
                    index = indices[letter] = f"{letter}_row"
                    numbers = device.namespace.arange(count, dtype=np.int32).reshape(array.shape[:-1])
                    views[lookup_name(EDGE, index)] = device.view(
                        device.namespace.broadcast_to(numbers, leading).ravel()
                    )
                    counts[index] = count
            views[partial_name("z")] = device.view(z)
            problem = with_no_graph(product, tuple(indices.get(name, EDGE) for name in "xywz"), dtype, weights.source)
            strides = {name: view.stride for name, view in views.items()}
            call = Call(device.runtime, problem, counts, strides, Settings(*Options()._key), queue.capturing)
            call.run(queue, [views[name].address for name in call.plan.addresses[:-1]])
            if queue.capturing:
                MANAGER.hold(queue, views)
            weights.outlive(device, queue, extras)
        return z.reshape(*leading, width)

"""ARG_MAX and ARG_MIN. Of several equal items, the first wins."""

from math import prod

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    one_axis,
    operands,
    require,
    require_shape,
    result,
    suffix_of,
)
from snugfit.embedded.kernels.lines import domain_of, shared_axes
from snugfit.embedded.kernels.pixels import map_pixels
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Layer


@register_kernel("ARG_MAX", "ARG_MIN")
def extreme(layer: Layer) -> Kernel:
    (x, given), y = operands(layer, 2), result(layer)
    common_type(x, among=REALS)
    function = f"sf_extreme_{suffix_of(x)}"
    require(y.dtype in ("int32", "int64"), f"its output is {y.dtype}, not int32 or int64")
    require(x.size, "its input is empty")
    axis = one_axis(given, x)
    require_shape(y, (*x.shape[:axis], *x.shape[axis + 1 :]))
    fields = {
        "length": x.shape[axis],
        "inner": prod(x.shape[axis + 1 :]),
        "seeks_least": int(layer.op == "ARG_MIN"),
        "index_bytes": y.itemsize,
    }
    grid = domain_of(x, [it for it in shared_axes([x]) if it < axis])
    params = Struct("sf_extreme_params", fields)
    return map_pixels(function, x, y, params, grid=grid, itemwise=False)

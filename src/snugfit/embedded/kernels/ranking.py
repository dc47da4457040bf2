"""TOPK_V2."""

from snugfit.embedded.kernel import Kernel, Read, grid_of
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    integers,
    operands,
    require,
    require_shape,
    suffix_of,
)
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Layer


@register_kernel("TOPK_V2")
def top(layer: Layer) -> Kernel:
    x, given = operands(layer, 2)
    require(len(layer.outputs) == 2, f"it has {len(layer.outputs)} outputs, and should have two")
    values, places = layer.outputs
    common_type(x, values, among=REALS)
    require(places.dtype == "int32", f"its indices are {places.dtype}, not int32")
    require(x.shape and x.size and given.size == 1, "it needs an axis, and one number for k")
    (count,), depth, grid = integers(given, "k"), x.shape[-1], grid_of(x)
    require(0 < count <= depth, f"it takes {count} of {depth} items")
    for y in layer.outputs:
        require_shape(y, (*x.shape[:-1], count))
    code = f"sf_top_{suffix_of(x)}($in0, $out0, $out1, $part, {depth}, {count});"
    return Kernel(code, (Read.pointwise(x, grid),), layer.outputs, grid, flops=x.size)

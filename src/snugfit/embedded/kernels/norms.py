"""L2_NORMALIZATION and L2_POOL_2D."""

from math import prod

import numpy as np

from snugfit.embedded.kernel import Kernel
from snugfit.embedded.kernels.checks import (
    alike,
    common_type,
    operands,
    require,
    result,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.pixels import map_pixels
from snugfit.embedded.kernels.quantized import activation_range
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.kernels.windows import sliding
from snugfit.embedded.network import Layer

_MOST_SQUARED = 2**15  # so that a sum of squares of int8 items fits an int32


@register_kernel("L2_NORMALIZATION")
def normalize(layer: Layer) -> Kernel:
    x, y = alike(layer)
    require(x.shape, "its input is a scalar")
    activation = layer.options.get("fused_activation_function", "NONE")
    require(activation == "NONE", f"it has a fused {activation}")
    depth, zero = x.shape[-1], 0
    if x.dtype == "int8":  # The range of results fixes their scale.
        require(depth <= _MOST_SQUARED, f"its last axis has {depth} items, over {_MOST_SQUARED}")
        zero = scale_and_zero(x)[1]
    function, params = f"sf_normalize_{suffix_of(x)}", np.array([depth, zero], np.int32)
    return map_pixels(function, x, y, params, itemwise=False, flops_per_item=3)


@register_kernel("L2_POOL_2D")
def l2_pool(layer: Layer) -> Kernel:
    (x,), y = operands(layer, 1), result(layer)
    common_type(x, y, among=("float32",))
    taps = layer.options.get("filter_height", 0), layer.options.get("filter_width", 0)
    window = sliding(layer, x, y, taps, prod(x.shape[-1:]))
    limits = activation_range(layer.options.get("fused_activation_function", "NONE"), y)
    return Kernel(
        "sf_l2_pool($in0, $out0, $part, $window, $limits);",
        (window.read(x),),
        (y,),
        window.domain,
        {"window": window.struct, "limits": np.array(limits, np.float32)},
        flops=2 * y.size * prod(min(it.size, it.taps) for it in (window.rows, window.columns)),
    )

"""SOFTMAX and LOG_SOFTMAX."""

import math

import numpy as np

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels import transcendental
from snugfit.embedded.kernels.checks import (
    REALS,
    alike,
    common_type,
    operands,
    require,
    require_shape,
    result,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.pixels import map_pixels
from snugfit.embedded.kernels.quantized import quantize_multiplier
from snugfit.embedded.kernels.sampling import libm, sampled_s16
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Array, Layer, Tensor

_INTEGER_BITS = 5  # of an exponent
_MOST_S16 = 2**16  # items whose exponentials add up to an int32


@register_kernel("SOFTMAX")
def softmax(layer: Layer) -> Kernel:
    (x,), y = operands(layer, 1), result(layer)
    require(x.shape, "its input is a scalar")
    require_shape(y, x.shape)
    if (x.dtype, y.dtype) != ("int8", "int16"):
        common_type(x, y, among=REALS)
    beta = float(layer.options.get("beta", 0))
    require(math.isfinite(beta), f"its beta is {beta}")
    params: Array | Struct = Struct("sf_softmax_params", {"depth": x.shape[-1], "beta": beta})
    if x.dtype != "float32":
        require(beta >= 0, f"its beta is {beta:g}, and cannot be negative for {x.dtype}")
        params = (_params_s8 if x.dtype == "int8" else _params_s16)(x, y, beta)
    function = f"sf_softmax_{suffix_of(x)}"
    return map_pixels(function, x, y, params, itemwise=False, flops_per_item=5)


@register_kernel("LOG_SOFTMAX")
def log_softmax(layer: Layer) -> Kernel:
    x, y = alike(layer)
    require(x.shape, "its input is a scalar")
    params = [x.shape[-1]]
    if x.dtype == "int8":
        _require_scale(y, 16, 127)
        scale = scale_and_zero(x)[0]
        radius, table = _exponentials(scale)
        params += *transcendental.fixed_factor(scale, _INTEGER_BITS), min(radius, 255), *table
    function = f"sf_log_softmax_{suffix_of(x)}"
    return map_pixels(function, x, y, np.array(params, np.int32), itemwise=False, flops_per_item=5)


def _params_s8(x: Tensor, y: Tensor, beta: float) -> Array:
    bits = 8 * y.itemsize
    _require_scale(y, 2**bits, np.iinfo(y.dtype).min)
    _, table = _exponentials(beta * scale_and_zero(x)[0])
    return np.array([x.shape[-1], bits, *table], np.int32)


def _params_s16(x: Tensor, y: Tensor, beta: float) -> Array:
    _require_scale(y, 2**15, 0)
    depth = x.shape[-1]
    require(depth <= _MOST_S16, f"its last axis has {depth} items, over {_MOST_S16}")
    multiplier, shift = quantize_multiplier(scale_and_zero(x)[0] * beta / (10 / 65535))
    exps = sampled_s16(libm("expf"), (10 / 65535, 2**15 - 1), (2 / 65535, 0))
    inverses = sampled_s16(lambda it: 1 / (1 + it), (1 / 65535, -(2**15)), (2 / 65535, 0))
    halves = *divmod(depth, 2**16), *divmod(multiplier, 2**16)
    return np.array([*halves, shift, *exps, *inverses]).astype(np.int16)


def _require_scale(y: Tensor, steps: int, zero: int) -> None:
    found, found_zero = scale_and_zero(y)
    require(
        math.isclose(found, 1 / steps, rel_tol=1e-3) and found_zero == zero,
        f"its output needs the scale 1/{steps} and the zero point {zero}",
    )


def _exponentials(scale: float) -> tuple[int, list[int]]:
    """Returns the most steps below the greatest item that count, and a table of their exponentials
    that starts with its last index."""
    below = np.arange(256)
    exponents, radius = transcendental.to_fixed(-below, scale, _INTEGER_BITS)
    exps = np.where(below <= radius, transcendental.exp(exponents, _INTEGER_BITS), 0)
    exps[exps < 2**11] = 0  # these add nothing to the sum, and round to no result
    last = min(int(np.flatnonzero(exps)[-1]) + 1, 255)
    return radius, [last, *exps[: last + 1].tolist()]

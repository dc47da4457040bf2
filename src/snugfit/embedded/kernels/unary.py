"""Activations. In int8, each is a table of its 256 results."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels import transcendental
from snugfit.embedded.kernels.checks import (
    REALS,
    alike,
    require,
    require_symmetric,
    scale_and_zero,
)
from snugfit.embedded.kernels.conversions import (
    conversion,
    every_value,
    quantized,
    requantized,
    stored,
)
from snugfit.embedded.kernels.pixels import look_up, map_pixels
from snugfit.embedded.kernels.quantized import quantize_multiplier, rescale
from snugfit.embedded.kernels.sampling import logistic_curve
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.kernels.transcendental import shift_right
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.errors import UnsupportedError

_RELUS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_INTEGER_BITS = 4  # of the argument of LOGISTIC and TANH
_INT16 = -(2**15), 2**15 - 1


def byte_table(layer: Layer) -> Array | None:
    """Returns a layer's result for each stored input, from the least to the greatest. None unless
    it is an activation or a QUANTIZE of 8 bits that has a kernel."""
    with suppress(UnsupportedError):  # lowering it gives the reason
        if layer.op == "QUANTIZE":
            x, y = conversion(layer)
            return requantized(every_value(x), x, y) if x.itemsize == 1 else None
        if layer.op in _TABLES:
            x, y = alike(layer, REALS)
            return _TABLES[layer.op](layer, x, y) if x.dtype == "int8" else None
    return None


def _relu(layer: Layer, x: Tensor, y: Tensor) -> Array:
    limits = np.array(_RELUS[layer.op], np.float32)
    if layer.op == "RELU6":  # TFLite Micro keeps the input's scale, whatever the output's is.
        return np.asarray(np.clip(every_value(x), *quantized(limits, x)), y.dtype)
    return np.asarray(np.clip(requantized(every_value(x), x, y), *quantized(limits, y)))


def _leaky_relu(layer: Layer, x: Tensor, y: Tensor) -> Array:
    scale, steps = _steps(x)
    slope = quantize_multiplier(scale * _alpha(layer) / scale_and_zero(y)[0])
    return np.where(steps < 0, stored(rescale(steps, *slope), y), requantized(every_value(x), x, y))


def _squashed(layer: Layer, x: Tensor, y: Tensor) -> Array:
    """Returns the table of a logistic or a tanh. The range of results fixes the output's scale, so
    TFLite Micro does not look at it."""
    scale, steps = _steps(x)
    fixed, radius = transcendental.to_fixed(steps, scale, _INTEGER_BITS)
    if layer.op == "TANH":
        results = shift_right(transcendental.tanh(fixed, _INTEGER_BITS), 24)
    else:
        require(scale_and_zero(y)[1] == -128, "its output needs the zero point -128")
        results = shift_right(transcendental.logistic(fixed, _INTEGER_BITS), 23) - 128
    ends = steps <= -radius, steps >= radius
    return np.select(ends, [-128, 127], results.clip(-128, 127)).astype(np.int8)


def _hard_swish(layer: Layer, x: Tensor, y: Tensor) -> Array:
    """Returns the table of a hard swish, in 16 bits: the input at about the output's scale, times a
    ramp from 0 to 1."""
    scale, steps = _steps(x)
    fine, fine_scale = steps << 7, scale / 2**7
    out_scale, zero = scale_and_zero(y)
    multiplier, shift = _multiplier_16(fine_scale / out_scale)
    require(shift <= 0, "the scale of its output is far too fine for that of its input")
    ramp_multiplier, ramp_shift = _multiplier_16(fine_scale / (3 / 2**15))

    ramp = (fine << max(ramp_shift - 1, 0)).clip(*_INT16)
    ramp = (ramp * ramp_multiplier + 2**14) >> 15
    ramp = (2 * ramp).clip(*_INT16) if ramp_shift > 0 else shift_right(ramp, -ramp_shift)
    product = ((ramp + 2**15) >> 1) * ((fine * multiplier + 2**14) >> 15)
    results = shift_right(np.sign(product) * (np.abs(product) >> 15), -shift)
    return np.asarray((results + zero).astype(np.int16).clip(-128, 127), np.int8)


_TABLES: dict[str, Callable[[Layer, Tensor, Tensor], Array]] = {
    **dict.fromkeys(_RELUS, _relu),
    "LEAKY_RELU": _leaky_relu,
    "LOGISTIC": _squashed,
    "TANH": _squashed,
    "HARD_SWISH": _hard_swish,
}


@register_kernel(*_TABLES)
def activation(layer: Layer) -> Kernel:
    x, y = alike(layer, REALS)
    if x.dtype == "int8":
        return look_up(x, y, _TABLES[layer.op](layer, x, y))
    if x.dtype == "int16":
        require(layer.op != "HARD_SWISH", "it is int16, which TFLite Micro lacks too")
        require_symmetric(x, y)
        return (_squashed_s16 if layer.op in ("LOGISTIC", "TANH") else _relu_s16)(layer, x, y)
    if layer.op in _RELUS:
        return map_pixels("sf_relu_f32", x, y, np.array(_RELUS[layer.op], np.float32))
    params = np.array([_alpha(layer)], np.float32) if layer.op == "LEAKY_RELU" else None
    return map_pixels(f"sf_{layer.op.lower()}_f32", x, y, params)


def slopes(
    x: Tensor, y: Tensor, above: float, below: float, limits: Sequence[int] = _INT16
) -> Kernel:
    """Returns a kernel for int16 that has one factor from 0 up, and another below 0."""
    factors = *quantize_multiplier(above), *quantize_multiplier(below)
    params = Struct("sf_slopes", {"factors": factors, "low": limits[0], "high": limits[1]})
    return map_pixels("sf_slopes_s16", x, y, params)


def _relu_s16(layer: Layer, x: Tensor, y: Tensor) -> Kernel:
    scale, out_scale = scale_and_zero(x)[0], scale_and_zero(y)[0]
    if layer.op == "LEAKY_RELU":
        return slopes(x, y, scale / out_scale, scale * _alpha(layer) / out_scale)
    ratio, like = (1.0, x) if layer.op == "RELU6" else (scale / out_scale, y)
    limits = quantized(np.array(_RELUS[layer.op], np.float32), like)
    return slopes(x, y, ratio, ratio, limits.tolist())


def _squashed_s16(layer: Layer, x: Tensor, y: Tensor) -> Kernel:
    scale, (out_scale, _) = scale_and_zero(x)[0], scale_and_zero(y)
    require(abs(math.log2(out_scale) + 15) < 1e-3, "its output needs the scale 1/32768")
    multiplier, shift = 3 * 2**12 * scale, 0
    require(multiplier < 2**15, f"the scale of its input, {scale:g}, is too coarse")
    for exact in (3, 6) if layer.op == "TANH" else (3,):
        if abs(math.log2(multiplier / exact)) < 1e-3:  # TFLite Micro takes it for a power of two
            multiplier = exact
    while multiplier <= _INT16[1] / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    params = np.array([int(multiplier), shift, *logistic_curve()], np.uint16)
    return map_pixels(f"sf_{layer.op.lower()}_s16", x, y, params)


def _alpha(layer: Layer) -> float:
    alpha = float(layer.options.get("alpha", 0))
    require(math.isfinite(alpha), f"its alpha is {alpha}")
    return float(np.float32(alpha))


def _steps(x: Tensor) -> tuple[float, Array]:
    """Returns a tensor's scale, and how far each value that it can store is from its zero point."""
    scale, zero = scale_and_zero(x)
    return scale, every_value(x) - zero


def _multiplier_16(real: float) -> tuple[int, int]:
    multiplier, shift = quantize_multiplier(real)
    return min((multiplier + 2**15) >> 16, _INT16[1]), shift

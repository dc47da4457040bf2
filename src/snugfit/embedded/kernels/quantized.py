"""TFLite Micro's fixed-point arithmetic, for the work that is done before the C is written."""

import math

import numpy as np
from numpy.typing import ArrayLike

from snugfit.embedded.kernels.checks import require, scale_and_zero
from snugfit.embedded.network import Array, Tensor

FLOAT_MAX = float(np.finfo(np.float32).max)
ACTIVATIONS = {
    "NONE": (-FLOAT_MAX, FLOAT_MAX),
    "RELU": (0.0, FLOAT_MAX),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}


def quantize_multiplier(real: float) -> tuple[int, int]:
    """Returns `real` as `multiplier * 2 ** (shift - 31)`, with a shift from -31 to 31."""
    require(abs(real) < 2**31 - 0.5, f"its scales give the factor {real:g}, which is out of range")
    fraction, shift = math.frexp(real)
    multiplier = int(math.copysign(math.floor(abs(fraction) * 2**31 + 0.5), fraction))
    if multiplier == 2**31:
        multiplier, shift = 2**30, shift + 1
    return (multiplier, shift) if shift >= -31 else (0, 0)


def rescale(x: ArrayLike, multiplier: ArrayLike, shift: ArrayLike) -> Array:
    """Returns `x * multiplier * 2 ** (shift - 31)` as int32, rounded twice as `sf_rescale` does."""
    x, multiplier, shift = (np.asarray(it, np.int64) for it in (x, multiplier, shift))
    left, right = np.maximum(shift, 0), np.maximum(-shift, 0)
    high = ((x << left).astype(np.int32) * multiplier + 2**30) >> 31
    rounded = np.sign(high) * ((np.abs(high) + (1 << right >> 1)) >> right)
    return np.asarray(rounded).astype(np.int32)


def activation_range(activation: str, output: Tensor) -> tuple[float, float]:
    """Returns what a fused activation clamps `output` to: `int`s if that is quantised. Both are
    finite."""
    require(activation in ACTIVATIONS, f"its fused activation {activation} is not supported")
    low, high = ACTIVATIONS[activation]
    if output.dtype == "float32":
        return low, high
    limits = np.iinfo(output.dtype)
    if activation == "NONE":
        return limits.min, limits.max
    scale, zero = scale_and_zero(output)

    def stored(real: float) -> int:
        with np.errstate(all="ignore"):
            steps = float(np.float32(real) / np.float32(scale))  # float32 decides the ties
        nearest = math.copysign(math.floor(min(2**32, abs(steps)) + 0.5), steps)
        return min(max(zero + int(nearest), limits.min), limits.max)

    return stored(low), limits.max if high == FLOAT_MAX else stored(high)

"""The exponential and its kin in 32-bit fixed point, with the roundings of TFLite Micro.

A number with `k` integer bits is stored times `2 ** (31 - k)`. Results have none.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from snugfit.embedded.kernels.quantized import quantize_multiplier, rescale
from snugfit.embedded.network import Array

ONE = 2**31 - 1  # as near as it can be stored


def shift_right(x: ArrayLike, bits: int) -> Array:
    """Halves are rounded away from zero."""
    x = np.asarray(x, np.int64)
    return np.asarray(np.sign(x) * ((np.abs(x) + (1 << bits >> 1)) >> bits))


def fixed_factor(scale: float, integer_bits: int) -> tuple[int, int]:
    """Returns the multiplier and the shift from steps of `scale` to fixed point."""
    return quantize_multiplier(min(scale * 2 ** (31 - integer_bits), ONE))


def to_fixed(steps: Array, scale: float, integer_bits: int) -> tuple[Array, int]:
    """Returns `steps * scale` in fixed point, and about the most steps for which that does not
    overflow."""
    fraction_bits = 31 - integer_bits
    multiplier, shift = fixed_factor(scale, integer_bits)
    radius = math.floor((2**integer_bits - 1) * 2.0 ** (fraction_bits - shift))
    return rescale(steps, multiplier, shift).astype(np.int64), radius


def exp(x: Array, integer_bits: int) -> Array:
    """Returns exp(x) in fixed point, for `x <= 0`. A polynomial gives the last quarter, and each
    bit of the rest a factor."""
    quarter = 1 << (29 - integer_bits)
    last = x % quarter - quarter
    t = (last << integer_bits) + _stored(1 / 8)
    square = _times(t, t)
    higher = shift_right(_times(square, square), 2) + _times(square, t)
    series = t + shift_right(_times(higher, _stored(1 / 3)) + square, 1)
    centre = _stored(math.exp(-1 / 8))
    y = centre + _times(centre, series)
    for bit in range(integer_bits + 2):
        factor = _stored(math.exp(-(2**bit) / 4))
        y = np.where((last - x) & (quarter << bit), _times(y, factor), y)
    return np.where(x == 0, ONE, y)


def logistic(x: Array, integer_bits: int) -> Array:
    upper = np.minimum(_two_over_one_plus(exp(-np.abs(x), integer_bits)) << 1, ONE)
    return np.where(x == 0, _stored(1 / 2), np.where(x > 0, upper, ONE - upper))


def tanh(x: Array, integer_bits: int) -> Array:
    decay = exp(-np.abs(x), integer_bits + 1)  # one more integer bit doubles it
    magnitude = np.minimum((_two_over_one_plus(decay) - _stored(1, 2)) << 2, ONE)
    return np.asarray(np.sign(x) * magnitude)


def _two_over_one_plus(x: Array) -> Array:
    """Returns 2 / (1 + x) with 2 integer bits, by three of Newton's steps."""
    half = (x + 2**31) >> 1
    y = _stored(48 / 17, 2) + _times(half, _stored(-32 / 17, 2))
    for _ in range(3):
        y = y + (_times(y, _stored(1, 2) - _times(half, y)) << 2)
    return y


def _times(a: ArrayLike, b: ArrayLike) -> Array:
    return np.asarray((np.multiply(a, b, dtype=np.int64) + 2**30) >> 31)


def _stored(real: float, integer_bits: int = 0) -> int:
    return round(real * 2.0 ** (31 - integer_bits))

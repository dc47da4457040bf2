"""ADD and SUB in int8 and int16.

TFLite Micro rescales each term and then their sum, and rounds up to six times. In int8, nearly
always one linear function that is rounded once has the same results. That is found here, and tried
on all 65,536 pairs of inputs.
"""

import math

import numpy as np

from snugfit.embedded.kernel import Struct
from snugfit.embedded.kernels.checks import require, require_symmetric, scale_and_zero, suffix_of
from snugfit.embedded.kernels.quantized import quantize_multiplier, rescale
from snugfit.embedded.network import Array, Tensor

_TERM_BITS = {"int8": 20, "int16": 15}  # that a term is shifted by before it is rescaled
_LOW_BITS = 15  # of a linear function's coefficients, which are kept in two parts
_STEEPEST = 32  # a slope up to this keeps results within 16 bits before they are clamped


def sum_of(a: Tensor, b: Tensor, sign: int, y: Tensor, low: int, high: int) -> tuple[str, Struct]:
    """Returns the C function for `a + sign * b`, and its params."""
    (a_scale, a_zero), (b_scale, b_zero), (scale, zero) = map(scale_and_zero, (a, b, y))
    require_symmetric(a, b)
    common, unit = 2 * max(a_scale, b_scale), 2 ** _TERM_BITS[y.dtype]
    require(
        common < scale * unit, "the scale of its output is far too fine for those of its inputs"
    )
    reals = a_scale / common, b_scale / common, common / (unit * scale)
    a_factor, b_factor, factor = map(quantize_multiplier, reals)
    if y.dtype == "int8":
        stored = np.arange(-128, 128)
        a_terms = rescale((stored - a_zero) * unit, *a_factor)
        b_terms = rescale((stored - b_zero) * unit, *b_factor)
        results = (rescale(np.add.outer(a_terms, sign * b_terms), *factor) + zero).clip(low, high)
        if linear := _linear(results, (a_scale / scale, sign * b_scale / scale), low, high):
            return "sf_linear_s8", linear
    factors = {"a_factor": a_factor, "b_factor": b_factor, "factor": factor}
    numbers = {"a_zero": a_zero, "b_zero": b_zero, "unit": unit, "sign": sign, "zero": zero}
    params = Struct("sf_sum_params", {**factors, **numbers, "low": low, "high": high})
    return f"sf_add_{suffix_of(y)}", params


def _linear(results: Array, slopes: tuple[float, float], low: int, high: int) -> Struct | None:
    """Returns a function with these slopes whose floor, clamped, is `results`. None if there is
    none."""
    steepest = max(map(abs, slopes))
    if steepest > _STEEPEST or low == high:
        return None
    shift = min(15 - math.frexp(steepest)[1], 20)
    bits, stored = shift + _LOW_BITS, np.arange(-128, 128)
    a_slope, b_slope = (math.trunc(slope * 2**bits) for slope in slopes)
    # Each pair of inputs bounds the constant term from both sides, unless its result is clamped.
    least = (results.astype(np.int64) << bits) - np.add.outer(a_slope * stored, b_slope * stored)
    floors, ceilings = least[results > low], least[results < high] + 2**bits
    if not floors.size or not ceilings.size or floors.max() >= ceilings.min():
        return None
    parts = (divmod(it, 2**_LOW_BITS) for it in (a_slope, b_slope, int(floors.max())))
    fields = dict(zip(("a_slope", "b_slope", "bias"), parts, strict=True))
    return Struct("sf_linear_params", {**fields, "shift": shift, "low": low, "high": high})

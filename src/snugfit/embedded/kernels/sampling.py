"""Tables of a function's quantised results, with the float32 arithmetic that TFLite fills them by.

Where a function has no value, as the logarithm below 0, its table has the least result.
"""

import ctypes
import sys
from collections.abc import Callable

import numpy as np

from snugfit.embedded.network import Array

Function = Callable[[Array], Array]
Scale = tuple[float, int]  # with its zero point

_STEPS = 512  # of a table for int16
_ENDS = np.array([-(2**15), 2**15 - 1])


def libm(name: str) -> Function:
    """Returns a float32 function of the host's C library, such as `erfcf`.

    TFLite fills its tables with these. Their last bit is not always the correctly rounded one, and
    it can change an entry.
    """
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))
    return np.vectorize(function, [np.float32])


@np.errstate(all="ignore")
def sampled_s8(function: Function, source: Scale, target: Scale) -> Array:
    """Returns the result for each int8, from the least."""
    reals = function(_reals(np.arange(-128, 128), source))
    return _saturated(_rounded(reals * (1 / np.float32(target[0]))) + target[1], "int8")


@np.errstate(all="ignore")
def sampled_s16(function: Function, source: Scale, target: Scale) -> Array:
    """Returns the results for every 128th int16, to interpolate between. Each is moved by half of
    the error at the middle of its step."""
    (low, high), (least, most) = _reals(_ENDS, source), _reals(_ENDS, target)
    step, per_real = (high - low) / _STEPS, 2**16 / (most - least)

    def results(x: Array) -> Array:
        reals = function(x)
        return np.asarray(np.where(reals > -np.inf, reals, least) * per_real)

    points = low + np.arange(_STEPS + 1, dtype=np.float32) * step
    samples, middles = results(points), results(points[:-1] + step / 2)
    starts = _rounded(samples[:-1])
    errors = _rounded((samples[1:] + starts) / 2) - _rounded(middles)
    moved = np.where(np.isfinite(errors), starts - _rounded(errors / 2), starts)
    return _saturated(np.append(moved, _rounded(results(high))), "int16")


def logistic_curve() -> Array:
    """Returns the table of TFLite Micro's 16-bit logistic and tanh, with one more entry to
    interpolate to.

    Each entry is raised by half of the sag of a chord around it, so that errors are on both sides.
    """
    before, exact, after = (
        2**16 / (1 + np.exp(-(np.arange(255) + offset) / 24)) for offset in (-0.5, 0, 0.5)
    )
    raised = np.round(exact + (exact - (before + after) / 2) / 2)
    return np.append(raised, [2**16 - 1] * 2).astype(np.uint16)


def _reals(stored: Array, scale: Scale) -> Array:
    return np.float32(scale[0]) * (stored - scale[1]).astype(np.float32)


def _rounded(x: Array) -> Array:
    """Halves are rounded away from zero."""
    return np.asarray(np.trunc(x + np.copysign(0.5, x, dtype=np.float64)), np.float32)


def _saturated(x: Array, dtype: str) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.fmin(np.fmax(x, limits.min), limits.max), dtype)

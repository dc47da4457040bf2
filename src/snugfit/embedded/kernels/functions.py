"""Functions of one number, which the converter may quantise with any scales."""

import math
from collections.abc import Callable

import numpy as np

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels.checks import (
    REALS,
    alike,
    is_plain,
    require,
    require_symmetric,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.conversions import every_value, stored
from snugfit.embedded.kernels.folding import is_foldable
from snugfit.embedded.kernels.pixels import look_up, map_pixels
from snugfit.embedded.kernels.quantized import quantize_multiplier, rescale
from snugfit.embedded.kernels.sampling import Function, libm, sampled_s8, sampled_s16
from snugfit.embedded.kernels.table import register_folding, register_kernel
from snugfit.embedded.kernels.unary import slopes
from snugfit.embedded.network import Array, Layer, Tensor

_exp, _tanh, _erfc = libm("expf"), libm("tanhf"), libm("erfcf")

# As they are computed in float32. The C has a function of each name.
_FUNCTIONS: dict[str, Function] = {
    "abs": np.abs,
    "neg": np.negative,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": _exp,
    "log": libm("logf"),
    "sin": libm("sinf"),
    "cos": libm("cosf"),
    "elu": lambda x: np.where(x < 0, _exp(x) - 1, x),
    "gelu": lambda x: 0.5 * x * _erfc(x * -math.sqrt(0.5)),
    "gelu_tanh": lambda x: (
        0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
}
_OPS = [name.upper() for name in _FUNCTIONS if name != "gelu_tanh"]
_OF_INTEGERS = "ABS", "NEG", "SIGN"


@register_kernel(*_OPS)
def function(layer: Layer) -> Kernel:
    x, y = _tensors(layer)
    if x.dtype in ("float32", "int32"):
        return map_pixels(f"sf_{_name(layer)}_{suffix_of(x)}", x, y)
    require_symmetric(x, y)
    return _QUANTIZED.get(layer.op, _sampled)(layer, x, y)


@register_kernel("LOGICAL_NOT")
def logical_not(layer: Layer) -> Kernel:
    return map_pixels("sf_logical_not", *alike(layer, ("bool",)))


@register_folding(*_OPS, "LOGICAL_NOT")
def folded(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    is_logical = layer.op == "LOGICAL_NOT"
    x, _ = alike(layer, ("bool",)) if is_logical else _tensors(layer)
    if x.data is None or x.dtype in ("int8", "int16"):
        return None
    with np.errstate(all="ignore"):
        found = np.logical_not(x.data) if is_logical else _FUNCTIONS[_name(layer)](x.data)
    return [np.asarray(found, x.dtype)]


def _tensors(layer: Layer) -> tuple[Tensor, Tensor]:
    x, y = alike(layer, (*REALS, "int32") if layer.op in _OF_INTEGERS else REALS)
    require(x.dtype != "int32" or is_plain(x, y), "its int32 tensors are quantised")
    return x, y


def _name(layer: Layer) -> str:
    is_approximate = layer.op == "GELU" and layer.options.get("approximate")
    return "gelu_tanh" if is_approximate else layer.op.lower()


def _sampled(layer: Layer, x: Tensor, y: Tensor) -> Kernel:
    curve, scales = _FUNCTIONS[_name(layer)], (scale_and_zero(x), scale_and_zero(y))
    if x.dtype == "int8":
        return look_up(x, y, sampled_s8(curve, *scales))
    require(layer.op not in ("SIGN", "FLOOR", "CEIL", "ROUND"), "it is int16, and has steps")
    return map_pixels("sf_sampled_s16", x, y, sampled_s16(curve, *scales))


def _linear(layer: Layer, x: Tensor, y: Tensor) -> Kernel:
    """Lowers ABS or NEG."""
    if layer.op == "ABS" and x.dtype == "int16" and is_plain(x, y):
        return slopes(x, y, 1, -1)
    (scale, zero), sign = scale_and_zero(x), 1 if layer.op == "ABS" else -1
    ratio = scale / scale_and_zero(y)[0]
    if x.dtype == "int16":
        return slopes(x, y, sign * ratio, -ratio)
    steps = _FUNCTIONS[_name(layer)](every_value(x) - zero)
    return look_up(x, y, stored(rescale(steps, *quantize_multiplier(ratio)), y))


def _sqrt(_: Layer, x: Tensor, y: Tensor) -> Kernel:
    """Lowers SQRT, which LiteRT rounds down."""
    x_scale, zero = scale_and_zero(x)
    scales = np.array([x_scale, scale_and_zero(y)[0]], np.float32)
    if x.dtype == "int16":  # it is too steep at 0 to interpolate
        return map_pixels("sf_sqrt_s16", x, y, scales)
    with np.errstate(over="ignore"):
        steps = np.sqrt((every_value(x) - zero).clip(0).astype(np.float32) * scales[0]) / scales[1]
    return look_up(x, y, stored(steps.clip(0, 256), y))


def _rsqrt(_: Layer, x: Tensor, y: Tensor) -> Kernel:
    (x_scale, x_zero), (scale, zero) = scale_and_zero(x), scale_and_zero(y)
    multiplier, shift = quantize_multiplier(1 / (math.sqrt(x_scale) * scale) / 2**20)
    fields = {"x_zero": x_zero, "multiplier": multiplier, "shift": shift, "zero": zero}
    params = Struct("sf_rsqrt_params", {**fields, "high": np.iinfo(y.dtype).max})
    return map_pixels(f"sf_rsqrt_{suffix_of(x)}", x, y, params)


_QUANTIZED: dict[str, Callable[[Layer, Tensor, Tensor], Kernel]] = {
    "ABS": _linear,
    "NEG": _linear,
    "SQRT": _sqrt,
    "RSQRT": _rsqrt,
}

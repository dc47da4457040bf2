"""QUANTIZE, DEQUANTIZE and CAST."""

import numpy as np

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels.checks import operands, require, require_shape, result, scale_and_zero
from snugfit.embedded.kernels.folding import is_foldable
from snugfit.embedded.kernels.pixels import look_up, map_pixels, same_bytes
from snugfit.embedded.kernels.quantized import quantize_multiplier, rescale
from snugfit.embedded.kernels.table import register_folding, register_kernel
from snugfit.embedded.network import Array, Layer, Tensor

_TYPES = {"uint8": 0, "int8": 1, "int16": 2, "int32": 4}  # as the C names them
_CAST_TYPES = {**_TYPES, "int64": 8, "bool": -1, "uint32": -4}
_NARROW = "int8", "uint8", "int16"


@register_kernel("QUANTIZE")
def quantize(layer: Layer) -> Kernel:
    x, y = conversion(layer)
    if x.itemsize == y.itemsize == 1:
        return look_up(x, y, requantized(every_value(x), x, y))
    scale, fields = _fields(y)
    if x.dtype == "float32":
        params = Struct("sf_affine_params", {"scale": scale, **fields})
        return map_pixels("sf_from_float", x, y, params)
    from_scale, from_zero = scale_and_zero(x)
    multiplier, shift = quantize_multiplier(from_scale / scale)
    fields |= {"from_type": _TYPES[x.dtype], "from_zero": from_zero}
    fields |= {"multiplier": multiplier, "shift": shift}
    return map_pixels("sf_convert", x, y, Struct("sf_convert_params", fields))


@register_kernel("DEQUANTIZE")
def dequantize(layer: Layer) -> Kernel:
    x, y = conversion(layer)
    require(x.dtype != "float16", "its input is float16, which needs folding, as a constant")
    scale, fields = _fields(x)
    return map_pixels("sf_to_float", x, y, Struct("sf_affine_params", {"scale": scale, **fields}))


@register_folding("QUANTIZE", "DEQUANTIZE")
def converted(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    x, y = conversion(layer)
    assert x.data is not None
    if layer.op == "DEQUANTIZE":
        return [_dequantized(x.data, x)]
    return [quantized(x.data, y) if x.dtype == "float32" else requantized(x.data, x, y)]


@register_kernel("CAST")
def cast(layer: Layer) -> Kernel:
    (x,), y = operands(layer, 1), result(layer)
    require_shape(y, x.shape)
    if x.dtype == y.dtype:
        return same_bytes(x, y)
    integers = [it.dtype for it in (x, y) if it.dtype != "float32"]
    require({*integers} <= {*_CAST_TYPES}, f"it turns {x.dtype} into {y.dtype}")
    ending = "_from_float" * (x.dtype == "float32") + "_to_float" * (y.dtype == "float32")
    params = np.array([_CAST_TYPES[it] for it in integers], np.int32)
    return map_pixels(f"sf_cast{ending}", x, y, params)


@register_folding("CAST")
def cast_constant(layer: Layer) -> list[Array] | None:
    (x,), y = operands(layer, 1), result(layer)
    if x.data is None:
        return None
    require_shape(y, x.shape)
    require("complex" not in x.dtype + y.dtype, "it is complex")
    with np.errstate(all="ignore"):
        found = x.data.astype(y.dtype)
        if x.data.dtype.kind == "f" and found.dtype.kind in "iu":
            limits = np.iinfo(y.dtype)
            found[x.data >= limits.max], found[x.data <= limits.min] = limits.max, limits.min
            found[np.isnan(x.data)] = 0
    return [found]


def conversion(layer: Layer) -> tuple[Tensor, Tensor]:
    """Returns a conversion's input and output, checked."""
    (x,), y = operands(layer, 1), result(layer)
    require_shape(y, x.shape)
    if layer.op == "DEQUANTIZE":
        is_known = x.dtype in (*_NARROW, "float16") and y.dtype == "float32"
    else:
        is_known = y.dtype in _NARROW if x.dtype == "float32" else {x.dtype, y.dtype} <= {*_TYPES}
    require(is_known, f"it turns {x.dtype} into {y.dtype}")
    return x, y


def every_value(x: Tensor) -> Array:
    """Returns every value that an 8-bit tensor can store, from the least."""
    return np.arange(256) + np.iinfo(x.dtype).min


def stored(steps: Array, y: Tensor) -> Array:
    """Returns what `y` stores for so many steps from its zero point, as far as it can."""
    limits = np.iinfo(y.dtype)
    wrapped = (np.asarray(steps, np.int64) + scale_and_zero(y)[1]).astype(np.int32)
    return np.asarray(np.clip(wrapped, limits.min, limits.max), y.dtype)


def quantized(reals: Array, y: Tensor) -> Array:
    with np.errstate(all="ignore"):
        steps = np.asarray(reals / np.float32(scale_and_zero(y)[0]), np.float64)
    steps = np.fmin(np.fmax(steps, -(2**30)), 2**30)
    return stored(np.trunc(steps + np.copysign(0.5, steps)), y)


def requantized(values: Array, x: Tensor, y: Tensor) -> Array:
    scale, zero = scale_and_zero(x)
    factor = quantize_multiplier(scale / scale_and_zero(y)[0])
    return stored(rescale(values.astype(np.int64) - zero, *factor), y)


def _dequantized(values: Array, x: Tensor) -> Array:
    """Returns stored values as float32. Weights may have a scale for each channel."""
    if x.dtype == "float16":
        return values.astype(np.float32)
    require(x.quantization, f"its {x.layout} input has no scale")
    assert x.quantization
    scales, zeros, axis = x.quantization
    shape = [len(scales) if at == axis else 1 for at in range(values.ndim)]
    with np.errstate(over="ignore"):
        reals = (values - np.reshape(zeros, shape)) * np.reshape(scales, shape)
        return np.asarray(reals, np.float32)


def _fields(tensor: Tensor) -> tuple[float, dict[str, int]]:
    """Returns a tensor's scale, and what else the C needs to know of it."""
    (scale, zero), limits = scale_and_zero(tensor), np.iinfo(tensor.dtype)
    return scale, {
        "type": _TYPES[tensor.dtype],
        "zero": zero,
        "low": limits.min,
        "high": limits.max,
    }

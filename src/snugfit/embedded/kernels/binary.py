"""Ops on two operands, item by item, with NumPy's broadcasting."""

import numpy as np

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels.checks import (
    common_type,
    operands,
    require,
    require_shape,
    require_symmetric,
    result,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.folding import is_foldable
from snugfit.embedded.kernels.lines import Walk, broadcast_shape, map_lines
from snugfit.embedded.kernels.quantized import (
    ACTIVATIONS,
    activation_range,
    quantize_multiplier,
)
from snugfit.embedded.kernels.sums import sum_of
from snugfit.embedded.kernels.table import register_folding, register_kernel
from snugfit.embedded.network import Array, Layer, Tensor

_FORMULAS = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
}
_QUANTIZED = "int8", "int16"
_TYPES = *_QUANTIZED, "int32", "float32"


@register_kernel(*_FORMULAS, "PRELU")
def binary(layer: Layer) -> Kernel:
    a, b, y = _tensors(layer, (*_QUANTIZED, "float32") if layer.op == "PRELU" else _TYPES)
    function = f"sf_{layer.op.lower()}_{suffix_of(y)}"
    params: Array | Struct
    if not _has_scales(layer):
        params = _limits(layer)
    elif layer.op in ("MUL", "PRELU"):
        params = _product_params(layer, a, b, y)
    else:
        function, params = sum_of(a, b, -1 if layer.op == "SUB" else 1, y, *_bounds(layer))
    first, second = (Walk.broadcast(it, len(y.shape)) for it in (a, b))
    return map_lines(function, first, second, y, params)


@register_folding(*_FORMULAS)
def folded(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    a, b, _ = _tensors(layer, (*_TYPES, "int64"))
    if a.data is None or b.data is None or _has_scales(layer):
        return None
    with np.errstate(all="ignore"):
        return [np.asarray(np.clip(_FORMULAS[layer.op](a.data, b.data), *_limits(layer)))]


def _tensors(layer: Layer, types: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    (a, b), y = operands(layer, 2), result(layer)
    if layer.op == "PRELU" and y.dtype == "int16":
        common_type(a, y, among=types)
        require(b.dtype == "int8", f"its slopes are {b.dtype}, not int8")
    else:
        common_type(a, b, y, among=types)
    require_shape(y, broadcast_shape(a.shape, b.shape))
    return a, b, y


def _has_scales(layer: Layer) -> bool:
    """Returns whether the op rescales its operands. TFLite Micro compares stored numbers, whatever
    they stand for."""
    return result(layer).dtype in _QUANTIZED and layer.op not in ("MAXIMUM", "MINIMUM")


def _activation(layer: Layer) -> str:
    return str(layer.options.get("fused_activation_function", "NONE"))


def _limits(layer: Layer) -> Array:
    """Returns the least and the greatest result of an op with no scales."""
    y, activation = result(layer), _activation(layer)
    if y.dtype == "float32":
        is_clamped = layer.op in ("ADD", "SUB", "MUL")
        limits = activation_range(activation, y) if is_clamped else (-np.inf, np.inf)
        return np.array(limits, y.dtype)
    is_plain = y.dtype in _QUANTIZED or not any(it.quantization for it in (*layer.operands, y))
    require(is_plain, f"its {y.dtype} tensors are quantised")
    require(activation in ACTIVATIONS, f"its fused activation {activation} is not supported")
    require(
        layer.op != "ADD" or activation == "NONE",
        f"TFLite and TFLite Micro disagree on an {y.dtype} sum with a fused {activation}",
    )
    (low, high), stored = ACTIVATIONS[activation], np.iinfo(y.dtype)
    return np.array([max(int(low), stored.min), min(int(high), stored.max)], y.dtype)


def _bounds(layer: Layer) -> tuple[int, int]:
    """Returns the least and the greatest result of an op with scales."""
    low, high = activation_range(_activation(layer), result(layer))
    return int(low), int(high)


def _product_params(layer: Layer, a: Tensor, b: Tensor, y: Tensor) -> Struct:
    (a_scale, a_zero), (b_scale, b_zero), (scale, zero) = map(scale_and_zero, (a, b, y))
    factors = {
        "factor": quantize_multiplier(a_scale * b_scale / scale),
        "kept": quantize_multiplier(a_scale / scale if layer.op == "PRELU" else 0),
    }
    low, high = _bounds(layer)
    if layer.op == "MUL":
        require_symmetric(a, b)
    numbers = {"a_zero": a_zero, "b_zero": b_zero, "zero": zero, "low": low, "high": high}
    return Struct("sf_product_params", {**factors, **numbers})

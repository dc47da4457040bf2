"""The filters of a convolution or a fully connected layer, and their layout in float32."""

from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Struct
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    constant,
    require,
    require_symmetric,
    scale_and_zero,
)
from snugfit.embedded.kernels.quantized import activation_range
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.errors import UnsupportedError

LANES = 8  # SF_LANES

Constants = dict[str, Array | Struct]


class Filters(NamedTuple):
    """A layer's operands, checked against each other."""

    source: Tensor
    output: Tensor
    weights: Array  # by filter, row, column and channel
    bias: Array  # int64 where TFLite Micro sums in 64 bits, which also rounds otherwise
    bounds: tuple[float, float]
    factors: tuple[float, ...] = ()  # from integer totals to results: one, or one for each filter
    weight_zero: int = 0
    is_int4: bool = False


def filters_of(
    layer: Layer,
    source: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    output: Tensor,
    axis: int = 0,
) -> Filters:
    """Returns a layer's weights and bias by filter. `axis` of the weights counts the filters."""
    dtype = common_type(source, output, among=REALS)
    if dtype == "int16":
        require(weights.dtype == "int8", f"its weights are {weights.dtype}, not int8")
        require_symmetric(source, output)
    else:
        common_type(source, weights)
    data = np.moveaxis(constant(weights, "weights"), axis, 0)
    count = len(data)
    added = _bias(layer, bias, dtype, count)
    bounds = activation_range(layer.options.get("fused_activation_function", "NONE"), output)
    if dtype == "float32":
        return Filters(source, output, data, added, bounds)
    if (it := weights.quantization) is None:
        raise UnsupportedError("its weights have no scale")
    is_by_filter = len(it.scales) == count and it.axis == axis
    require(
        len(it.scales) == 1 or is_by_filter, "its weights need one scale, or one for each filter"
    )
    (scale_in, _), (scale_out, _) = scale_and_zero(source), scale_and_zero(output)
    factors = tuple(scale_in * scale / scale_out for scale in it.scales)
    return Filters(source, output, data, added, bounds, factors, is_int4=weights.is_int4)


def _bias(layer: Layer, bias: Tensor | None, dtype: str, count: int) -> Array:
    """Returns the bias in the type that TFLite Micro sums in."""
    summed = "float32" if dtype == "float32" else "int32"
    types = ("int64", "int32", "int16") if dtype == "int16" else (summed,)
    stated = bias.dtype if bias else str(layer.options.get("quantized_bias_type")).lower()
    if dtype == "int16" and not (stated == "int32" and layer.op in ("CONV_2D", "FULLY_CONNECTED")):
        summed = "int64"
    if not bias:
        return np.zeros(count, summed)
    require(bias.dtype in types, f"its bias is {bias.dtype}, not {' or '.join(types)}")
    require(bias.size == count, f"its bias has {bias.size} items for {count} filters")
    return constant(bias, "bias").ravel().astype(summed)


def padded(array: Array, multiple: int, axis: int = 0) -> Array:
    widths = [(0, -size % multiple * (at == axis)) for at, size in enumerate(array.shape)]
    return np.pad(array, widths)


def interleaved(filters: Filters, groups: int) -> Constants:
    """Returns the operands of a float32 product (see convolution_f32.c)."""
    grouped = filters.weights.reshape(groups, len(filters.bias) // groups, -1)
    blocks = np.split(grouped, range(LANES, grouped.shape[1], LANES), axis=1)
    weights = np.hstack([block.transpose(0, 2, 1).reshape(groups, -1) for block in blocks])
    return {
        "layer": float_layer(filters, groups),
        "weights": np.pad(weights.ravel(), (0, -grouped.shape[1] % LANES)),
        "bias": filters.bias,
    }


def float_layer(filters: Filters, groups: int) -> Struct:
    count, *_, depth = filters.weights.shape
    sizes = {"groups": groups, "filters": count // groups, "depth": depth}
    low, high = filters.bounds
    return Struct(
        "sf_filters_f32", {**sizes, "size": filters.weights[0].size, "low": low, "high": high}
    )

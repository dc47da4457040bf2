"""Convolutions and fully connected layers."""

from dataclasses import replace
from math import prod

import numpy as np

from snugfit.embedded.kernel import Kernel, Totals, grid_of
from snugfit.embedded.kernels.checks import operands, optional, require, result, scale_and_zero
from snugfit.embedded.kernels.filters import (
    LANES,
    Constants,
    Filters,
    filters_of,
    float_layer,
    interleaved,
    padded,
)
from snugfit.embedded.kernels.integer_filters import (
    by_tap,
    direct,
    gathered,
    is_direct,
    is_wide,
    scratch_for,
)
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.kernels.windows import Axis, Window, sliding, transposed
from snugfit.embedded.network import Layer, Tensor

LISTED_TAPS = 15  # SF_LISTED_TAPS
PLACES = "$in0, $out0, $part, $window"
TILE = "int32_t totals[SF_TOTALS];"
INTEGERS = "$layer, $weights, $bias, $factors"


@register_kernel("CONV_2D")
def conv(layer: Layer) -> Kernel:
    source, weights = operands(layer, 2)
    count, height, width, depth = _shape(weights, 4)
    filters = filters_of(layer, source, weights, optional(layer, 2), result(layer))
    window = sliding(layer, source, filters.output, (height, width), count)
    groups, rest = divmod(source.shape[3], depth)
    require(
        not rest and count % groups == 0,
        f"its {count} filters of {depth} channels do not fit an input with {source.shape[3]}",
    )
    return _convolution(filters, window, groups)


@register_kernel("DEPTHWISE_CONV_2D")
def depthwise_conv(layer: Layer) -> Kernel:
    source, weights = operands(layer, 2)
    one, height, width, count = _shape(weights, 4)
    filters = filters_of(layer, source, weights, optional(layer, 2), result(layer), axis=3)
    window = sliding(layer, source, filters.output, (height, width), count)
    channels = source.shape[3]
    require(
        one == 1 and count % channels == 0,
        f"its {weights.layout} weights do not fit an input with {channels} channels",
    )
    filters = filters._replace(weights=filters.weights.reshape(count, height, width, 1))
    return _convolution(filters, window, channels)


@register_kernel("TRANSPOSE_CONV")
def transpose_conv(layer: Layer) -> Kernel:
    _, weights, source = operands(layer, 3)  # the first repeats the output's shape
    count, height, width, depth = _shape(weights, 4)
    filters = filters_of(layer, source, weights, optional(layer, 3), result(layer))
    window = transposed(layer, source, filters.output, (height, width))
    require(
        (source.shape[3], filters.output.shape[3]) == (depth, count),
        f"its {weights.layout} weights do not fit the channels of its input and output",
    )
    kernel = _convolution(filters._replace(weights=filters.weights[:, ::-1, ::-1]), window, 1)
    return replace(kernel, flops=2 * source.size * count * height * width)


@register_kernel("FULLY_CONNECTED")
def fully_connected(layer: Layer) -> Kernel:
    """Lowers a dense layer to a convolution with a window of one pixel, where each pixel is one
    vector."""
    (source, weights), output = operands(layer, 2), result(layer)
    count, depth = _shape(weights, 2)
    filters = filters_of(layer, source, weights, optional(layer, 2), output)
    order = layer.options.get("weights_format", "DEFAULT")
    require(order == "DEFAULT", f"its weights have the format {order}")
    vectors, rest = divmod(source.size, depth)
    require(
        not rest and output.shape[-1:] == (count,) and output.size == vectors * count,
        f"its {weights.layout} weights cannot make {output.layout} from {source.layout}",
    )
    filters = filters._replace(weights=filters.weights.reshape(count, 1, 1, depth))
    if len(filters.factors) == 1:  # no other op heeds the zero point of its weights
        filters = filters._replace(weight_zero=scale_and_zero(weights)[1])
    require(source.dtype != "int16" or not filters.weight_zero, "its weights have a zero point")
    rows, _ = grid_of(source if source.shape[-1:] == (depth,) else output)
    columns = vectors // rows
    window = Window(Axis(rows, rows), Axis(columns, columns))
    kernel = _convolution(filters, window, 1)
    if vectors == 1 and grid_of(source)[0] > 1:
        return replace(kernel, totals=_dense_totals(filters, window))
    return kernel


def _shape(weights: Tensor, axes: int) -> tuple[int, ...]:
    require(len(weights.shape) == axes, f"its weights are {weights.layout}, and need {axes} axes")
    return weights.shape


def _convolution(filters: Filters, window: Window, groups: int) -> Kernel:
    if window.is_turned:
        filters = filters._replace(weights=filters.weights.swapaxes(1, 2))
    count, height, width, depth = filters.weights.shape
    is_depthwise, is_float = groups == count > 1 and depth == 1, filters.output.dtype == "float32"
    is_pointwise = groups == 1 and window.rows.is_identity and window.columns.is_identity
    constants: Constants
    scratch = 0
    if is_float and is_depthwise:
        code = f"sf_depthwise_f32({PLACES}, $layer, $weights, $bias);"
        weights = np.moveaxis(filters.weights, 0, -1)
        constants = {
            "layer": float_layer(filters, groups),
            "weights": weights,
            "bias": filters.bias,
        }
    elif is_float:
        code = f"sf_conv_f32({PLACES}, $layer, $weights, $bias);"
        constants = interleaved(filters, groups)
    elif is_depthwise and not is_wide(filters):
        constants, add, finish = by_tap(filters)
        code = f"{TILE} sf_depthwise({PLACES}, {INTEGERS}, {add}, {finish}, totals, $scratch);"
        scratch = 8 * (min(height * width, LISTED_TAPS) + 1)
    elif is_pointwise:
        constants, add, finish = direct(filters, groups, window)
        code = f"{TILE} sf_dense($in0, $out0, $part, {INTEGERS}, {add}, {finish}, totals);"
    elif is_direct(filters, groups, window):
        constants, add, finish = direct(filters, groups, window)
        code = f"{TILE} sf_conv({PLACES}, {INTEGERS}, {add}, {finish}, totals, $biases);"
    else:
        constants, add, finish = gathered(filters, groups, window)
        pixels, room = scratch_for(filters, window)
        arguments = f"{PLACES}, {INTEGERS}, {add}, {finish}, totals, $scratch, {room}"
        code, scratch = f"{TILE} sf_conv_gathered({arguments});", pixels * room
    return Kernel(
        code,
        (window.read(filters.source),),
        (filters.output,),
        window.domain,
        {"window": window.struct, **constants},
        scratch,
        flops=2 * prod(window.domain) * filters.weights.size,
    )


def _dense_totals(filters: Filters, window: Window) -> Totals:
    grid, count = grid_of(filters.source), len(filters.bias)
    box, out = f"$totals, $in0, $part, {grid[1]}, $layer, $weights", "sf_write($out0, 0, 0)"
    if filters.output.dtype != "float32":
        _, multiply, requantize = direct(filters, 1, window)
        nbytes = 4 * (1 + is_wide(filters)) * len(padded(filters.bias, 4))
        start, add = f"memcpy($totals, $bias, {nbytes});", f"sf_dense_add({box}, {multiply});"
        finish = f"sf_dense_finish({out}, $totals, $layer, $factors, {requantize});"
    else:
        nbytes = 4 * len(padded(filters.bias, LANES))
        start, add = f"memset($totals, 0, {nbytes});", f"sf_dense_add_f32({box});"
        finish = f"sf_activate_f32((float *){out}, (const float *)$totals, {count}, $bias, $layer);"
    return Totals(grid, nbytes, start, add, finish)

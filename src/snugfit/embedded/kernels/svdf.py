"""SVDF: a dense layer over a window of time, as a product of filters for features and for time."""

import numpy as np

from snugfit.embedded.kernel import Kernel, Read, Struct
from snugfit.embedded.kernels.checks import (
    common_type,
    constant,
    operands,
    optional,
    require,
    require_shape,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.quantized import activation_range, quantize_multiplier
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Array, Layer, Tensor


@register_kernel("SVDF")
def svdf(layer: Layer) -> Kernel:
    (x, weights, times), bias = operands(layer, 3), optional(layer, 3)
    require(len(layer.outputs) == 2, "it needs one output, and a variable for its state")
    y, state = layer.outputs
    is_kept = state.is_state and state is optional(layer, 4) and state not in (x, y)
    require(is_kept, "it needs a variable for its state")
    is_int8 = common_type(x, weights, y) == "int8"
    common_type(times, state, among=("int8", "int16") if is_int8 else ("float32",))
    require(len(x.shape) == len(times.shape) == 2, "its input and its weights need 2 axes")
    (batches, depth), (filters, memory), rank = x.shape, times.shape, layer.options.get("rank", 0)
    require(rank > 0 and filters % rank == 0, f"its rank {rank} does not divide {filters} filters")
    require_shape(weights, (filters, depth), "matrix of weights")
    require_shape(y, (batches, filters // rank))
    require(state.size == batches * times.size, "its state has the wrong size")
    added = np.zeros(filters // rank, "int32" if is_int8 else "float32")
    if bias:
        common_type(bias, among=(added.dtype.name,))
        require_shape(bias, added.shape, "bias")
        added = constant(bias, "bias")

    params: Array | Struct
    if is_int8:  # TFLite Micro then ignores the fused activation.
        params = _scales(x, weights, times, state, y)
    else:
        activation = layer.options.get("fused_activation_function", "NONE")
        params = np.array(activation_range(activation, y), np.float32)
    sizes = {"batches": batches, "depth": depth, "filters": filters, "memory": memory, "rank": rank}
    arguments = "$in0, $out0, $out1, $shape, $weights, $times, $bias, $params"
    arguments += f", {state.itemsize}, sf_svdf_filter_{suffix_of(state)}" * is_int8
    return Kernel(
        f"sf_svdf_{suffix_of(x)}({arguments});",
        (Read(x), Read(state)),
        (y, state),
        constants={
            "shape": Struct("sf_svdf_shape", sizes),
            "weights": constant(weights, "weights"),
            "times": constant(times, "weights"),
            "bias": added,
            "params": params,
        },
        flops=2 * batches * (weights.size + times.size),
    )


def _scales(*tensors: Tensor) -> Struct:
    (x, weights, times, state, y), zeros = zip(*map(scale_and_zero, tensors), strict=True)
    depth = tensors[0].shape[1]
    return Struct(
        "sf_svdf_scales",
        {
            "dots": (depth, 1, zeros[0], 1, depth, 0),
            "feature": quantize_multiplier(x * weights / state),
            "state_zero": zeros[3],
            "factor": quantize_multiplier(state * times / y),
            "zero": zeros[4],
        },
    )

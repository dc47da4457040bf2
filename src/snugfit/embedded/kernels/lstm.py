"""UNIDIRECTIONAL_SEQUENCE_LSTM, in its plain form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Kernel, Read, Struct
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    constant,
    operands,
    optional,
    require,
    require_shape,
    require_symmetric,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.integer_filters import in_pairs
from snugfit.embedded.kernels.quantized import quantize_multiplier
from snugfit.embedded.kernels.sampling import logistic_curve
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.errors import UnsupportedError

# Where its inputs are. Each list of four is by gate: input, forget, candidate and output.
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_STATES = range(18, 20)
_VARIANTS = {
    "peephole connections": range(9, 12),
    "a projection": range(16, 18),
    "layer normalisation": range(20, 24),
}
_UNITS = 4  # SF_UNITS
_GATE_STEP, _ACTIVATED_STEP = 2**-12, 2**-15  # the scales of a gate before and after its curve
_BIAS_TYPES = {"int8": "int32", "int16": "int64", "float32": "float32"}

_Constants = dict[str, Array | Struct]


class _Tensors(NamedTuple):
    x: Tensor
    y: Tensor
    hidden: Tensor
    cell: Tensor
    weights: list[Tensor]
    recurrent_weights: list[Tensor]
    biases: list[Tensor]


@register_kernel("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(layer: Layer) -> Kernel:
    _require_plain(layer)
    is_time_major = bool(layer.options.get("time_major"))
    it = _tensors(layer, is_time_major)
    (outer, inner, depth), units = it.x.shape, it.y.shape[2]
    shape = {
        "count": outer * inner,
        "run": 1 if is_time_major else inner,
        "batches": inner if is_time_major else outer,
        "depth": depth,
        "units": units,
    }
    clip = float(layer.options.get("cell_clip", 0))
    clip = clip if clip > 0 else math.inf
    if it.x.dtype == "float32":
        function, constants, adder = "sf_lstm_f32", _floats(it, clip), ""
    else:
        function, constants = "sf_lstm", _quantized(it, clip)
        adder = f", sf_add_to_gates_{suffix_of(it.x)}"
    arguments = "$in0, $out0, $out1, $out2, $shape", *(f"${name}" for name in constants)
    return Kernel(
        f"{function}({', '.join(arguments)}{adder});",
        (Read(it.x), Read(it.hidden), Read(it.cell)),
        (it.y, it.hidden, it.cell),
        constants={"shape": Struct("sf_sequences", shape), **constants},
        flops=8 * it.y.size * (depth + units),
    )


def _require_plain(layer: Layer) -> None:
    used = [name for name, places in _VARIANTS.items() if any(optional(layer, i) for i in places)]
    if not optional(layer, _WEIGHTS[0]):
        used.append("coupled input and forget gates (CIFG)")
    if layer.options.get("diagonal_recurrent_tensors"):
        used.append("diagonal recurrent weights")
    if (activation := layer.options.get("fused_activation_function", "NONE")) != "TANH":
        used.append(f"the activation {activation} in place of TANH")
    require(not used, f"it has {' and '.join(used)}, which TFLite Micro lacks too")


def _tensors(layer: Layer, is_time_major: bool) -> _Tensors:
    (x,), (hidden, cell) = operands(layer, 1), _given(layer, _STATES, "states")
    is_kept = hidden.is_state and cell.is_state and hidden is not cell
    require(is_kept and layer.outputs[1:] == (hidden, cell), "it needs two variables for its state")
    y = layer.outputs[0]
    weights = _given(layer, _WEIGHTS, "weights")
    recurrent_weights = _given(layer, _RECURRENT_WEIGHTS, "recurrent weights")
    biases = _given(layer, _BIASES, "biases")

    is_float = common_type(x, y, hidden, among=REALS) == "float32"
    common_type(*weights, *recurrent_weights, among=("float32" if is_float else "int8",))
    common_type(cell, among=("float32" if is_float else "int16",))
    common_type(*biases, among=(_BIAS_TYPES[x.dtype],))
    require(len(x.shape) == 3, f"its input is {x.layout}, and needs 3 axes")
    batches, depth, units = x.shape[is_time_major], x.shape[2], biases[0].size
    require_shape(y, (*x.shape[:2], units))
    for own, recurrent, bias in zip(weights, recurrent_weights, biases, strict=True):
        require_shape(own, (units, depth), "matrix of weights")
        require_shape(recurrent, (units, units), "matrix of recurrent weights")
        require_shape(bias, (units,), "bias")
    require(hidden.size == cell.size == batches * units, "its state has the wrong size")
    require(x not in (hidden, cell) and y not in (hidden, cell), "it takes its state for its data")
    return _Tensors(x, y, hidden, cell, weights, recurrent_weights, biases)


def _given(layer: Layer, places: range, role: str) -> list[Tensor]:
    found = [tensor for at in places if (tensor := optional(layer, at))]
    if len(found) < len(places):
        raise UnsupportedError(f"it has {len(found)} of its {len(places)} {role}")
    return found


def _by_gate(tensors: list[Tensor], axis: int) -> Array:
    return np.stack([constant(it, "weights and biases") for it in tensors], axis)


def _floats(it: _Tensors, clip: float) -> _Constants:
    def in_blocks(by_unit: Array) -> Array:
        spare = np.zeros((-len(by_unit) % _UNITS, *by_unit.shape[1:]), np.float32)
        blocks = np.concatenate([by_unit, spare]).reshape(-1, _UNITS, *by_unit.shape[1:])
        return np.moveaxis(blocks, 1, -1)

    weights = np.hstack([_by_gate(it.weights, -1), _by_gate(it.recurrent_weights, -1)])
    return {
        "weights": in_blocks(weights),
        "bias": in_blocks(_by_gate(it.biases, -1)),
        "clip": np.array([clip], np.float32),
    }


def _quantized(it: _Tensors, clip: float) -> _Constants:
    """Returns the constants of a quantised LSTM, in the order of the C's arguments."""
    require_symmetric(it.x, it.hidden)
    constants: _Constants = {}
    gates: list[int] = []
    bias, excess, is_int8 = _by_gate(it.biases, -1).ravel(), list[Array](), it.x.dtype == "int8"
    products = {"x": (it.x, it.weights), "hidden": (it.hidden, it.recurrent_weights)}
    for name, (source, weights) in products.items():
        steps, zeros = zip(*map(scale_and_zero, weights), strict=True)
        require(not any(zeros), "its weights have a zero point")
        factors = [scale_and_zero(source)[0] * step / _GATE_STEP for step in steps]
        gates += np.transpose([*map(quantize_multiplier, factors)]).ravel().tolist()
        rows = _by_gate(weights, 1).reshape(bias.size, -1)
        constants[f"{name}_weights"] = in_pairs(rows)[0] if is_int8 else rows
        excess.append(scale_and_zero(source)[1] * rows.sum(1, np.int64))

    (cell_scale, _), (hidden_scale, zero) = scale_and_zero(it.cell), scale_and_zero(it.hidden)
    shift = round(math.log2(cell_scale / _GATE_STEP))  # converters make that a whole number
    require(-18 <= shift <= 14, f"the scale of its cell, {cell_scale:g}, is out of range")
    high = int(min(clip / cell_scale, 2**15 - 1))
    scales: dict[str, int | Sequence[int]] = {
        "gates": gates,
        "update": quantize_multiplier(_ACTIVATED_STEP**2 / cell_scale),
        "hidden": quantize_multiplier(_ACTIVATED_STEP**2 / hidden_scale),
        "item_bytes": it.x.itemsize,
        "zero": zero,
        "low": -high if clip < math.inf else -(2**15),
        "high": high,
        "cell_times": 3 << max(shift, 0),
        "cell_bits": max(-shift, 0),
    }
    constants["bias"] = (
        np.array([bias - excess[0], -excess[1]]).astype(np.int32) if is_int8 else bias
    )
    constants["scales"] = Struct("sf_lstm_scales", scales)
    constants["curve"] = logistic_curve()
    return constants

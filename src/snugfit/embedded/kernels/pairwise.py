"""Quotients, comparisons and other ops on two operands, with NumPy's broadcasting."""

import math
from collections.abc import Callable

import numpy as np

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    is_plain,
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
from snugfit.embedded.kernels.quantized import ACTIVATIONS, activation_range, quantize_multiplier
from snugfit.embedded.kernels.table import register_folding, register_kernel
from snugfit.embedded.network import Array, Layer, Tensor

Formula = Callable[[Array, Array], Array]
_Scale = tuple[float, int]


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _floor_quotient(a: Array, b: Array) -> Array:
    return np.asarray(np.floor(a / b.astype(np.float64)) if a.dtype.kind == "f" else a // b)


# Each with the types that it has kernels for.
_ARITHMETIC: dict[str, tuple[Formula, tuple[str, ...]]] = {
    "DIV": (_quotient, (*REALS, "int32")),
    "SQUARED_DIFFERENCE": (lambda a, b: np.square(a - b), (*REALS, "int32")),
    "FLOOR_DIV": (_floor_quotient, ("float32", "int32")),
    "FLOOR_MOD": (np.mod, ("float32", "int32")),
    "POW": (np.power, ("float32",)),
    "ATAN2": (np.arctan2, ("float32",)),
}
_TESTS: dict[str, Formula] = {
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
}
_QUANTIZED = "int8", "int16"


@register_kernel(*_ARITHMETIC)
def arithmetic(layer: Layer) -> Kernel:
    a, b, y = _tensors(layer)
    params: Array | Struct | None = None
    if y.dtype in _QUANTIZED:
        require_symmetric(a, b, y)
        params = _quotient_scales(layer, a, b, y) if layer.op == "DIV" else _square_scales(a, b, y)
    elif layer.op == "DIV":
        params = _limits(layer, y)
    return _lowered(f"sf_{layer.op.lower()}_{suffix_of(y)}", a, b, y, params)


@register_kernel(*_TESTS)
def comparison(layer: Layer) -> Kernel:
    a, b, y = _tensors(layer)
    cases = ([0, 0, 1, 1], [0, 1, 0, 1]) if a.dtype == "bool" else ([-1, 0, 1, np.nan], [0])
    answers = np.packbits(_TESTS[layer.op](*map(np.array, cases)), bitorder="little")
    function = "sf_logical" if a.dtype == "bool" else f"sf_compare_{suffix_of(a)}"
    if a.dtype not in _QUANTIZED:
        return _lowered(function, a, b, y, answers.astype(np.int32))
    terms = [(1.0, 0)] * 2 if is_plain(a, b) else [scale_and_zero(a), scale_and_zero(b)]
    # TFLite Micro compares int8 as real numbers in 256ths, and stops at a scale of 1 or more.
    coarsest = max(terms)[0]
    unit, bits = (1.0, 8) if a.dtype == "int8" and coarsest < 1 else (2 * coarsest, 14)
    return _lowered(function, a, b, y, _scales(terms, unit, bits, 0, int(answers[0]), (0, 0)))


@register_folding(*_ARITHMETIC, *_TESTS)
def folded(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    a, b, y = _tensors(layer, "int64")
    if a.data is None or b.data is None or a.dtype in _QUANTIZED:
        return None
    with np.errstate(all="ignore"):
        found = (_TESTS.get(layer.op) or _ARITHMETIC[layer.op][0])(a.data, b.data)
        found = np.clip(found, *_limits(layer, y)) if layer.op == "DIV" else found
        return [np.asarray(found, y.dtype)]


def _tensors(layer: Layer, *more_integers: str) -> tuple[Tensor, Tensor, Tensor]:
    (a, b), y = operands(layer, 2), result(layer)
    if layer.op in _ARITHMETIC:
        types = _ARITHMETIC[layer.op][1]
        common_type(a, b, y, among=types + more_integers * ("int32" in types))
    else:
        numbers = () if layer.op.startswith("LOGICAL") else (*REALS, "int32", "int64")
        common_type(a, b, among=("bool", *numbers))
        require(y.dtype == "bool", f"its output is {y.dtype}, not bool")
    require(a.itemsize < 4 or is_plain(a, b), f"its {a.dtype} tensors are quantised")
    require_shape(y, broadcast_shape(a.shape, b.shape))
    return a, b, y


def _lowered(
    function: str, a: Tensor, b: Tensor, y: Tensor, params: Array | Struct | None
) -> Kernel:
    rank = len(y.shape)
    return map_lines(function, Walk.broadcast(a, rank), Walk.broadcast(b, rank), y, params)


def _limits(layer: Layer, y: Tensor) -> Array:
    """Returns the least and the greatest result."""
    activation = layer.options.get("fused_activation_function", "NONE")
    if y.dtype in REALS:
        return np.array(activation_range(activation, y), y.dtype)
    require(activation in ACTIVATIONS, f"its fused activation {activation} is not supported")
    (low, high), stored = ACTIVATIONS[activation], np.iinfo(y.dtype)
    return np.array([max(int(low), stored.min), min(int(high), stored.max)], y.dtype)


def _quotient_scales(layer: Layer, a: Tensor, b: Tensor, y: Tensor) -> Struct:
    *terms, (scale, zero) = map(scale_and_zero, (a, b, y))
    # TFLite Micro divides the scales in float32. Only LiteRT has int16, and it takes float64.
    real = np.float32 if y.dtype == "int8" else np.float64
    with np.errstate(all="ignore"):
        factor = real(terms[0][0]) / (real(terms[1][0]) * real(scale))
    return _scales(terms, math.inf, 0, float(factor), zero, _limits(layer, y).tolist())


def _square_scales(a: Tensor, b: Tensor, y: Tensor) -> Struct:
    *terms, (scale, zero) = map(scale_and_zero, (a, b, y))
    unit, bits, stored = 2 * max(terms)[0], 7 if y.dtype == "int8" else 0, np.iinfo(y.dtype)
    return _scales(terms, unit, bits, unit**2 / (4**bits * scale), zero, (stored.min, stored.max))


def _scales(
    terms: list[_Scale], unit: float, bits: int, factor: float, zero: int, limits: tuple[int, int]
) -> Struct:
    """Returns the params that take both operands to steps of `unit / 2 ** bits`."""
    (a_scale, a_zero), (b_scale, b_zero) = terms
    reals = {"a_factor": a_scale / unit, "b_factor": b_scale / unit, "factor": factor}
    factors = {name: quantize_multiplier(real) for name, real in reals.items()}
    numbers = {"a_zero": a_zero, "b_zero": b_zero, "bits": bits, "zero": zero}
    return Struct("sf_pair_scales", {**factors, **numbers, "low": limits[0], "high": limits[1]})

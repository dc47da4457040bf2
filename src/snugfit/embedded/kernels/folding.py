"""Ops that only work out shapes. They have no kernels, so their results must be constant."""

import numpy as np

from snugfit.embedded.kernels.checks import (
    axis_of,
    common_type,
    constant,
    integers,
    operands,
    require,
    require_shape,
    result,
)
from snugfit.embedded.kernels.table import register_folding
from snugfit.embedded.network import Array, Layer

MOST_GROWTH = 2**16  # the items by which the results of a folded layer may outnumber its operands


def is_foldable(layer: Layer, *, reads_input: bool = True) -> bool:
    """Returns whether what it reads is constant, and its results would not take much more flash."""
    read = set(layer.operands if reads_input else ())
    growth = sum(it.size for it in layer.outputs) - sum(it.size for it in read)
    return growth <= MOST_GROWTH and all(it.data is not None for it in read)


@register_folding("RANGE")
def count_up(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    given, y = operands(layer, 3), result(layer)
    common_type(*given, y, among=("int32", "int64", "float32"))
    require(all(it.size == 1 for it in given), "its start, limit and delta must be numbers")
    start, limit, delta = (constant(it, "inputs").item() for it in given)
    fits = delta and y.size - 1 < (limit - start) / delta < y.size + 1e-3
    require(fits and len(y.shape) == 1, f"its inputs do not give {y.layout}")
    return [np.cumsum([start, *[delta] * y.size], dtype=y.dtype)[:-1]]


@register_folding("REDUCE_PROD")
def product(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    (x, listed), y = operands(layer, 2), result(layer)
    common_type(x, y, among=("int32", "int64", "float32"))
    axes = tuple({axis_of(it, len(x.shape)) for it in integers(listed, "axes")})
    keeps = bool(layer.options.get("keep_dims"))
    with np.errstate(all="ignore"):
        found = np.asarray(constant(x, "input").prod(axes, x.dtype, keepdims=keeps))
    require_shape(y, found.shape)
    return [found]

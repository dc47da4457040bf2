"""Pools, and reductions along any axes."""

from itertools import groupby
from math import inf, prod
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Grid, Kernel, Read, Struct, Totals, grid_of
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    constant,
    operands,
    require,
    result,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.quantized import (
    FLOAT_MAX,
    activation_range,
    quantize_multiplier,
)
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.kernels.windows import sliding
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.graph.access import Span

MOST_SUMMED = 2**23  # so that a sum of int8 items, less their zero points, fits an int32
FOLDS = {"MAX_POOL_2D": "max", "REDUCE_MAX": "max", "REDUCE_MIN": "min"}  # most others sum
FOLDS |= {"REDUCE_PROD": "product"}
TYPES = {"SUM": ("int8", "int16", "int32", "float32"), "REDUCE_PROD": ("float32",)}
OPTIONAL_FIELDS = "offset", "multiplier", "shift", "zero", "low", "high", "low_f32", "high_f32"


class Reducer(NamedTuple):
    """The C functions that fold items and make results, and what those are told."""

    fold: str
    finish: str
    channels: int
    total_bytes: int
    struct: Struct

    def totals(self, grid: Grid, used: Grid, repeats: int = 1) -> Totals:
        """Returns the running totals for a single pixel of results, from the first `used` rows and
        columns of the grid."""
        sizes, count = f"{used[0]}, {used[1]}, {repeats}, {self.channels}", prod(used) * repeats
        return Totals(
            grid,
            self.total_bytes * self.channels,
            f"sf_start_totals($totals, {self.channels}, $reduction);",
            f"sf_fold_box($totals, $in0, $part, {sizes}, {self.fold});",
            f"{self.finish}(sf_write($out0, 0, 0), $totals, {self.channels}, {count}, $reduction);",
        )


@register_kernel("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(layer: Layer) -> Kernel:
    (source,), output = operands(layer, 1), result(layer)
    taps = layer.options.get("filter_height", 0), layer.options.get("filter_width", 0)
    channels = prod(source.shape[-1:])
    window = sliding(layer, source, output, taps, channels)
    axes = window.rows, window.columns
    count = prod(min(it.size, it.taps) for it in axes)
    reducer = _reducer(layer, source, output, channels, count)
    rows, columns = (min(it.size, it.taps - it.padding) for it in axes)
    return Kernel(
        "sf_channel_totals totals; sf_pool($in0, $out0, $part, $window, $reduction, "
        f"{reducer.fold}, {reducer.finish}, &totals);",
        (window.read(source),),
        (output,),
        window.domain,
        {"window": window.struct, "reduction": reducer.struct},
        flops=output.size * count,
        totals=reducer.totals(window.grid, (rows, columns)) if window.domain == (1, 1) else None,
    )


@register_kernel("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def reduce(layer: Layer) -> Kernel:
    (source, listed), output = operands(layer, 2), result(layer)
    reduced = _reduced_axes(source, listed)
    count = prod(source.shape[axis] for axis in reduced)
    require(
        output.size * count == source.size,
        f"it cannot make {output.layout} from {source.layout} along the axes {sorted(reduced)}",
    )
    axes = [(size, axis in reduced) for axis, size in enumerate(source.shape) if size > 1]
    # The axes of the grid come first. Those before any that is reduced make the domain.
    grid = grid_of(source)
    kept_rows, kept_columns = (
        size > 1 and not any(is_reduced for _, is_reduced in axes[: at + 1])
        for at, size in enumerate(grid)
    )
    sizes = _alternating(axes[kept_rows + kept_columns :])
    reducer = _reducer(layer, source, output, sizes[6], count)
    totals = None
    if grid[0] > 1 and not kept_rows and sizes[5] == count:
        used = grid if grid[1] > 1 and axes[1][1] else (grid[0], 1)
        totals = reducer.totals(used, used, count // prod(used))
    spans = Span(0) if kept_rows else None, Span(1) if kept_columns else None
    return Kernel(
        f"sf_reduce($in0, $out0, $part, $axes, $reduction, {reducer.fold}, {reducer.finish});",
        (Read(source, grid, *spans),),
        (output,),
        (grid[0] if kept_rows else 1, grid[1] if kept_columns else 1),
        {
            "axes": Struct("sf_reduced_axes", {"kept": sizes[0:6:2], "reduced": sizes[1::2]}),
            "reduction": reducer.struct,
        },
        flops=source.size,
        totals=totals if output.size == sizes[6] else None,
    )


def _reduced_axes(source: Tensor, listed: Tensor) -> set[int]:
    common_type(listed, among=("int32", "int64"))
    rank, found = len(source.shape), np.unique(constant(listed, "axes"))
    require(
        ((-rank <= found) & (found < rank)).all(), f"it names an axis that {source.layout} lacks"
    )
    return {int(axis) % rank for axis in found}


def _alternating(axes: list[tuple[int, bool]]) -> list[int]:
    """Returns seven sizes, kept and reduced by turns, with neighbours of a kind merged."""
    runs = groupby(axes, key=lambda axis: axis[1])
    sizes = [prod(size for size, _ in run) for _, run in runs]
    if axes and axes[-1][1]:
        sizes.append(1)
    require(len(sizes) <= 7, "it reduces more than three separate runs of axes")
    return [1] * (7 - len(sizes)) + sizes


def _reducer(layer: Layer, source: Tensor, output: Tensor, channels: int, count: int) -> Reducer:
    dtype = common_type(source, output, among=TYPES.get(layer.op, REALS))
    fold, is_float = FOLDS.get(layer.op, "sum"), dtype == "float32"
    finish = "average" if layer.op in ("AVERAGE_POOL_2D", "MEAN") else "total"
    activation = layer.options.get("fused_activation_function", "NONE")
    low, high = activation_range(activation, output)
    if is_float and "POOL" not in layer.op:  # only a pool clamps an infinity
        low, high = -inf, inf
    initial = _initial(fold, dtype)
    fields: dict[str, float] = dict.fromkeys(OPTIONAL_FIELDS, 0)
    fields |= {"item_bytes": source.itemsize, "total_bytes": initial.itemsize, "channels": channels}
    fields |= {"initial": int(initial.repeat(4).view(np.int32)[0])}
    fields |= {"low_f32": low, "high_f32": high} if is_float else {"low": low, "high": high}
    require(
        is_float or count <= MOST_SUMMED, f"it reduces {count} items to one, over {MOST_SUMMED}"
    )
    if dtype == "int32":
        require(not (source.quantization or output.quantization), "its int32 tensors are quantised")
    elif not is_float and layer.op in ("MEAN", "SUM"):
        finish = "rescaled"
        fields |= _rescaling(source, output, count if layer.op == "MEAN" else 1)
    elif not is_float and layer.op.startswith("REDUCE"):
        is_alike = scale_and_zero(source) == scale_and_zero(output)
        require(is_alike, "its input and output need one scale and zero point")
    functions = f"sf_fold_{fold}_{suffix_of(source)}", f"sf_finish_{finish}_{suffix_of(source)}"
    return Reducer(*functions, channels, initial.itemsize, Struct("sf_reduction", fields))


def _initial(fold: str, dtype: str) -> Array:
    """Returns the first value of a total, in the type of totals."""
    if dtype == "float32":
        return np.array(
            [{"sum": 0, "product": 1, "max": -FLOAT_MAX, "min": FLOAT_MAX}[fold]], dtype
        )
    value = {"sum": 0, "max": np.iinfo(dtype).min, "min": np.iinfo(dtype).max}[fold]
    return np.array([value], "int8" if dtype == "int8" and fold != "sum" else "int32")


def _rescaling(source: Tensor, output: Tensor, divisor: int) -> dict[str, int]:
    (scale_in, zero_in), (scale_out, zero_out) = scale_and_zero(source), scale_and_zero(output)
    multiplier, shift = quantize_multiplier(scale_in / scale_out)
    bits = min(divisor.bit_length() - 1, 31 + shift)
    multiplier, shift = (multiplier << bits) // divisor, shift - bits
    return {"offset": -zero_in, "multiplier": multiplier, "shift": shift, "zero": zero_out}

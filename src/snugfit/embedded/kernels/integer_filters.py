"""The constants of integer filters, as the C reads them, and the C functions that suit them."""

from itertools import product
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Struct
from snugfit.embedded.kernels.checks import require, scale_and_zero, suffix_of
from snugfit.embedded.kernels.filters import Constants, Filters, padded
from snugfit.embedded.kernels.quantized import quantize_multiplier
from snugfit.embedded.kernels.windows import Axis, Window
from snugfit.embedded.network import Array

MOST_SCRATCH = 128
_LEAST_RUN = 20  # items that are worth multiplying where they lie
_LEAST_DEPTH = 16  # at which the biases for clipped windows take at most a quarter of the weights


class Layout(NamedTuple):
    constants: Constants  # layer, weights, bias and factors
    add: str  # the `sf_multiplier` or `sf_tap_adder`
    finish: str  # the `sf_requantizer`


def is_direct(filters: Filters, groups: int, window: Window) -> bool:
    """Returns whether a convolution is for convolution.c, and not for convolution_gathered.c."""
    (_, height, width, depth), axes = filters.weights.shape, (window.rows, window.columns)
    run = depth * width if groups == window.columns.dilation == 1 else depth
    if any(it.spread > 1 for it in axes) or run < min(_LEAST_RUN, height * width * depth):
        return False
    has_one_bias = not _zero(filters) or all(it.clippings() == {(0, 0)} for it in axes)
    return has_one_bias or depth >= _LEAST_DEPTH


def direct(filters: Filters, groups: int, window: Window) -> Layout:
    """Returns the layout of convolution.c and of dense.c."""
    count = len(filters.weights)
    sums = (filters.weights.astype(np.int64) - filters.weight_zero).sum(3)
    centre, steps = 0, [0, 0]
    if _zero(filters):
        (rows, top), (columns, left) = _kept_taps(window.rows), _kept_taps(window.columns)
        sums = np.einsum("ri,cj,fij->rcf", rows, columns, sums, optimize=True)
        steps = [len(columns) * count, count]
        centre = top * steps[0] + left * steps[1]
    else:
        sums = sums.sum((1, 2))
    layout = _paired(filters, groups, filters.weights.reshape(count, -1), sums.reshape(-1, count))
    layout.constants["biases"] = Struct("sf_biases", {"centre": centre, "steps": steps})
    return layout


def gathered(filters: Filters, groups: int, window: Window) -> Layout:
    """Returns the layout of convolution_gathered.c."""
    phases = [
        filters.weights[:, rows, columns].reshape(len(filters.weights), -1)
        for rows, columns in product(_phases(window.rows), _phases(window.columns))
    ]
    sums = np.stack([it.sum(1, np.int64) for it in phases])
    return _paired(filters, groups, np.hstack(phases), sums)


def scratch_for(filters: Filters, window: Window) -> tuple[int, int]:
    """Returns how many windows are gathered at once, and the bytes of scratch for each."""
    _, height, width, depth = filters.weights.shape
    items = -(-height // window.rows.spread) * -(-width // window.columns.spread) * depth
    # Scratch stays a small share of what the layer needs anyway.
    share = max((filters.source.nbytes + filters.output.nbytes) // 32 * 16, 16)
    pixels, whole = min(window.columns.results, 2), -(-items * filters.source.itemsize // 8) * 8
    return pixels, min(min(share, MOST_SCRATCH) // pixels, whole)


def by_tap(filters: Filters) -> Layout:
    """Returns the layout of taps.c."""
    count = len(filters.weights)
    rows = filters.weights.reshape(count, -1).T
    if _weight_bits(filters) == 4:
        rows = padded(rows, 2, axis=1)
        rows = rows[:, 1::2] << 4 | rows[:, ::2] & 15
    weights, excess = np.pad(rows.ravel(), (0, 7)), np.zeros((1, count), np.int64)
    return _layout(filters, count, "sf_add_taps_", weights, rows.shape[1], excess)


def in_pairs(rows: Array, groups: int = 1, bits: int = 8) -> tuple[Array, int]:
    """Returns the weights of products.c from a row for each filter, and the bytes of a pair."""
    rows = rows.reshape(groups, len(rows) // groups, -1)
    rows = padded(padded(rows, 2, axis=1), 2, axis=2).astype(np.int16)
    pairs = (rows[:, 1::2] << bits) + (rows[:, ::2] + 2 ** (bits - 1))
    weights = np.pad(pairs.ravel(), (0, 16)).astype(np.int8 if bits == 4 else np.int16)
    return weights, rows.shape[2] * weights.itemsize


def is_wide(filters: Filters) -> bool:
    """Returns whether a sum of products needs a second word."""
    magnitudes = np.abs(filters.weights.astype(np.int32)).reshape(len(filters.weights), -1)
    return filters.bias.dtype == np.int64 and bool(magnitudes.sum(1).max() >= 2**16)


def _paired(filters: Filters, groups: int, rows: Array, sums: Array) -> Layout:
    """Returns the layout of products.c, from a row of weights for each filter. Each row of `sums`
    makes a bias, and has each filter's sum of the weights that it is for."""
    weights, stride = in_pairs(rows, groups, _weight_bits(filters))
    variant = "offset_" if filters.weight_zero else "wide_" if is_wide(filters) else ""
    excess = _zero(filters) * sums  # The C multiplies items as they are stored.
    return _layout(filters, groups, f"sf_multiply_{variant}", weights, stride, excess)


def _kept_taps(axis: Axis) -> tuple[Array, int]:
    """Returns which taps each bias is for, and the number of that for a window that loses none.
    Biases go by the taps lost at the start less those at the end, which falls as it slides."""
    ways = {leading - trailing: (leading, trailing) for leading, trailing in axis.clippings()}
    kept = np.zeros((max(ways) - min(ways) + 1, axis.taps), np.int64)
    for key, (leading, trailing) in ways.items():
        kept[key - min(ways), leading : axis.taps - trailing] = 1
    return kept, -min(ways)


def _zero(filters: Filters) -> int:
    return scale_and_zero(filters.source)[1]


def _phases(axis: Axis) -> list[slice]:
    """Returns the taps of each phase of a window's results. All phases with none count as one."""
    return [slice(first, None, axis.spread) for first in range(min(axis.spread, axis.taps + 1))]


def _weight_bits(filters: Filters) -> int:
    return 4 if filters.is_int4 and not filters.weight_zero else 8


def _layout(
    filters: Filters, groups: int, add: str, weights: Array, stride: int, excess: Array
) -> Layout:
    count, *_, depth = filters.weights.shape
    bits, words, itemsize = _weight_bits(filters), 1 + is_wide(filters), filters.source.itemsize
    finish, factors = _requantization(filters)
    if filters.bias.dtype == np.int64:  # it is among the factors
        bias = np.zeros(excess.size * words, np.int32)
    else:
        bias = (filters.bias - excess).astype(np.int32).ravel()
    is_shared, (low, high) = len(factors) < count, map(int, filters.bounds)
    fields = {
        "stride": stride,
        "groups": groups,
        "filters": count // groups,
        "depth": depth * itemsize,
    }
    fields |= {"item_bytes": itemsize, "weight_bits": bits, "words": words}
    fields |= {"step": 0 if is_shared else factors.shape[1], "low": low, "high": high}
    fields |= {"zero": _zero(filters), "weight_zero": filters.weight_zero}
    fields |= {"result_zero": scale_and_zero(filters.output)[1]}
    constants: Constants = {
        "layer": Struct("sf_filters", fields),
        "weights": weights,
        "bias": np.pad(bias, (0, 7)),
        "factors": np.pad(factors, ((0, 3), (0, 0)), "edge").astype(np.int32),
    }
    return Layout(constants, f"{add}{suffix_of(filters.source)}{'_int4' * (bits == 4)}", finish)


def _requantization(filters: Filters) -> tuple[str, Array]:
    """Returns a function of requantize.c, and its factors for each filter or for all."""
    multipliers, shifts = np.array([quantize_multiplier(it) for it in filters.factors]).T
    is_dead = multipliers == 0
    if filters.bias.dtype == np.int64:
        fits = multipliers.min() >= 0 and shifts.max() < 8
        require(fits, "its scales give a factor that is not from 0 to 128")
        short, right = np.minimum((multipliers + 2**15) >> 16, 2**15 - 1), 15 - shifts
        start, function = filters.bias * short + (1 << (right - 1)), "sf_requantize_wide_s16"
        if (is_dead | (shifts < 0)).all() and not is_wide(filters):
            up, function = np.maximum(32 - right, 0), "sf_shrink_s16"
            short, right, start = short << up, right + up - 32, start << up
        return function, np.stack(np.broadcast_arrays(short, right, start, start >> 32), axis=1)
    if filters.output.dtype == "int8" and (is_dead | (shifts <= -2) & (multipliers > 0)).all():
        powers = np.where(is_dead, 0, 2 ** (32 + shifts))
        return "sf_shrink_s8", np.stack([2 * multipliers - 2**32, powers], axis=1)
    function = f"sf_requantize_{suffix_of(filters.output)}"
    return function, np.stack([multipliers, shifts], axis=1)

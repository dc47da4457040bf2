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
_LEAST_DIRECT = 20  # items in a run that is multiplied where it lies; shorter ones are gathered


class Gathering(NamedTuple):
    """How windows are taken: the fields of `sf_filters` by these names."""

    is_direct: bool = True
    gathered: int = 0
    room: int = 0


class Layout(NamedTuple):
    constants: Constants  # layer, weights, bias and factors
    add: str  # the `sf_multiplier` or `sf_tap_adder`
    finish: str  # the `sf_requantizer`


def paired(filters: Filters, groups: int, window: Window, gathering: Gathering) -> Layout:
    """Returns the layout of products.c."""
    count = len(filters.weights)
    phases = [
        filters.weights[:, rows, columns].reshape(count, -1)
        for rows, columns in product(_phases(window.rows), _phases(window.columns))
    ]
    bits = _weight_bits(filters)
    rows = np.hstack(phases).reshape(groups, count // groups, -1)
    rows = padded(padded(rows, 2, axis=1), 2, axis=2).astype(np.int16)
    pairs = (rows[:, 1::2] << bits) + (rows[:, ::2] + 2 ** (bits - 1))
    weights = np.pad(pairs.ravel(), (0, 16)).astype(np.int8 if bits == 4 else np.int16)
    variant = "offset_" if filters.weight_zero else "wide_" if is_wide(filters) else ""
    fields = {"stride": rows.shape[2] * weights.itemsize, **gathering._asdict()}
    # The C multiplies items as they are stored, and takes padding to be their zero point.
    sums = np.concatenate([(it.astype(np.int64) - filters.weight_zero).sum(1) for it in phases])
    excess = scale_and_zero(filters.source)[1] * sums.reshape(-1, count)
    return _layout(filters, groups, f"sf_multiply_{variant}", weights, excess, fields)


def by_tap(filters: Filters) -> Layout:
    """Returns the layout of taps.c."""
    count = len(filters.weights)
    rows = filters.weights.reshape(count, -1).T
    if _weight_bits(filters) == 4:
        rows = padded(rows, 2, axis=1)
        rows = rows[:, 1::2] << 4 | rows[:, ::2] & 15
    fields = {"stride": rows.shape[1], **Gathering()._asdict()}
    weights, excess = np.pad(rows.ravel(), (0, 7)), np.zeros((1, count), np.int64)
    return _layout(filters, count, "sf_add_taps_", weights, excess, fields)


def is_wide(filters: Filters) -> bool:
    """Returns whether a sum of products needs a second word."""
    magnitudes = np.abs(filters.weights.astype(np.int32)).reshape(len(filters.weights), -1)
    return filters.bias.dtype == np.int64 and bool(magnitudes.sum(1).max() >= 2**16)


def gathering_for(filters: Filters, groups: int, window: Window) -> Gathering:
    (_, height, width, depth), itemsize = filters.weights.shape, filters.source.itemsize
    rows, columns = window.rows, window.columns
    height, width = -(-height // rows.spread), -(-width // columns.spread)
    run = depth * width if groups == columns.dilation == 1 else depth
    items = height * width * depth
    is_direct = run >= _LEAST_DIRECT or run == items
    if is_direct and not (rows.meets_padding or columns.meets_padding):
        return Gathering(True, 1, 0)
    # Scratch stays a small share of what the layer needs anyway.
    share = max((filters.source.nbytes + filters.output.nbytes) // 32 * 16, 16)
    pixels, whole = min(columns.results, 2), -(-items * itemsize // 8) * 8
    return Gathering(is_direct, pixels, min(min(share, MOST_SCRATCH) // pixels, whole))


def _phases(axis: Axis) -> list[slice]:
    """Returns the taps of each phase of a window's results. All phases with none count as one."""
    return [slice(first, None, axis.spread) for first in range(min(axis.spread, axis.taps + 1))]


def _weight_bits(filters: Filters) -> int:
    return 4 if filters.is_int4 and not filters.weight_zero else 8


def _layout(
    filters: Filters, groups: int, add: str, weights: Array, excess: Array, fields: dict[str, int]
) -> Layout:
    count, *_, depth = filters.weights.shape
    bits, words, itemsize = _weight_bits(filters), 1 + is_wide(filters), filters.source.itemsize
    finish, factors = _requantization(filters)
    if filters.bias.dtype == np.int64:  # it is among the factors
        bias = np.zeros(excess.size * words, np.int32)
    else:
        bias = (filters.bias - excess).astype(np.int32).ravel()
    is_shared, (low, high) = len(factors) < count, map(int, filters.bounds)
    fields = fields | {"groups": groups, "filters": count // groups, "depth": depth * itemsize}
    fields |= {"item_bytes": itemsize, "weight_bits": bits, "words": words}
    fields |= {"step": 0 if is_shared else factors.shape[1], "low": low, "high": high}
    fields |= {"zero": scale_and_zero(filters.source)[1], "weight_zero": filters.weight_zero}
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

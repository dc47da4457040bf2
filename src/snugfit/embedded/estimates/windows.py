"""Counts the turns of pools, reductions and float filters."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from math import prod
from types import SimpleNamespace

from snugfit.embedded.estimates.tally import Statement, counts, parts, whole
from snugfit.embedded.kernels.filters import LANES

_TOTAL_BYTES = 256  # SF_TOTAL_BYTES


def reach(window: SimpleNamespace, axis: int, result: int) -> tuple[int, int]:
    """Returns how many taps a result has, and how many of them meet the input."""
    spread, step = window.spread[axis], window.dilation[axis]
    start = result * window.stride[axis] - window.padding[axis]
    at = whole(start, spread)
    taps = whole(window.taps[axis] - (at * spread - start), spread)
    inside = min(taps, whole(window.size[axis] - at, step)) - max(0, whole(-at, step))
    return taps, max(inside, 0)


def row_kinds(it: Statement) -> Counter[tuple[int, int]]:
    """Counts the rows of results by their taps, and by those of them that meet the input."""
    window = it.struct("window")
    return Counter(reach(window, 0, y % window.results) for y in range(it.height))


def alike(it: Statement) -> Iterator[tuple[int, int, int, int]]:
    """Yields the kinds of run of pixels that are clipped alike: how many runs there are, their
    pixels, and the rows and columns of their taps."""
    window, runs = it.struct("window"), Counter[tuple[int, int]]()
    for left, right in it.strips:
        for taps, run in groupby(reach(window, 1, x)[1] for x in range(left, right)):
            pixels = len(list(run))
            runs.update([(pixels, taps)] if taps == window.taps[1] else [(1, taps)] * pixels)
    for (_, rows), times in row_kinds(it).items():
        yield from ((times * n, pixels, rows, columns) for (pixels, columns), n in runs.items())


@counts("sf_conv_f32")
def _conv(it: Statement) -> None:
    layer, window = it.struct("layer"), it.struct("window")
    blocks = layer.groups * whole(layer.filters, LANES)
    is_joined = layer.groups == window.dilation[1] == window.spread[1] == 1
    it.add_own(pixel=it.pixels, block=it.pixels * blocks)
    it.add(it.function, it.pixels, result=layer.groups * layer.filters)
    for times, pixels, rows, columns in alike(it):
        runs, items = 1 if is_joined else columns, columns * layer.depth
        it.add(it.function, times * pixels * blocks * rows, tap_row=1, run=runs, item=items)


@counts("sf_depthwise_f32")
def _depthwise(it: Statement) -> None:
    blocks, rest = divmod(it.struct("layer").groups, LANES)
    it.add_own(pixel=it.pixels)
    it.add(it.function, it.pixels, block=blocks + (rest > 0), result=blocks * LANES + rest)
    for times, pixels, rows, columns in alike(it):
        each = {"block_row": blocks, "block_tap": blocks * columns, "rest_row": rest > 0}
        each |= {"rest_tap": (rest > 0) * columns, "rest_item": rest * columns}
        it.add(it.function, times * pixels * rows, **each)


@counts("sf_dense_add_f32")
def _dense_add(it: Statement) -> None:
    blocks = whole(it.struct("layer").filters, LANES)
    it.add_own(block=it.rows * blocks, item=it.call.reads[0].tensor.size * blocks)


@counts("sf_activate_f32")
def _activate(it: Statement) -> None:
    it.add(it.function, item=it.struct("layer").filters)


@counts("sf_l2_pool")
def _l2_pool(it: Statement) -> None:
    depth = it.call.writes[0].pixel_bytes // 4
    it.add_own(pixel=it.pixels, result=it.pixels * depth)
    for times, pixels, rows, columns in alike(it):
        it.add(it.function, times * pixels * rows, tap_row=1, tap=columns, item=columns * depth)


@counts("sf_pool")
def _pool(it: Statement) -> None:
    reduction, (fold, finish, _) = it.struct("reduction"), it.arguments[-3:]
    most = _TOTAL_BYTES // reduction.total_bytes
    it.add_own()
    for times, run, rows, columns in alike(it):
        for pixels, tiles in parts(run, max(most // reduction.channels, 1)).items():
            it.add(it.function, times * tiles, tile=1)
            for channels, blocks in parts(reduction.channels, most).items():
                each = times * tiles * blocks
                it.add(it.function, each, block=1, tap_row=rows)
                _start_and_finish(it, finish, each, pixels * channels)
                _fold(it, fold, each * rows, pixels, channels, columns)


@counts("sf_reduce")
def _reduce(it: Statement) -> None:
    reduction, axes, (fold, finish) = it.struct("reduction"), it.struct("axes"), it.arguments[-2:]
    runs = prod(axes.reduced[:2])
    it.add_own(pixel=it.pixels)
    for channels, blocks in parts(
        reduction.channels, _TOTAL_BYTES // reduction.total_bytes
    ).items():
        each = it.pixels * prod(axes.kept) * blocks
        it.add(it.function, each, block=1, run=runs)
        _start_and_finish(it, finish, each, channels)
        _fold(it, fold, each * runs, 1, channels, axes.reduced[2])


@counts("sf_fold_box")
def _fold_box(it: Statement) -> None:
    rows, columns, repeats, channels = map(int, it.arguments[3:7])
    it.add_own()
    for left, right in it.strips:
        _fold(it, it.arguments[7], rows, 1, channels, max(min(right, columns) - left, 0) * repeats)


@counts("sf_start_totals")
def _totals(it: Statement) -> None:
    totals = it.call.task.kernel.totals
    assert totals
    _start_and_finish(it, totals.finish.partition("(")[0], 1, int(it.arguments[1]))


def _start_and_finish(it: Statement, finish: str, times: int, size: int) -> None:
    words = whole(size * it.struct("reduction").total_bytes, 4)
    it.add("sf_start_totals", times, call=1, vector=whole(words, 4 if it.has_helium else 1))
    it.add(finish, times, call=1, vector=whole(size, _lanes(it)), item=size)


def _fold(it: Statement, fold: str, times: int, results: int, channels: int, count: int) -> None:
    vectors = results * whole(channels, _lanes(it))
    rest = 0 if it.has_helium else results * (channels % _lanes(it))
    it.add(fold, times, call=1, result=results, vector=vectors, step=vectors * count)
    it.add(fold, times, rest=rest, rest_step=rest * count)


def _lanes(it: Statement) -> int:
    if it.call.reads[0].tensor.dtype == "float32":
        return 1
    return (16 if it.has_helium else 4) // int(it.struct("reduction").total_bytes)

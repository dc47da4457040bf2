"""Counts the turns of integer filters. It cuts rows into tiles as their C does."""

from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace

from snugfit.embedded.estimates.tally import Statement, counts, parts, whole
from snugfit.embedded.estimates.windows import alike, reach, row_kinds
from snugfit.embedded.kernels.products import LISTED_TAPS

_TOTALS, _CHUNK, _WIDE_RUN = 64, 64, 992  # SF_TOTALS, SF_CHUNK, and the bytes in sf_multiply_wide


@counts("sf_dense")
def _dense(it: Statement) -> None:
    layer, (multiply, finish, _) = it.struct("layer"), it.arguments[-3:]
    it.add_own()
    for left, right in it.strips:
        for filters, blocks in parts(layer.filters, _most_filters(it, right - left)).items():
            it.add(it.function, it.height * blocks, block=1)
            for pixels, tiles in parts(right - left, _fitting(it, filters)).items():
                times = it.height * blocks * tiles
                it.add(it.function, times, tile=1)
                count_products(it, multiply, times, pixels, filters, layer.depth)
                _finish(it, finish, times, pixels, filters)


@counts("sf_dense_add")
def _dense_add(it: Statement) -> None:
    it.add_own()
    for filters, blocks in parts(it.struct("layer").filters, _most_filters(it, 1)).items():
        it.add(it.function, it.rows * blocks, block=1)
        for left, right in it.strips:
            nbytes = (right - left) * it.call.reads[0].pixel_bytes
            count_products(it, it.arguments[-1], it.height * blocks, 1, filters, nbytes)


@counts("sf_dense_finish")
def _dense_finish(it: Statement) -> None:
    _finish(it, it.arguments[-1], 1, 1, it.struct("layer").filters)


@counts("sf_conv")
def _conv(it: Statement) -> None:
    layer, window, (multiply, finish) = it.struct("layer"), it.struct("window"), it.arguments[-4:-2]
    it.add_own()
    for times, count, rows, columns in alike(it):
        runs, length = _runs(layer, window, columns)
        it.add(it.function, times, alike=1)
        for filters, blocks in parts(layer.filters, _most_filters(it, count)).items():
            it.add(it.function, times * blocks * layer.groups, block=1)
            for pixels, tiles in parts(count, _fitting(it, filters)).items():
                each = times * blocks * layer.groups * tiles
                it.add(it.function, each, tile=1, tap_row=rows, run=rows * runs)
                count_products(it, multiply, each * rows * runs, pixels, filters, length)
                _finish(it, finish, each, pixels, filters)


@counts("sf_conv_gathered")
def _conv_gathered(it: Statement) -> None:
    layer, window, (multiply, finish) = it.struct("layer"), it.struct("window"), it.arguments[-5:-3]
    room, tiles = int(it.arguments[-1]), Counter(_gathered_tiles(it))
    it.add_own()
    for (rows, met), height in row_kinds(it).items():
        for (pixels, most, columns, is_inside), count in tiles.items():
            runs, length = _runs(layer, window, columns)
            nbytes, blocks = rows * runs * length, parts(layer.filters, most)
            times = height * count * layer.groups
            pieces, inside = rows * runs + nbytes // room, is_inside * met / max(rows, 1)
            walks = times * (blocks.total() if nbytes > room else 1)
            it.add(it.function, walks, walk=1, tap_row=rows, piece=pieces, byte=nbytes * pixels)
            it.add(it.function, walks * pieces * inside, inside_pixel=pixels)
            it.add(it.function, walks * pieces * (1 - inside), clipped=1, clipped_pixel=pixels)
            for filters, some in blocks.items():
                it.add(it.function, times * some, block=1)
                for size, chunks in parts(nbytes, room).items():
                    count_products(it, multiply, times * some * chunks, pixels, filters, size)
                _finish(it, finish, times * some, pixels, filters)


def _runs(layer: SimpleNamespace, window: SimpleNamespace, columns: int) -> tuple[int, int]:
    """Returns the runs in a row of a window, and the bytes of each."""
    is_joined = layer.groups == window.dilation[1] == 1
    return (min(columns, 1), columns * layer.depth) if is_joined else (columns, layer.depth)


def _gathered_tiles(it: Statement) -> Iterator[tuple[int, int, int, bool]]:
    """Yields for each tile of a row: its pixels, its most filters, the columns of its taps, and
    whether those all meet the input."""
    window = it.struct("window")
    spread = window.spread[1]
    for left, right in it.strips:
        for first in range(left, min(right, left + spread)):
            phase = [reach(window, 1, x) for x in range(first, right, spread)]
            pixels = min(_fitting(it, most := _most_filters(it, len(phase))), 2)
            for tile in (phase[at : at + pixels] for at in range(0, len(phase), pixels)):
                yield len(tile), most, tile[0][0], all(taps == met for taps, met in tile)


@counts("sf_depthwise")
def _depthwise(it: Statement) -> None:
    layer, (add, finish) = it.struct("layer"), it.arguments[-4:-2]
    it.add_own()
    for times, run, rows, columns in alike(it):
        taps, tiles_in_all = rows * columns, 0
        lists = max(whole(taps, LISTED_TAPS), 1)
        for channels, blocks in parts(layer.groups, _TOTALS).items():
            it.add(it.function, times * blocks, block=1)
            wide, rest = divmod(channels, 16 if it.has_helium else 4)
            rest = whole(rest, 8) if it.has_helium else rest
            for pixels, tiles in parts(run, _TOTALS // (8 * whole(channels, 8))).items():
                each, tiles_in_all = times * blocks * tiles, tiles_in_all + blocks * tiles
                it.add(add, each * lists, call=1, pixel=pixels)
                it.add(add, each * pixels * lists, wide=wide, rest=rest)
                it.add(add, each * pixels * taps, wide_tap=wide, rest_tap=rest)
                _finish(it, finish, each, pixels, channels)
        it.add(it.function, times, run=1, tile=tiles_in_all)
        listings = tiles_in_all if lists > 1 else 1
        it.add(it.function, times * listings, listing=1, tap_row=rows, tap=taps)


def _most_filters(it: Statement, width: int) -> int:
    layer = it.struct("layer")
    return int(min(layer.filters, _TOTALS // layer.words >> (it.has_helium and width > 1)))


def _fitting(it: Statement, filters: int) -> int:
    pixels = _TOTALS // (4 * whole(filters, 4) * int(it.struct("layer").words))
    return pixels // 2 * 2 if it.has_helium and pixels > 1 else pixels


def count_products(
    it: Statement, function: str, times: int, pixels: int, filters: int, nbytes: int
) -> None:
    """Counts calls of an `sf_multiplier`."""
    count, quads = nbytes // it.call.reads[0].tensor.itemsize, whole(filters, 4)
    if (plain := function.replace("_wide", "").replace("_offset", "")) != function:
        rounds = whole(nbytes, _WIDE_RUN) if "_wide" in function else 1
        it.add(function, times, call=rounds, total=rounds * pixels * filters, item=pixels * count)
    if it.has_helium:
        (twos, one), vectors = divmod(pixels, 2), whole(nbytes, 16)
        pairs = twos * whole(filters, 2)
        it.add(plain, times, call=1, twos=twos > 0, two=twos, pair=pairs, pair_step=pairs * vectors)
        it.add(plain, times * one, one=1, quad=quads, quad_step=quads * vectors)
    else:
        chunks = whole(count, _CHUNK)
        it.add(plain, times, call=1, chunk=chunks, ragged=count % 8 > 0)
        it.add(plain, times * pixels, pixel=chunks, four=count // 4, rest=count % 4)
        it.add(plain, times * pixels * quads, quad=chunks, quad_step=whole(count, 8))


def _finish(it: Statement, function: str, times: int, pixels: int, filters: int) -> None:
    layer = it.struct("layer")
    it.add(function, times, call=1, pixel=pixels)
    it.add(function, times * pixels, vector=whole(filters, 4), item=filters, rest=filters % 4)
    if function == "sf_shrink_s8" and layer.high - layer.low < 255:
        it.add(function, times * pixels, clamped=1, clamped_item=filters)

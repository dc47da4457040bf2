"""A slide at any size: from the nearest finer level, as if that had been resized whole."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snugfit.slides.cells import Cells, threads_for
from snugfit.slides.formats import open_pyramid, reading
from snugfit.slides.formats.pyramid import CELL, Header, Level, Pixels, Pyramid, Rect, Size, shrunk
from snugfit.slides.planes import filtered

_CLOSE_ENOUGH = 0.99  # scanners round the sizes of their levels
_SUPPORT = 2  # pixels to each side, of a bicubic filter
_AT_ONCE = 4  # channels, so that memory does not grow with their number
_RANGE = 5, 99.8  # percentiles of a channel, which are shown as black and as its full colour
_COLOURS = [(60, 90, 255), (0, 255, 0), (255, 0, 0), (255, 0, 255), (255, 255, 0), (0, 255, 255)]


def stages(header: Header, size: Size) -> list[Level]:
    """Returns the steps to `size`: a level of the file; that reduced by a whole factor, if it is
    far too fine; and `size`."""
    found = [header.levels[_level_for(header, size)]]
    width, height = found[0].size
    if (factor := _factor(found[0].size, size)) > 1:
        edge = max(1, CELL // factor)
        found.append(Level((ceil(width / factor), ceil(height / factor)), (edge, edge)))
    if size != (width, height):
        edge = CELL // min(4, ceil(found[-1].size[0] / size[0]))
        found.append(Level(size, (edge, edge)))
    return found


def scaled(header: Header, size: Size) -> Cells:
    level, *rest = stages(header, size)
    decode = partial(_decoded, open_pyramid(header.path), header, _level_for(header, size))
    staged = partial(Cells, pixel=header.pixel, threads=threads_for(level, header.pixel))
    cells, factor = staged(level, decode), _factor(level.size, size)
    if factor > 1:
        cells = staged(rest[0], partial(_reduced, cells, factor))
    if rest:
        across, down = (have / factor / want for have, want in zip(level.size, size, strict=True))
        cells = staged(rest[-1], partial(_resized, cells, across, down))
    return cells


def overview(header: Header, longest: int) -> Pixels:
    """Returns all of the slide in 8-bit RGB, at most `longest` pixels on a side.

    Fluorescence is shown as a composite in false colours.
    """
    width, height = size = shrunk(header.size, longest)
    if not header.channels:
        return _whole(header, size)
    composite = np.zeros((height, width, 3), np.uint8)
    colours = [(255, 255, 255)] if len({*header.channels}) == 1 else _COLOURS
    for plane, colour in zip(channel_overviews(header, longest), cycle(colours), strict=False):
        low, high = np.percentile(plane, _RANGE)
        if (high := high if high > low else plane.max()) > low:
            shade = ((plane - low) / (high - low)).clip(0, 1).astype(np.float32)
            tinted = shade[..., None] * np.array(colour, np.float32)
            np.maximum(composite, tinted.astype(np.uint8), out=composite)
    return composite


def channel_overviews(header: Header, longest: int) -> Iterator[NDArray[Any]]:
    """Yields each of a fluorescence slide's channels once, as floats in the file's units."""
    channels, size = tuple(dict.fromkeys(header.channels)), shrunk(header.size, longest)
    for start in range(0, len(channels), _AT_ONCE):
        pixels = _whole(header._replace(channels=channels[start : start + _AT_ONCE]), size)
        yield from (plane.astype(np.float32) for plane in np.moveaxis(pixels, 2, 0))


def _whole(header: Header, size: Size) -> Pixels:
    pixels = np.empty(size[::-1], header.pixel)
    scaled(header, size).read_into(pixels, Rect(0, 0, *size), np.copyto)
    return pixels


def _level_for(header: Header, size: Size) -> int:
    sharp = (
        number
        for number, level in enumerate(header.levels)
        if all(
            have + 1 >= want * _CLOSE_ENOUGH for have, want in zip(level.size, size, strict=True)
        )
    )
    return max(sharp, default=0)


def _factor(have: Size, want: Size) -> int:
    """Returns a reduction that leaves the filter at least a halving, so that the averaged blocks do
    not show."""
    return max(1, int(min(have[0] / want[0], have[1] / want[1]) / 2))


def _decoded(pyramid: Pyramid, header: Header, level: int, cell: Rect) -> Pixels:
    with reading(header.path):
        return pyramid.decode(header, level, cell)


def _reduced(source: Cells, factor: int, cell: Rect) -> Pixels:
    x, y, width, height = (number * factor for number in cell)
    right, bottom = source.level.size
    pixels = source.read(Rect(x, y, min(width, right - x), min(height, bottom - y)))
    return filtered(pixels, lambda image, _: image.reduce(factor))


def _resized(source: Cells, across: float, down: float, cell: Rect) -> Pixels:
    def needed(start: int, length: int, step: float, size: int) -> tuple[int, int, float, float]:
        low, high, reach = start * step, (start + length) * step, _SUPPORT * max(1, step) + 1
        first, last = max(0, floor(low - reach)), min(size, ceil(high + reach))
        return first, last - first, low - first, min(high, last) - first

    x, width, left, right = needed(cell.x, cell.width, across, source.level.size[0])
    y, height, top, bottom = needed(cell.y, cell.height, down, source.level.size[1])
    pixels, box = source.read(Rect(x, y, width, height)), (left, top, right, bottom)
    return filtered(pixels, lambda image, _: image.resize(cell[2:], Image.Resampling.BICUBIC, box))

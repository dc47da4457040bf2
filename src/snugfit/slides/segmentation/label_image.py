"""A class for each pixel of a slide, in compressed chunks."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from snugfit.slides.formats.pyramid import Rect, Size

Labels = NDArray[np.uint8]  # height x width

CHUNK = 1024
BACKGROUND, IGNORED = 0, 255


class LabelImage:
    """Starts as all zeros, which take no room. It is in `folder`, or else in memory."""

    def __init__(self, size: Size, folder: Path | None = None) -> None:
        self.size = size
        self._array: Any = zarr.create_array(
            folder or {}, shape=size[::-1], chunks=(CHUNK, CHUNK), dtype=np.uint8, fill_value=0
        )

    @property
    def whole(self) -> Rect:
        return Rect(0, 0, *self.size)

    def read(self, rect: Rect, step: int = 1) -> Labels:
        """Returns every `step`th pixel of the part of `rect` that is on the image."""
        x, y, width, height = rect
        return self._array[y : y + height : step, x : x + width : step]  # type: ignore[no-any-return]

    def write(self, x: int, y: int, labels: Labels) -> None:
        self._array[y : y + len(labels), x : x + labels.shape[1]] = labels


def pieces(rect: Rect, side: int = CHUNK) -> Iterator[Rect]:
    """Yields the parts of `rect` in a grid of squares that starts at 0, row by row."""
    right, bottom = rect.x + rect.width, rect.y + rect.height
    tops = range(rect.y - rect.y % side, bottom, side)
    for y, x in product(tops, range(rect.x - rect.x % side, right, side)):
        yield overlap(rect, Rect(x, y, side, side))


def overlap(one: Rect, other: Rect) -> Rect:
    """Returns what two rectangles share. If that is nothing, its width or its height is 0."""
    x, y = max(one.x, other.x), max(one.y, other.y)
    right = min(one.x + one.width, other.x + other.width)
    bottom = min(one.y + one.height, other.y + other.height)
    return Rect(x, y, max(0, right - x), max(0, bottom - y))


def slices(part: Rect, of: Rect) -> tuple[slice, slice]:
    """Returns where `part` is in an array of the pixels of `of`."""
    x, y = part.x - of.x, part.y - of.y
    return slice(y, y + part.height), slice(x, x + part.width)


def nearest(start: int, count: int, size: int, other: int) -> NDArray[np.int64]:
    """Returns the pixels under the centres of these, on an axis with `other` in place of `size`."""
    return (2 * np.arange(start, start + count, dtype=np.int64) + 1) * other // (2 * size)


def histogram(values: NDArray[Any], length: int = IGNORED + 1) -> NDArray[np.int64]:
    """Returns `numpy.bincount`, quickly for the many pieces that are all of one class."""
    if values.size and (first := values.flat[0]) == values.min() == values.max():
        return (np.arange(length) == first) * np.int64(values.size)  # type: ignore[no-any-return]
    return np.bincount(values.ravel(), minlength=length)

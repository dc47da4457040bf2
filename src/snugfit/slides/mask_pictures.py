"""Reads a picture that is a mask, in any size and layout that a slide may have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from tifffile import COMPRESSION, PHOTOMETRIC

from snugfit.errors import InputError
from snugfit.slides.formats import is_zarr, start_of
from snugfit.slides.formats.picture import Picture, is_picture, stored_values
from snugfit.slides.formats.pyramid import CELL, Level, Rect, Size, shrunk
from snugfit.slides.formats.scenes import pyramid_of
from snugfit.slides.formats.tiff import check_first_page, has_alpha, is_tiff
from snugfit.slides.formats.tiff_image import images_in


class Source(NamedTuple):
    size: Size  # at full resolution
    level: Level  # the one to read
    read: Callable[[Rect], NDArray[Any]]
    has_alpha: bool
    is_lossy: bool


def read_marks(path: Path, longest: int) -> tuple[NDArray[np.bool_], Size]:
    """Returns where the picture is not zero, on at most `longest` pixels a side, and its size.

    A pixel is marked if any that it stands for is, so that thin marks do not vanish.
    """
    with opened(path, longest) as source:
        (width, height), (across, down) = source.level
        size = shrunk(source.level.size, longest)
        columns = ((np.arange(width) + 0.5) * size[0] / width).astype(int)
        rows = ((np.arange(height) + 0.5) * size[1] / height).astype(int)
        marks, opaque = np.zeros(size[::-1], np.uint8), np.zeros(size[::-1], np.uint8)
        for y, x in product(range(0, height, down), range(0, width, across)):
            values = source.read(Rect(x, y, min(across, width - x), min(down, height - y)))
            places = rows[y : y + down], columns[x : x + across]
            if source.has_alpha:
                values, alpha = values[..., :-1], values[..., -1:] > 0
                _pool(opaque, alpha, *places)
                values = values * alpha
            is_graded = source.is_lossy and values.dtype == np.uint8
            _pool(marks, values if is_graded else values > 0, *places)
    if not (marks.any() or opaque.all()):  # black marks, on a transparent layer
        marks = opaque
    return marks > marks.max() // 2, source.size


def _pool(target: NDArray[Any], values: NDArray[Any], *places: NDArray[Any]) -> None:
    """Raises each pixel of `target` to the largest of the values that fall on it."""
    if not values.any():
        return
    for axis, indices in enumerate(places):
        values = np.maximum.reduceat(values, np.unique(indices, return_index=True)[1], axis)
    there = target[tuple(slice(indices[0], indices[-1] + 1) for indices in places)]
    np.maximum(there, values.max(2), out=there)


@contextmanager
def opened(path: Path, longest: int) -> Iterator[Source]:
    """Opens the coarsest level that has `longest` pixels on a side, or else the finest."""
    if is_zarr(path):
        yield _zarr_source(path, longest)
        return
    start = start_of(path)
    if is_tiff(start):
        with tifffile.TiffFile(path) as file:
            yield _tiff_source(file, longest)
    elif is_picture(start):
        picture = Picture(path, start)
        is_layer = picture.values(Rect(0, 0, 1, 1)).shape[2] % 2 == 0
        level = picture.level
        yield Source(level.size, level, picture.values, is_layer, picture.format == "JPEG")
    else:
        try:
            with Image.open(path) as image:
                values = stored_values(image)
        except UnidentifiedImageError:
            raise InputError("it is neither GeoJSON nor a picture") from None
        yield Source(
            image.size,
            Level(image.size, (CELL, CELL)),
            lambda cell: values[cell.y :, cell.x :][: cell.height, : cell.width],
            values.shape[2] % 2 == 0,
            False,
        )


def _zarr_source(path: Path, longest: int) -> Source:
    from snugfit.slides.formats.ome_zarr import OmeZarr  # zarr is slow to import

    file = OmeZarr(path)
    base, *_ = levels = file.multiscale(file.find(None)).levels
    image, level = [base, *(it for it in levels if max(it[1].size) >= longest)][-1]
    return Source(base[1].size, level, image.read, False, False)


def _tiff_source(file: tifffile.TiffFile, longest: int) -> Source:
    check_first_page(file)
    images = images_in(file)
    sizes = pyramid_of(images, None)
    base, *_ = sizes
    index = [base, *(index for index, size in sizes.items() if max(size) >= longest)][-1]
    image = images[index]
    image.check()
    white = 2**image.key.bitspersample - 1

    def read(cell: Rect) -> NDArray[Any]:
        if image.key.photometric == PHOTOMETRIC.MINISWHITE:
            return image.read(cell, white) != white  # type: ignore[no-any-return]
        return image.read(cell)

    is_lossy = image.key.compression in (COMPRESSION.OJPEG, COMPRESSION.JPEG)
    return Source(sizes[base], Level(sizes[index], image.cell), read, has_alpha(image), is_lossy)

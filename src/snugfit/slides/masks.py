"""The part of a slide that counts. Outside it the slide is one colour."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snugfit.errors import InputError
from snugfit.slides.contours import CONTOUR_SUFFIXES, drawn, read_polygons
from snugfit.slides.formats import reading
from snugfit.slides.formats.pyramid import BLACK, Colour, Header, Rect, Size, shrunk
from snugfit.slides.mask_pictures import read_marks
from snugfit.slides.scaling import channel_overviews, overview
from snugfit.slides.tissue import find_glow, find_tissue, is_dark_field

DETECTED = "tissue", "stained"  # the masks that are found, and not read from a file

_LONGEST = 4096  # pixels of a mask from a file
_FINEST = 8.0  # microns, or pixels if there is no scale: about a nucleus
_SIDES = 64, 2048  # of the overview that tissue is found in
_PREVIEW = 1024
_OUTLINE = 0, 160, 0


class Mask(NamedTuple):
    """A mask as a compressed picture, since a cohort holds one for each slide."""

    size: Size
    packed: bytes
    fill: Colour

    def image(self) -> Image.Image:
        return Image.frombytes("L", self.size, zlib.decompress(self.packed))


def find_mask(header: Header, mask: str | os.PathLike[str]) -> Mask:
    """Returns one of the `DETECTED` masks, or that of a file."""
    if mask in DETECTED:
        return _tissue_mask(header, by_colour_alone=mask == "stained")
    return _own_mask(header, Path(mask).expanduser())


def _tissue_mask(header: Header, by_colour_alone: bool) -> Mask:
    longest = max(header.size) * (header.mpp[0] if header.mpp else 1) / _FINEST
    side = int(np.clip(longest, *_SIDES))
    if header.channels:
        full_scale = None if header.dtype == "float32" else header.full_scale
        found, is_dark = find_glow(channel_overviews(header, side), full_scale), True
    else:
        pixels = overview(header, side)
        found, is_dark = find_tissue(pixels, by_colour_alone), is_dark_field(pixels)
    if not found.any():
        raise InputError(f"{header.path}: no tissue was found. Give it a mask, or use --mask none.")
    return _packed(Image.fromarray(found.astype(np.uint8) * 255), header, is_dark)


def _own_mask(header: Header, path: Path) -> Mask:
    with reading(path):
        if path.suffix.lower() in CONTOUR_SUFFIXES:
            size = shrunk(header.size, _LONGEST)
            image = drawn(read_polygons(path), header.size, header.bounds, size)
        else:
            image = _placed(*read_marks(path, _LONGEST), header)
        if not image.getbbox():
            raise InputError("it marks nothing on the slide. Contours are in level-0 pixels.")
    is_dark = bool(header.channels) or is_dark_field(overview(header, _SIDES[0]))
    return _packed(image, header, is_dark)


def covered_area(size: Size, header: Header, marks: Callable[[], NDArray[np.bool_]]) -> Rect:
    """Returns what a picture of `size` covers: all of level 0, or only the scanned area."""
    known = [Rect(0, 0, *header.size), *filter(None, [header.bounds])]
    areas = [
        it for it in known if abs(size[0] * it.height / it.width - size[1]) <= 2 + size[1] / 50
    ]
    if not areas:
        shapes = ", or of its scanned area, ".join(f"{it.width} x {it.height}" for it in known)
        raise InputError(
            f"it is {size[0]} x {size[1]}, which is not the shape of its slide, {shapes}"
        )
    return _likelier(marks(), size, *areas) if len(areas) > 1 else areas[0]


def _placed(marks: NDArray[np.bool_], size: Size, header: Header) -> Image.Image:
    """Returns a picture that covers the slide. The marks may cover only its scanned area."""
    image = Image.fromarray(marks.astype(np.uint8) * 255)
    if (area := covered_area(size, header, lambda: marks)) == Rect(0, 0, *header.size):
        return image
    canvas = Image.new("L", shrunk(header.size, _LONGEST))
    left, top, right, bottom = _scaled(area, header.size, canvas.size)
    part = image.resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BOX)
    canvas.paste(255, (left, top), part.point(lambda value: 255 * (value > 0)))
    return canvas


def _likelier(marks: NDArray[np.bool_], size: Size, whole: Rect, bounds: Rect) -> Rect:
    """Returns the area that a mask is of, where the slide and its bounds have the same shape."""
    left, top, right, bottom = _scaled(bounds, whole[2:], marks.shape[::-1])
    if marks[max(0, top) : bottom, max(0, left) : right].sum() < marks.sum() / 2:
        return bounds

    def is_level_of(area: Rect) -> bool:
        downsample = 2 ** round(np.log2(area.width / size[0]))
        return bool(abs(area.width / downsample - size[0]) < 1)

    return bounds if is_level_of(bounds) and not is_level_of(whole) else whole


def _scaled(area: Rect, slide: tuple[int, ...], size: tuple[int, ...]) -> list[int]:
    """Returns the left, top, right and bottom of an area of the slide, in a picture of `size`."""
    corners = area.x, area.y, area.x + area.width, area.y + area.height
    return [round(at * size[n % 2] / slide[n % 2]) for n, at in enumerate(corners)]


def _packed(image: Image.Image, header: Header, is_dark: bool) -> Mask:
    fill = BLACK if is_dark else header.background
    return Mask(image.size, zlib.compress(image.tobytes()), fill)


def preview(header: Header, mask: Mask) -> Image.Image:
    """Returns the slide, with the mask's outline, and greyed where it is left out."""
    pixels = overview(header, _PREVIEW)
    size = pixels.shape[1], pixels.shape[0]
    inside = np.asarray(mask.image().resize(size, Image.Resampling.NEAREST)) > 0
    pixels[~inside] = pixels[~inside] // 2 + 64
    pixels[:-1][inside[:-1] != inside[1:]] = _OUTLINE
    pixels[:, :-1][inside[:, :-1] != inside[:, 1:]] = _OUTLINE
    return Image.fromarray(pixels)

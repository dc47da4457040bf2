"""The part of a slide that counts. Outside it the slide is one colour."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from snugfit.errors import InputError
from snugfit.slides.contours import read_mask
from snugfit.slides.formats.pyramid import Colour, Header, Pixels, Size
from snugfit.slides.scaling import overview
from snugfit.slides.tissue import find_tissue, is_dark_field

_FINEST = 8.0  # microns, or pixels if there is no scale: about a nucleus
_SIDES = 64, 2048  # of the overview that tissue is found in
_PREVIEW = 1024
_OUTLINE = 0, 160, 0


class Mask(NamedTuple):
    """Packed, since a cohort holds one for each slide."""

    size: Size
    packed: bytes
    fill: Colour

    def image(self) -> Image.Image:
        return Image.frombytes("L", self.size, zlib.decompress(self.packed))


def tissue_mask(header: Header) -> Mask:
    longest = max(header.size) * (header.mpp[0] if header.mpp else 1) / _FINEST
    pixels = overview(header, int(np.clip(longest, *_SIDES)))
    if not (found := find_tissue(pixels)).any():
        raise InputError(f"{header.path}: no tissue was found. Give it a mask, or use --mask none.")
    return _packed(Image.fromarray(found.astype(np.uint8) * 255), header, pixels)


def own_mask(header: Header, path: Path) -> Mask:
    return _packed(read_mask(path, header.size), header, overview(header, _SIDES[0]))


def _packed(image: Image.Image, header: Header, pixels: Pixels) -> Mask:
    fill = (0, 0, 0) if is_dark_field(pixels) else header.background
    return Mask(image.size, zlib.compress(image.tobytes()), fill)


def preview(header: Header, mask: Mask) -> Image.Image:
    """The slide, with the mask's outline, and greyed where it is left out."""
    pixels = overview(header, _PREVIEW)
    size = pixels.shape[1], pixels.shape[0]
    inside = np.asarray(mask.image().resize(size, Image.Resampling.NEAREST)) > 0
    pixels[~inside] = pixels[~inside] // 2 + 64
    pixels[:-1][inside[:-1] != inside[1:]] = _OUTLINE
    pixels[:, :-1][inside[:, :-1] != inside[:, 1:]] = _OUTLINE
    return Image.fromarray(pixels)

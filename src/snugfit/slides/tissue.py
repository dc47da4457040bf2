"""Finds tissue in an overview, by fixed rules on colour.

A threshold from the picture's own histogram would split a picture with no glass down the middle.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from snugfit.slides.formats.pyramid import Pixels

Flags = NDArray[np.bool_]

_STAINED = 12  # glass is grey: its channels differ by less than this
_GLASS, _DARK = 200, 50  # grey levels
_GLOW = 6  # grey levels above a dark field
_MARGIN, _LEAST_STROKE, _LARGEST_HOLE = 2, 16, 64 * 64  # in pixels of the overview


def is_dark_field(pixels: Pixels) -> bool:
    """As in fluorescence. Some scanners leave black round what they scanned, so look for glass."""
    return bool(np.median(pixels.max(2)) < _DARK and (pixels.min(2) > _GLASS).mean() < 0.02)


def find_tissue(pixels: Pixels) -> Flags:
    brightest = pixels.max(2).astype(np.int16)
    chroma, ink = brightest - pixels.min(2), np.zeros(brightest.shape, bool)
    if is_dark_field(pixels):
        found = ndimage.uniform_filter(brightest, 3) > np.percentile(brightest, 5) + _GLOW
    elif not chroma.any():
        found = brightest < _GLASS
    else:
        inky = _is_ink(*pixels.astype(np.int16).transpose(2, 0, 1))
        ink = _grown(inky & ~_in_small_parts(inky, _LEAST_STROKE), _MARGIN)
        found = (chroma > _STAINED) & ~ink
    found = _grown(~_grown(~found, 1), 1 + _MARGIN)  # dust goes, and the rest gets a margin
    holes = ndimage.binary_fill_holes(found) & ~found
    found |= _in_small_parts(holes, min(_LARGEST_HOLE, found.size // 16))  # fat, and lumens
    return np.asarray(found & ~ink, bool)


def _is_ink(red: NDArray[Any], green: NDArray[Any], blue: NDArray[Any]) -> Flags:
    """Haematoxylin, eosin and DAB all take more green than red, or little of either."""
    is_green = (green > red + 15) & (green > blue - 15)
    is_blue = (blue > red + 75) & (green > red - 10)
    is_red = (red > green + 120) & (abs(green - blue) < 25)  # blood is more purple
    is_black = (np.maximum(red, blue) < 70) & (abs(red - blue) < 25) & (abs(red - green) < 20)
    return is_green | is_blue | is_red | is_black  # type: ignore[no-any-return]


def _grown(flags: Flags, by: int) -> Flags:
    return ndimage.maximum_filter(flags, 2 * by + 1)  # type: ignore[no-any-return]


def _in_small_parts(flags: Flags, limit: int) -> Flags:
    parts, _ = ndimage.label(flags)
    return flags & (np.bincount(parts.ravel()) < limit)[parts]  # type: ignore[no-any-return]

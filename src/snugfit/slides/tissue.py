"""Finds tissue in an overview: what has colour or is darker than the glass, less pen marks.

A threshold from the picture's own histogram would split a picture with no glass down the middle.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from snugfit.slides.formats.pyramid import Pixels

Flags = NDArray[np.bool_]

_STAINED = 12  # glass is grey: its channels differ by less than this
_GLASS, _DARK = 200, 50  # grey levels
_DIMMEST_GLASS, _USUAL_GLASS = 150, 240
_PALE, _TINTED = 10, 5  # grey levels that pale tissue takes from a channel, or from one the more
_MOST_CAST = 40  # grey levels by which the channels of glass may differ, under a warm or cold lamp
_GLOW = 6  # grey levels above a dark field
_NOISE, _FAINT = 4, 0.03  # a marker exceeds its noise so many times, and this share of its range
_GRAIN = 3  # grey levels between a pixel and its surroundings: tissue has more, and ink less
_STROKE = 20  # area over the square of half the width: 4 for a square, and 20 if 5 times as long
_MARGIN, _LEAST_STROKE, _LARGEST_HOLE = 2, 16, 64 * 64  # in pixels of the overview


def is_dark_field(pixels: Pixels) -> bool:
    """Returns whether the background is dark, as in fluorescence. Some scanners leave black round
    what they scanned, so it looks for glass."""
    return bool(np.median(pixels.max(2)) < _DARK and (pixels.min(2) > _GLASS).mean() < 0.02)


def find_tissue(pixels: Pixels, by_colour_alone: bool = False) -> Flags:
    """Returns where the pixels show tissue. With `by_colour_alone`, pale tissue is left out, and so
    is all that has a pen's colour."""
    pixels = pixels if by_colour_alone else _white_balanced(pixels)
    brightest = pixels.max(2).astype(np.int16)
    chroma, ink = brightest - pixels.min(2), np.zeros(brightest.shape, bool)
    if is_dark_field(pixels):
        found = ndimage.uniform_filter(brightest, 3) > np.percentile(brightest, 5) + _GLOW
    else:
        found = chroma > _STAINED if chroma.any() else brightest < _GLASS
        if not by_colour_alone:
            found |= _is_pale_tissue(pixels, chroma)
        if chroma.any():
            ink = _has_ink_colour(*pixels.astype(np.int16).transpose(2, 0, 1))
            ink &= ~_in_small_parts(ink, _LEAST_STROKE)
            ink = _grown(ink if by_colour_alone else _pen_marks(pixels, ink, found), _MARGIN)
        found &= ~ink
    return _tidied(found, ink, joins=not by_colour_alone)


def find_glow(planes: Iterable[NDArray[Any]], full_scale: int | None) -> Flags:
    """Returns where any channel of fluorescence is above its own background and noise."""
    found: Any = False
    for plane in planes:
        smooth = ndimage.uniform_filter(plane, 3)
        floor, peak = np.percentile(smooth, [5, 99.9])
        # Of the dimmest quarter, since tissue may fill the picture, and its grain is no noise.
        noise = 1.5 * np.median(abs(plane - smooth)[smooth <= np.percentile(smooth, 25)])
        margin = max(_NOISE * noise, _FAINT * (peak - floor))
        if full_scale:  # what would show in 8 bits always counts, and rounding never does
            margin = np.clip(margin, 1, _GLOW / 255 * max(255, full_scale))
            floor = min(floor, _DARK / 255 * full_scale)
        found = found | (smooth > floor + margin)
    return _tidied(found, np.zeros_like(found), joins=True)


def _tidied(found: Flags, ink: Flags, joins: bool) -> Flags:
    if joins:  # scattered cells and thin walls join up, so that they are not dust
        found = _shrunk(_grown(found, _MARGIN), _MARGIN) & ~ink
    found = _grown(_shrunk(found, 1), 1 + _MARGIN)  # dust goes, and the rest gets a margin
    holes = ndimage.binary_fill_holes(found) & ~found
    found |= _in_small_parts(holes, min(_LARGEST_HOLE, found.size // 16))  # fat, and lumens
    return np.asarray(found & ~ink, bool)


def _white_balanced(pixels: Pixels) -> Pixels:
    """Removes a colour cast from the glass, if a quarter of the picture is bright and even."""
    darkest = pixels.min(2)
    is_glass = (darkest > _GLASS) & (ndimage.morphological_gradient(darkest, 3) <= 2 * _GRAIN)
    if is_glass.mean() < 0.25:
        return pixels
    red, green, blue = glass = _brightest(pixels[is_glass])
    is_eosin = green < min(red, blue) - _TINTED  # no lamp is pink
    if is_eosin or not _TINTED < np.ptp(glass) <= _MOST_CAST:
        return pixels
    return np.asarray((pixels * (glass.max() / glass)).round().clip(0, 255), np.uint8)


def _is_pale_tissue(pixels: Pixels, chroma: NDArray[Any]) -> Flags:
    absorbed = _glass_colour(pixels, chroma) - pixels.astype(np.float32)
    most = absorbed.max(2)
    tint = np.minimum(most, np.ptp(absorbed, axis=2))
    is_tinted = np.minimum(tint, ndimage.uniform_filter(tint, 3)) > _TINTED  # noise averages out
    return np.asarray((most > _PALE) | is_tinted, bool)


def _glass_colour(pixels: Pixels, chroma: NDArray[Any]) -> NDArray[Any]:
    """Returns the colour of the brightest areas that are grey and even."""
    darkest = pixels.min(2)
    is_white = darkest >= 254  # scanners also fill what they did not scan with white
    has_white = is_white.mean() > 0.05
    # That white may be the glass, so anything darker has to be surer to count as glass.
    leeway, least_share = (_GRAIN, 0.25) if has_white else (_STAINED, 0.05)
    is_grey, is_even = chroma <= leeway, ndimage.morphological_gradient(darkest, 3) <= leeway
    is_glass = is_grey & is_even & (darkest > _DIMMEST_GLASS) & ~is_white
    if is_glass.sum() <= least_share * (~is_white).sum():
        return np.full(3, 255 if has_white else _USUAL_GLASS, np.float32)
    return _brightest(pixels[is_glass])


def _brightest(colours: Pixels) -> NDArray[Any]:
    brightness = colours.sum(1)
    bright = colours[brightness >= np.percentile(brightness, 95) - 3 * _TINTED]
    return np.asarray(np.median(bright, 0), np.float32)


def _has_ink_colour(red: NDArray[Any], green: NDArray[Any], blue: NDArray[Any]) -> Flags:
    """Returns where pixels have a pen's colour. Haematoxylin, eosin and DAB all take more green
    than red, or little of either."""
    is_green = (green > red + 15) & (green > blue - 15)
    is_blue = (blue > red + 75) & (green > red - 10)
    is_red = (red > green + 120) & (abs(green - blue) < 25)  # blood is more purple
    is_black = (np.maximum(red, blue) < 70) & (abs(red - blue) < 25) & (abs(red - green) < 20)
    return is_green | is_blue | is_red | is_black  # type: ignore[no-any-return]


def _pen_marks(pixels: Pixels, inky: Flags, found: Flags) -> Flags:
    """Returns the parts of `inky` that are ink, for trichrome and other stains have its colours.

    Ink is even, and is a stroke, a dot on the glass, or black.
    """
    parts, count = ndimage.label(inky)
    if not count:
        return inky
    numbers, areas = np.arange(1, count + 1), np.bincount(parts.ravel())[1:]
    depth = ndimage.distance_transform_cdt(np.pad(inky, 1))[1:-1, 1:-1]

    def mean(values: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
        sums = np.bincount(labels.ravel(), values.ravel(), count + 1)
        return (sums / np.bincount(labels.ravel(), minlength=count + 1).clip(1))[1:]  # type: ignore[no-any-return]

    grey = pixels.mean(2, dtype=np.float32)
    is_grainy = abs(grey - ndimage.uniform_filter(grey, 3)) > _GRAIN
    interior = depth > _MARGIN + 1  # nearer to an edge, resampling rings
    is_wide = mean(interior, parts) * areas >= _LEAST_STROKE
    is_even = ~is_wide | (mean(is_grainy, parts * interior) < 1 / 3)
    is_stroke = areas > _STROKE * ndimage.maximum(depth[inky], parts[inky], numbers) ** 2
    near = _grown(inky, _MARGIN)
    around, tissue = ndimage.maximum_filter(parts, 4 * _MARGIN + 1) * ~near, found & ~near
    is_on_glass = mean(found, around) < 0.5
    is_dot = is_on_glass & (areas < 0.1 * tissue.sum())
    is_black = is_on_glass & (mean(pixels.max(2), parts) < 70)
    is_unscanned = mean(grey < 8, parts) > 0.5
    # The grain of a line of a few pixels cannot be seen, and in tissue it is a fibre.
    is_stroke &= is_on_glass | is_wide
    is_ink = is_even & (is_stroke | is_dot | is_black | is_unscanned)
    return np.append(False, is_ink)[parts]  # type: ignore[no-any-return]


def _grown(flags: Flags, by: int) -> Flags:
    return ndimage.maximum_filter(flags, 2 * by + 1)  # type: ignore[no-any-return]


def _shrunk(flags: Flags, by: int) -> Flags:
    return ~_grown(~flags, by)


def _in_small_parts(flags: Flags, limit: int) -> Flags:
    parts, _ = ndimage.label(flags)
    return flags & (np.bincount(parts.ravel()) < limit)[parts]  # type: ignore[no-any-return]

"""OME-TIFF and plain TIFF, through tifffile."""

import warnings
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from snugfit.errors import InputError
from snugfit.slides.formats import fluorescence, samples
from snugfit.slides.formats.pyramid import (
    BLACK,
    Choice,
    Header,
    Level,
    Pixels,
    Rect,
    check_size,
    over,
)
from snugfit.slides.formats.scenes import pyramid_of
from snugfit.slides.formats.tiff_image import TiffImage, check_extents, images_in

_GREY = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE
_UNNAMED_AXES = "other", "sequence"  # of planes that may be channels, slices or times
_ALPHAS = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}


def is_tiff(start: bytes) -> bool:
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def check_header(path: Path) -> None:
    with tifffile.TiffFile(path) as file:
        check_first_page(file)


def check_first_page(file: tifffile.TiffFile) -> None:
    if not file.pages:
        raise InputError("it is truncated: the index of its pixels is missing")
    check_size((file.pages.first.imagewidth, file.pages.first.imagelength))


def check_complete(path: Path) -> None:
    with tifffile.TiffFile(path) as file:
        check_extents([page for page in file.pages if page], file.filehandle.size)


def has_alpha(image: TiffImage) -> bool:
    """Returns whether the file calls its last channel opacity."""
    colours = 1 if image.key.photometric in _GREY else 3
    return image.channels == colours + 1 and bool(_ALPHAS & set(image.key.extrasamples))


class Tiff:
    def __init__(self, path: Path) -> None:
        self._path, file = path, tifffile.TiffFile(path)
        weakref.finalize(self, file.close)
        check_first_page(file)
        self._images = images_in(file)

    def describe(self, scene: int | None, bits: int | None, choice: Choice) -> Header:
        sizes = pyramid_of(self._images, scene)
        base, *_ = images = [self._images[index] for index in sizes]
        _check_kind(base, choice)
        for image in images:
            image.check()
        levels = tuple(Level(size, self._images[index].cell) for index, size in sizes.items())
        kind, stored = "ome-tiff" if base.ome else "tiff", base.key.bitspersample
        header = Header(self._path, kind, levels, base.scale, sources=(*sizes,), bits=stored)
        if base.key.photometric == PHOTOMETRIC.PALETTE:
            return header
        sample = cache(partial(samples.sampled, levels[0], base.read, base.channels))
        if choice or _has_separate_channels(base, sample):
            names = fluorescence.checked_names(base.listed_channels, base.channels)
            depth = bits, _stated_bits(base)
            header = fluorescence.described(header, base.key.dtype, names, choice, *depth, sample)
        elif not _is_unsigned(base):
            raise InputError(f"its colours are {base.key.dtype}; export 8 or 16 unsigned bits")
        elif stored > 8:
            colours, stated = sample()[:, : _colours(base)], _stated_bits(base)
            bits = None if stated else bits and min(bits, stored)
            depth_of = partial(samples.depth_of, self._path, colours, stored, stated)
            header = header._replace(bits=bits or depth_of())
        if header.channels and not (choice or base.ome) and base.key.samplesperpixel > 1:
            warnings.warn(
                f"{self._path} does not say what its {base.channels} channels are, and they are "
                f"read as fluorescence. Confirm that with `all` for {fluorescence.OPTION}.",
                stacklevel=1,
            )
        if (
            base.is_sparse
            and base.key.photometric != PHOTOMETRIC.MINISWHITE
            and not header.channels
        ):
            colours = sample()[:, : _colours(base)]
            if colours.any() and samples.is_dark(colours, header.bits):
                return header._replace(background=BLACK)
        return header

    def decode(self, header: Header, level: int, cell: Rect) -> Pixels:
        image = self._images[header.sources[level]]
        if header.channels:
            return fluorescence.as_pixels(image.read(cell, 0, header.channels), header)
        key = image.key
        is_inverted = key.photometric == PHOTOMETRIC.MINISWHITE
        blank = 0 if is_inverted or header.background == BLACK else 2**header.bits - 1
        values = image.read(cell, blank)
        if key.photometric == PHOTOMETRIC.PALETTE:
            colours: Any = key.colormap
            return (colours.T[values[..., 0]] >> 8 * (colours.max() > 255)).astype(np.uint8)  # type: ignore[no-any-return]
        pixels = samples.to_8_bits(values[..., : _colours(image)], header.bits)
        pixels = np.broadcast_to(255 - pixels if is_inverted else pixels, (*pixels.shape[:2], 3))
        if not has_alpha(image):
            return pixels
        alpha = samples.to_opacity(values[..., -1], header.bits, key.bitspersample)
        return over(header.background, pixels, alpha, EXTRASAMPLE.ASSOCALPHA in key.extrasamples)

    def verify(self, header: Header) -> None:
        """Does nothing, since describing the file has verified it."""


def _colours(image: TiffImage) -> int:
    return 1 if image.channels < 3 else 3


def _stated_bits(image: TiffImage) -> int | None:
    """Returns the depth that the file states, if that is less than it stores."""
    largest = int(np.max(image.key.tags.valueof("MaxSampleValue", 0)))
    is_full_scale = samples.is_full_scale(largest)  # or else it is a statistic
    stated = int(image.ome.get("SignificantBits", 0)), largest.bit_length() * is_full_scale
    return next((bits for bits in stated if 0 < bits < image.key.bitspersample), None)


def _is_unsigned(image: TiffImage) -> bool:
    return bool(image.key.dtype.kind in "ub" and image.key.bitspersample <= 16)


def _has_separate_channels(image: TiffImage, sample: Callable[[], NDArray[Any]]) -> bool:
    """Returns whether it is anything but one RGB or inverted picture, with or without opacity."""
    key = image.key
    if has_alpha(image):
        return not (_is_unsigned(image) and samples.is_opacity(sample()))
    if key.photometric == PHOTOMETRIC.RGB and image.channels == key.samplesperpixel == 4:
        fourth = sample()[:, 3]  # the filler of RGBX is black or white
        return bool(np.ptp(fourth) or 0 < fourth[0] < 2**key.bitspersample - 1)
    return key.photometric == PHOTOMETRIC.MINISBLACK or image.channels not in (1, 3)


def _check_kind(image: TiffImage, choice: Choice) -> None:
    key = image.key
    for axis, size in image.axes.items():
        is_unnamed = axis in _UNNAMED_AXES
        if size == 1 or axis in ("channel", "sample", "height", "width") or (choice and is_unnamed):
            continue
        hint = f", or if they are channels, give `all` for {fluorescence.OPTION}" * is_unnamed
        raise InputError(f"it has {size} planes along {axis!r}; export one{hint}")
    is_decoded_to_rgb = key.photometric == PHOTOMETRIC.YCBCR and key.compression in (6, 7)
    if not (key.photometric in (*_GREY, PHOTOMETRIC.RGB) or is_decoded_to_rgb):
        raise InputError(f"its colours are {PHOTOMETRIC(key.photometric).name}; export RGB")
    if key.dtype is None:
        raise InputError(f"its pixels have {key.bitspersample} bits of a type that is not known")
    if key.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE):
        fluorescence.check_no_choice(choice)
        if image.channels not in (1, 3) and not has_alpha(image):
            name = PHOTOMETRIC(key.photometric).name
            raise InputError(f"its {image.channels} channels are {name}; export MINISBLACK")

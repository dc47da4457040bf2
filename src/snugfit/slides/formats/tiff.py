"""OME-TIFF and plain TIFF, through tifffile."""

import weakref
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import (
    WHITE,
    Header,
    Level,
    Pixels,
    Rect,
    Scale,
    Size,
    cell_of,
    check_piece,
    check_size,
    over,
    scale_of_resolution,
)

_MICRONS = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1.0, "um": 1.0, "nm": 1e-3}
_MICRONS |= dict.fromkeys(["\N{GREEK SMALL LETTER MU}m", "\\u00B5m", "micron", "microns"], 1.0)
_UNITS: dict[int, float] = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3}
_GREY = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE


def is_tiff(start: bytes) -> bool:
    return start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def check_header(path: Path) -> None:
    with tifffile.TiffFile(path) as file:
        _check_first_page(file)


def _check_first_page(file: tifffile.TiffFile) -> None:
    if not file.pages:
        raise InputError("it is truncated: the index of its pixels is missing")
    check_size((file.pages.first.imagewidth, file.pages.first.imagelength))


def check_complete(path: Path) -> None:
    with tifffile.TiffFile(path) as file:
        _check_extents([page for page in file.pages if page], file.filehandle.size)


def _check_extents(pages: list[Any], length: int) -> None:
    for page in pages:
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0)
        if end > length or len(page.dataoffsets) < prod(page.keyframe.chunked):
            raise InputError(f"it is truncated: its {length:,} bytes lack some of its pixels")


class Tiff:
    def __init__(self, path: Path) -> None:
        self._file = file = tifffile.TiffFile(path)
        weakref.finalize(self, file.close)
        _check_first_page(file)
        # Labels and overviews are series too.
        series = max(file.series, key=lambda s: s.keyframe.imagewidth * s.keyframe.imagelength)
        self._levels: list[list[Any]] = [list(level.pages) for level in series.levels]
        self._key = key = series.keyframe
        self._check_kind(series)
        levels = []
        for level in series.levels:
            check_size(size := (level.keyframe.imagewidth, level.keyframe.imagelength))
            check_piece(piece := _piece(level.keyframe))
            levels.append(Level(size, cell_of(piece)))
        for pages in self._levels:
            _check_extents(pages, file.filehandle.size)
        file.filehandle.set_lock(True)
        ome = self._ome_pixels(file.series.index(series))
        self._bits = min(key.bitspersample, int(ome.get("SignificantBits", 0)) or 64)
        kind = "ome-tiff" if ome else "tiff"
        self.header = Header(path, kind, tuple(levels), self._scale(ome))

    def _check_kind(self, series: Any) -> None:
        key = self._key
        if any(page is None or page.parent is not self._file for page in self._levels[0]):
            raise InputError("some of its planes are missing, or are in other files")
        for axis, size in series.sizes.items():
            is_colour = axis in ("channel", "sample") and size <= 4
            if not (size == 1 or is_colour or axis in ("height", "width")):
                raise InputError(f"it has {size} planes along {axis!r}; export one grey or RGB one")
        channels = len(self._levels[0]) * key.samplesperpixel
        self._has_alpha = channels in (2, 4) and key.samplesperpixel > 1
        if channels - self._has_alpha not in (1, 3):
            raise InputError(f"it has {channels} channels; export one grey or RGB image")
        is_decoded_to_rgb = key.photometric == PHOTOMETRIC.YCBCR and key.compression in (6, 7)
        if not (key.photometric in (*_GREY, PHOTOMETRIC.RGB) or is_decoded_to_rgb):
            raise InputError(f"its colours are {PHOTOMETRIC(key.photometric).name}; export RGB")
        if key.dtype is None or key.dtype.kind not in "ub" or key.bitspersample > 16:
            raise InputError(f"its pixels are {key.dtype}; export 8 or 16 unsigned bits")

    def _ome_pixels(self, number: int) -> dict[str, Any]:
        if not self._file.is_ome:
            return {}
        images = tifffile.xml2dict(self._file.ome_metadata or "")["OME"].get("Image", {})
        image = images[number] if isinstance(images, list) else images
        return image.get("Pixels", {})  # type: ignore[no-any-return]

    def _scale(self, ome: dict[str, Any]) -> Scale | None:
        across, down = (
            float(ome.get(name, 0)) * _MICRONS.get(ome.get(f"{name}Unit", "µm"), 0)
            for name in ("PhysicalSizeX", "PhysicalSizeY")
        )
        if across > 0:
            return across, down or across
        resolution = self._key.resolution
        if unit := _MICRONS.get((self._file.imagej_metadata or {}).get("unit", "")):
            return (unit / resolution[0], unit / resolution[1]) if all(resolution) else None
        return scale_of_resolution(*resolution, _UNITS.get(self._key.resolutionunit, 0))

    def decode(self, level: int, cell: Rect) -> Pixels:
        planes = [plane for page in self._levels[level] for plane in self._planes(page, cell)]
        samples, key = np.concatenate(planes, axis=2), self._key
        if key.photometric == PHOTOMETRIC.PALETTE:
            colours: Any = key.colormap
            return (colours.T[samples[..., 0]] >> 8 * (colours.max() > 255)).astype(np.uint8)  # type: ignore[no-any-return]
        if self._bits != 8 or samples.dtype != np.uint8:
            samples = np.rint(samples * np.float32(255 / (2**self._bits - 1))).clip(0, 255)
            samples = samples.astype(np.uint8)
        pixels = samples[..., :-1] if self._has_alpha else samples
        pixels = 255 - pixels if key.photometric == PHOTOMETRIC.MINISWHITE else pixels
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
        if not self._has_alpha or EXTRASAMPLE.UNSPECIFIED in key.extrasamples:
            return pixels
        return over(WHITE, pixels, samples[..., -1], EXTRASAMPLE.ASSOCALPHA in key.extrasamples)

    def verify(self) -> None:
        """Opening it has done that."""

    def _planes(self, page: Any, cell: Rect) -> NDArray[Any]:
        """Planes x height x width x samples."""
        key = page.keyframe
        planes, _, height, width, samples = key.shaped
        if _is_raw(key):
            dtype, row = key.dtype.newbyteorder(self._file.byteorder), width * samples
            starts = (
                page.dataoffsets[0] + (plane * height + cell.y) * row * dtype.itemsize
                for plane in range(planes)
            )
            data = b"".join(self._read(at, cell.height * row * dtype.itemsize) for at in starts)
            return np.frombuffer(data, dtype).reshape(planes, cell.height, width, samples)
        across, down = _piece(key)
        columns, rows = -(-width // across), -(-height // down)
        blank = 2**key.bitspersample - 1  # a tile that was left out is glass
        found = np.full((planes, cell.height, cell.width, samples), blank, key.dtype)
        corners = range(planes), range(0, cell.height, down), range(0, cell.width, across)
        for plane, y, x in product(*corners):
            index = (plane * rows + (cell.y + y) // down) * columns + (cell.x + x) // across
            if page.databytecounts[index]:
                data = self._read(page.dataoffsets[index], page.databytecounts[index])
                tables = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
                piece = key.decode(data, index, **tables)[0][0]
                there = found[plane, y : y + down, x : x + across]
                there[...] = piece[: there.shape[0], : there.shape[1]]
        return found

    def _read(self, offset: int, nbytes: int) -> bytes:
        handle = self._file.filehandle
        with handle.lock:
            handle.seek(offset)
            return handle.read(nbytes)


def _is_raw(key: Any) -> bool:
    """Its rows lie in the file as they would in memory, so each can be read by itself."""
    return bool(key.is_final and not key.is_tiled)


def _piece(key: Any) -> Size:
    if key.is_tiled:
        return key.tilewidth, key.tilelength
    return key.imagewidth, 1 if _is_raw(key) else min(key.rowsperstrip, key.imagelength)

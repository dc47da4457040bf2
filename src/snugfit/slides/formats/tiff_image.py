"""One image of a TIFF file, with its samples as they are stored."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import RESUNIT

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import (
    Rect,
    Scale,
    Size,
    cell_of,
    check_piece,
    check_size,
    scale_of_resolution,
)

_MICRONS = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1.0, "um": 1.0, "nm": 1e-3}
_MICRONS |= dict.fromkeys(["\N{GREEK SMALL LETTER MU}m", "\\u00B5m", "micron", "microns"], 1.0)
_UNITS: dict[int, float] = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3}
_UNITS[RESUNIT.MICROMETER] = 1.0
_PRINT_DPI = 72, 96, 150, 300  # converters copy these into OME's scale


def images_in(file: tifffile.TiffFile) -> list["TiffImage"]:
    """Lists every level of every series."""
    described = ome_pixels(file.ome_metadata or "") if file.is_ome else []
    images = []
    for number, series in enumerate(file.series):
        ome = described[number] if number < len(described) else {}
        images += [TiffImage(file, level, number, ome) for level in series.levels]
    file.filehandle.set_lock(True)
    return images


def ome_pixels(xml: str) -> list[dict[str, Any]]:
    """Returns the `Pixels` element of each image in OME-XML."""
    images = _as_list(tifffile.xml2dict(xml)["OME"].get("Image", {}))
    return [image.get("Pixels", {}) for image in images]


def is_print_size(microns: float) -> bool:
    return round(_UNITS[RESUNIT.INCH] / microns, 1) in _PRINT_DPI


def _as_list(elements: Any) -> list[Any]:
    return elements if isinstance(elements, list) else [elements]


def check_extents(pages: list[Any], length: int) -> None:
    for page in pages:
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)), default=0)
        if end > length or len(page.dataoffsets) < prod(page.keyframe.chunked):
            raise InputError(f"it is truncated: its {length:,} bytes lack some of its pixels")


class TiffImage:
    def __init__(self, file: Any, level: Any, series: int, ome: dict[str, Any]) -> None:
        self._file, self.series, self.ome = file, series, ome
        self.name: str = level.name or ""
        self.axes: dict[str, int] = level.sizes
        self.pages: list[Any] = list(level.pages)
        self.key = level.keyframe
        self.size: Size = self.key.imagewidth, self.key.imagelength
        self.channels: int = len(self.pages) * self.key.samplesperpixel

    @property
    def is_here(self) -> bool:
        """Whether any of its planes is in this file, and not in another of an OME set."""
        return any(page is not None and page.parent is self._file for page in self.pages)

    @property
    def piece(self) -> Size:
        """The size of what is decoded at once."""
        key = self.key
        if key.is_tiled:
            return key.tilewidth, key.tilelength
        return key.imagewidth, 1 if self._is_raw else min(key.rowsperstrip, key.imagelength)

    @property
    def cell(self) -> Size:
        return cell_of(self.piece)

    @property
    def is_sparse(self) -> bool:
        return not all(all(page.databytecounts) for page in self.pages)

    @property
    def scale(self) -> Scale | None:
        across, down = (
            float(self.ome.get(name, 0)) * _MICRONS.get(self.ome.get(f"{name}Unit", "µm"), 0)
            for name in ("PhysicalSizeX", "PhysicalSizeY")
        )
        if across > 0 and not is_print_size(across):
            return across, down or across
        resolution: tuple[float, float] = self.key.resolution
        if unit := _MICRONS.get((self._file.imagej_metadata or {}).get("unit", "")):
            return (unit / resolution[0], unit / resolution[1]) if all(resolution) else None
        return scale_of_resolution(*resolution, _UNITS.get(self.key.resolutionunit, 0))

    @property
    def listed_channels(self) -> list[Any]:
        """The names in the file's list of channels, if it has one."""
        if self.ome:
            listed = [channel or {} for channel in _as_list(self.ome.get("Channel", []))]
            is_for_pages = len(listed) == len(self.pages) != self.channels
            return [] if is_for_pages else [channel.get("Name") for channel in listed]
        labels = _as_list((self._file.imagej_metadata or {}).get("Labels", []))
        return labels if "channel" in self.axes and len(labels) == self.channels else []

    def check(self) -> None:
        """Raises unless all of it can be read."""
        if any(page is None or page.parent is not self._file for page in self.pages):
            raise InputError("some of its planes are missing, or are in other files")
        check_size(self.size)
        check_piece(self.piece)
        check_extents(self.pages, self._file.filehandle.size)

    def read(self, rect: Rect, blank: int = 0, channels: Sequence[int] = ()) -> NDArray[Any]:
        """Returns height x width x channels, with `blank` for tiles that were left out. Only the
        pages that hold `channels` are decoded; by default, all."""
        each = self.key.samplesperpixel
        numbers = sorted({channel // each for channel in channels or range(self.channels)})
        pages = (self._planes(self.pages[number], rect, blank) for number in numbers)
        values = np.concatenate([plane for planes in pages for plane in planes], axis=2)
        order = [numbers.index(channel // each) * each + channel % each for channel in channels]
        return values if order in ([], [*range(values.shape[2])]) else values[..., order]

    @property
    def _is_raw(self) -> bool:
        """Whether its rows lie in the file as in memory, so that each can be read by itself."""
        return bool(self.key.is_final and not self.key.is_tiled)

    def _planes(self, page: Any, rect: Rect, blank: int) -> NDArray[Any]:
        """Returns planes x height x width x samples."""
        key = page.keyframe
        planes, _, height, width, samples = key.shaped
        if self._is_raw:
            dtype, row = key.dtype.newbyteorder(self._file.byteorder), width * samples
            starts = (
                page.dataoffsets[0] + (plane * height + rect.y) * row * dtype.itemsize
                for plane in range(planes)
            )
            data = b"".join(self._bytes(at, rect.height * row * dtype.itemsize) for at in starts)
            whole_rows = np.frombuffer(data, dtype).reshape(planes, rect.height, width, samples)
            return whole_rows[:, :, rect.x : rect.x + rect.width]
        across, down = self.piece
        columns, rows = -(-width // across), -(-height // down)
        found = np.full((planes, rect.height, rect.width, samples), blank, key.dtype)
        tops = range(-(rect.y % down), rect.height, down)
        lefts = range(-(rect.x % across), rect.width, across)
        for plane, y, x in product(range(planes), tops, lefts):
            index = (plane * rows + (rect.y + y) // down) * columns + (rect.x + x) // across
            if page.databytecounts[index]:
                data = self._bytes(page.dataoffsets[index], page.databytecounts[index])
                tables = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
                piece = key.decode(data, index, **tables)[0][0][max(0, -y) :, max(0, -x) :]
                there = found[plane, max(0, y) : y + down, max(0, x) : x + across]
                there[...] = piece[: there.shape[0], : there.shape[1]]
        return found

    def _bytes(self, offset: int, nbytes: int) -> bytes:
        handle = self._file.filehandle
        with handle.lock:
            handle.seek(offset)
            return handle.read(nbytes)  # type: ignore[no-any-return]

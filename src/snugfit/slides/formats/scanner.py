"""Scanners' own formats, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide
from PIL import ImageColor

from snugfit.slides.formats import tiff
from snugfit.slides.formats.fluorescence import check_no_choice
from snugfit.slides.formats.levels import unpadded
from snugfit.slides.formats.pyramid import (
    CELL,
    COARSEST,
    Choice,
    Colour,
    Header,
    Level,
    Pixels,
    Rect,
    Scale,
    Size,
    cell_of,
    check_size,
    over,
)
from snugfit.slides.formats.scenes import check_only_scene
from snugfit.units import MiB

_CACHE = 2 * MiB  # its default is 32, but cells follow the file's tiles and are cached already
_WIDEST_TILE = 4096


class Scan:
    def __init__(self, path: Path) -> None:
        self._path, self._slide = path, openslide.OpenSlide(path)
        check_size(self._slide.dimensions)
        self._slide.set_cache(openslide.OpenSlideCache(_CACHE))

    def describe(self, scene: int | None, bits: int | None, choice: Choice) -> Header:
        check_only_scene(scene)  # OpenSlide puts all scenes on one canvas
        check_no_choice(choice)
        properties = self._slide.properties
        colour = properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        background: Colour = ImageColor.getrgb(f"#{colour}")[:3]
        vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        sizes: list[Size | None] = list(self._slide.level_dimensions)
        if vendor == "aperio":  # converters write it, and OpenSlide trusts the sizes of its levels
            stored = [(size, self._tile(n)) for n, size in enumerate(self._slide.level_dimensions)]
            sizes[1:] = unpadded(self._slide.dimensions, stored[1:])
        levels = {n: Level(size, cell_of(self._tile(n))) for n, size in enumerate(sizes) if size}
        header = Header(self._path, vendor, (*levels.values(),), self._scale(), background, _CACHE)
        return header._replace(sources=(*levels,), bounds=self._bounds())

    def _tile(self, level: int) -> Size:
        names = (f"openslide.level[{level}].tile-{side}" for side in ("width", "height"))
        width, height = (int(self._slide.properties.get(name, CELL)) for name in names)
        is_usual = 0 < min(width, height) <= max(width, height) <= _WIDEST_TILE
        return (width, height) if is_usual else (CELL, CELL)

    def _scale(self) -> Scale | None:
        """Returns the microns per pixel, if they are plausible. For some formats, OpenSlide passes
        on a TIFF's print size."""
        across, down = (float(self._slide.properties.get(f"openslide.mpp-{a}", 0)) for a in "xy")
        return (across, down or across) if 0 < across < 8 * COARSEST else None

    def _bounds(self) -> Rect | None:
        whole = Rect(0, 0, *self._slide.dimensions)
        found = (
            int(self._slide.properties.get(f"openslide.bounds-{name}", default))
            for name, default in whole._asdict().items()
        )
        return None if (bounds := Rect(*found)) == whole else bounds

    def decode(self, header: Header, level: int, cell: Rect) -> Pixels:
        source = header.sources[level]
        step = self._slide.level_downsamples[source]
        corner = round(cell.x * step), round(cell.y * step)
        rgba = np.asarray(self._slide.read_region(corner, source, (cell.width, cell.height)))
        return over(header.background, rgba[..., :3], rgba[..., 3])

    def verify(self, header: Header) -> None:
        # Hamamatsu's offsets wrap at 4 GiB, and some scanners' files are not TIFF at all.
        if header.format in ("aperio", "leica", "philips", "ventana"):
            tiff.check_complete(header.path)
        for number, level in enumerate(header.levels):
            self.decode(header, number, Rect(level.size[0] - 1, level.size[1] - 1, 1, 1))

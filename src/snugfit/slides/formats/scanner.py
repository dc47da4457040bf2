"""Scanners' own formats, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide
from PIL import ImageColor

from snugfit.slides.formats import tiff
from snugfit.slides.formats.pyramid import (
    CELL,
    Colour,
    Header,
    Level,
    Pixels,
    Rect,
    Scale,
    cell_of,
    check_size,
    over,
)
from snugfit.units import MiB

_CACHE = 2 * MiB  # its default is 32, but cells follow the file's tiles and are cached already
_WIDEST_TILE = 4096


class Scan:
    def __init__(self, path: Path) -> None:
        self._slide = slide = openslide.OpenSlide(path)
        check_size(slide.dimensions)
        slide.set_cache(openslide.OpenSlideCache(_CACHE))
        properties = slide.properties
        colour = properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "ffffff")
        background: Colour = ImageColor.getrgb(f"#{colour}")[:3]
        levels = tuple(map(self._level, range(slide.level_count)))
        vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        self.header = Header(path, vendor, levels, self._scale(), background, _CACHE)

    def _level(self, level: int) -> Level:
        names = (f"openslide.level[{level}].tile-{side}" for side in ("width", "height"))
        width, height = (int(self._slide.properties.get(name, CELL)) for name in names)
        is_usual = 0 < min(width, height) <= max(width, height) <= _WIDEST_TILE
        cell = cell_of((width, height)) if is_usual else (CELL, CELL)
        return Level(self._slide.level_dimensions[level], cell)

    def _scale(self) -> Scale | None:
        across, down = (float(self._slide.properties.get(f"openslide.mpp-{a}", 0)) for a in "xy")
        return (across, down or across) if across > 0 else None

    def decode(self, level: int, cell: Rect) -> Pixels:
        step = self._slide.level_downsamples[level]
        corner = round(cell.x * step), round(cell.y * step)
        rgba = np.asarray(self._slide.read_region(corner, level, (cell.width, cell.height)))
        return over(self.header.background, rgba[..., :3], rgba[..., 3])

    def verify(self) -> None:
        # Hamamatsu's offsets wrap at 4 GiB, and some scanners' files are not TIFF at all.
        if self.header.format in ("aperio", "leica", "philips", "ventana"):
            tiff.check_complete(self.header.path)
        for number, level in enumerate(self.header.levels):
            self.decode(number, Rect(level.size[0] - 1, level.size[1] - 1, 1, 1))

"""What every format offers: levels of colour or fluorescence pixels, and perhaps a scale."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from snugfit.errors import InputError

Pixels = NDArray[Any]  # height x width x channels: 8-bit RGB, or fluorescence at its own depth
Choice = tuple[str | int, ...]  # of channels, by name or by number from 1
Colour = tuple[int, int, int]
Size = tuple[int, int]  # width and height
Scale = tuple[float, float]  # microns per pixel, across and down

RGB = np.dtype((np.uint8, (3,)))  # the type of one pixel
WHITE: Colour = (255, 255, 255)
BLACK: Colour = (0, 0, 0)
LONGEST_SIDE = 500_000  # pixels: 12 cm at 40x, which is longer than a glass slide
MOST_AT_ONCE = 2**28  # pixels that a format may have to decode in one piece
CELL = 256
COARSEST = 10.0  # microns per pixel, or 2,540 dpi. Anything coarser is meant for a printer.


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Level(NamedTuple):
    size: Size
    cell: Size  # a grid of these decodes nothing twice


class Header(NamedTuple):
    path: Path
    format: str
    levels: tuple[Level, ...]
    mpp: Scale | None
    background: Colour = WHITE
    held: int = 0  # bytes that the decoder keeps
    sources: tuple[int, ...] = (0,)  # for each level, the file's own number of that image
    bits: int = 8  # that the file's values use
    bounds: Rect | None = None  # the scanned area, if it is not all of level 0
    stated_mpp: float | None = None  # what the file says, also where `mpp` corrects it
    channels: tuple[int, ...] = ()  # of fluorescence: the indices of those that are read
    names: tuple[str, ...] = ()  # of fluorescence: for each channel of the file, its name or ""
    dtype: str = "uint8"  # of decoded pixels

    @property
    def size(self) -> Size:
        return self.levels[0].size

    @property
    def labels(self) -> tuple[str, ...]:
        """The name, or else the number, of each fluorescence channel that is read."""
        return tuple(self.names[index] or str(index + 1) for index in self.channels)

    @property
    def planes(self) -> int:
        return len(self.channels) or 3

    @property
    def pixel(self) -> np.dtype[Any]:
        """The type of one decoded pixel, with all of its channels."""
        return np.dtype((self.dtype, (self.planes,)))

    @property
    def full_scale(self) -> int:
        """The decoded value that is read as 1."""
        if self.dtype == "float32":
            return 1
        return (1 << self.bits) - 1 if self.channels else 255


class Pyramid(Protocol):
    """An open file."""

    def describe(self, scene: int | None, bits: int | None, choice: Choice) -> Header:
        """Returns the header of a scene. `bits` is for a deep file that states no depth."""

    def decode(self, header: Header, level: int, cell: Rect) -> Pixels:
        """Decodes one of a level's cells. Several threads may call it at once."""

    def verify(self, header: Header) -> None:
        """Raises if the file is cut short, as far as that is quick to see."""


def check_size(size: Size, what: str = "its header claims") -> None:
    if not (min(size) > 0 and max(size) <= LONGEST_SIDE):
        raise InputError(
            f"{what} {size[0]:,} x {size[1]:,} pixels; a side may have 1 to {LONGEST_SIDE:,}"
        )


def check_piece(size: Size) -> None:
    if size[0] * size[1] > MOST_AT_ONCE:
        raise InputError(
            f"it claims {size[0]:,} x {size[1]:,} pixels in one piece, and the limit for that is "
            f"{MOST_AT_ONCE:,}. Save it as a tiled TIFF."
        )


def shrunk(size: Size, longest: int) -> Size:
    """Returns a size of the same shape with at most `longest` pixels on a side."""
    shrink = min(1, longest / max(size))
    return max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))


def cell_of(tile: Size) -> Size:
    """Returns the size of a cell: whole tiles, and enough of them to be worth a call."""
    width = tile[0] * -(-CELL // tile[0])
    return width, tile[1] * max(1, CELL * CELL // (width * tile[1]))


def scale_of_resolution(across: float, down: float, microns_per_unit: float) -> Scale | None:
    """Formats for pictures have one field for both a scale and a print size."""
    if not (across > 0 and down > 0):
        return None
    scale = microns_per_unit / across, microns_per_unit / down
    return scale if 0 < max(scale) < COARSEST else None


def over(background: Colour, pixels: Pixels, alpha: Pixels, premultiplied: bool = False) -> Pixels:
    if alpha.min() == 255:
        return pixels
    opacity, behind = alpha[..., None] / np.float32(255), np.array(background, np.float32)
    blend = pixels * (1 if premultiplied else opacity) + behind * (1 - opacity)
    return np.rint(blend.clip(0, 255)).astype(np.uint8)  # type: ignore[no-any-return]

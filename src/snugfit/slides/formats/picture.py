"""PNG and JPEG. They can only be decoded whole."""

import threading
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from snugfit.errors import InputError
from snugfit.slides.formats import samples
from snugfit.slides.formats.fluorescence import check_no_choice
from snugfit.slides.formats.pyramid import (
    CELL,
    WHITE,
    Choice,
    Header,
    Level,
    Pixels,
    Rect,
    check_piece,
    check_size,
    over,
    scale_of_resolution,
)
from snugfit.slides.formats.scenes import check_only_scene

# `Image.open` has a lower limit on the size than ours, and it can only be changed for all users.
_READERS = {b"\x89PN": PngImagePlugin.PngImageFile, b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile}
_BYTES_PER_PIXEL = 4
_INCH = 25_400  # microns
_DEPTH_OF_A_PNG = slice(24, 25)  # in its first chunk


def is_picture(start: bytes) -> bool:
    return start[:3] in _READERS


class Picture:
    def __init__(self, path: Path, start: bytes) -> None:
        self._path, self._reader, self._lock = path, _READERS[start[:3]], threading.Lock()
        self._whole: Any = None
        with self._reader(path) as image:
            check_size(size := image.size)
            check_piece(size)
            if (frames := getattr(image, "n_frames", 1)) > 1:
                raise InputError(f"it has {frames} frames; export one")
            scale = scale_of_resolution(*map(float, image.info.get("dpi", (0, 0))), _INCH)  # type: ignore[call-arg]
            # A PNG would be decoded to look for its EXIF, and cameras write JPEG.
            exif = image.getexif() if image.format == "JPEG" else {}
        self._turn = exif.get(ExifTags.Base.Orientation, 1)
        if self._turn in (5, 6, 7, 8):
            size, scale = size[::-1], scale and scale[::-1]
        self.format, self.level, self._scale = str(image.format), Level(size, (CELL, CELL)), scale
        # Pillow would keep only the high byte of each colour.
        self.is_deep = self.format == "PNG" and start[_DEPTH_OF_A_PNG] == b"\x10"

    def describe(self, scene: int | None, bits: int | None, choice: Choice) -> Header:
        check_only_scene(scene)
        check_no_choice(choice)
        width, height = self.level.size
        held = width * height * _BYTES_PER_PIXEL * (2 if self._turn != 1 or self.is_deep else 1)
        if self.is_deep and not bits:
            values = samples.sampled(self.level, self._deep_values)
            bits = samples.depth_of(self._path, _colours(values), 16, None)
        depth = bits if bits and self.is_deep else 8
        kind = self.format.lower()
        return Header(self._path, kind, (self.level,), self._scale, WHITE, held, bits=depth)

    def decode(self, header: Header, level: int, cell: Rect) -> Pixels:
        if not self.is_deep:
            rgba = np.asarray(self._part(cell).convert("RGBA"))
            return over(WHITE, rgba[..., :3], rgba[..., 3])
        values = self._deep_values(cell)
        pixels = samples.to_8_bits(_colours(values), header.bits)
        pixels = np.broadcast_to(pixels, (cell.height, cell.width, 3))
        if values.shape[2] % 2:
            return pixels
        return over(WHITE, pixels, samples.to_opacity(values[..., -1], header.bits, 16))

    def values(self, cell: Rect) -> NDArray[Any]:
        """Returns height x width x channels as they are stored, with a palette's indices."""
        return self._deep_values(cell) if self.is_deep else stored_values(self._part(cell))

    def verify(self, header: Header) -> None:
        self._decoded()

    def _part(self, cell: Rect) -> Image.Image:
        whole: Image.Image = self._decoded()
        return whole.crop((cell.x, cell.y, cell.x + cell.width, cell.y + cell.height))

    def _deep_values(self, cell: Rect) -> NDArray[Any]:
        return np.atleast_3d(self._decoded()[cell.y :, cell.x :][: cell.height, : cell.width])

    def _decoded(self) -> Any:
        with self._lock:
            if self._whole is None and self.is_deep:
                self._whole = imagecodecs.png_decode(self._path.read_bytes())
            elif self._whole is None:
                with self._path.open("rb") as file:
                    image = self._reader(file)
                    image.load()
                if self._turn != 1:
                    ImageOps.exif_transpose(image, in_place=True)
                self._whole = image
            return self._whole


def stored_values(image: Image.Image) -> NDArray[Any]:
    """Returns height x width x channels. With two or four channels, the last is alpha."""
    is_usual = len(image.getbands()) == 1 or image.mode in ("LA", "RGB", "RGBA")
    return np.atleast_3d(np.asarray(image if is_usual else image.convert("RGB")))


def _colours(values: NDArray[Any]) -> NDArray[Any]:
    return values[..., : 1 if values.shape[-1] < 3 else 3]

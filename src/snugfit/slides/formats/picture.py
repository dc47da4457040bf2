"""PNG and JPEG, through Pillow. They can only be decoded whole."""

import threading
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from snugfit.slides.formats.pyramid import (
    CELL,
    WHITE,
    Header,
    Level,
    Pixels,
    Rect,
    check_piece,
    check_size,
    over,
    scale_of_resolution,
)

# `Image.open` has a lower limit on the size than ours, and it can only be changed for all users.
_READERS = {b"\x89PN": PngImagePlugin.PngImageFile, b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile}
_BYTES_PER_PIXEL = 4
_INCH = 25_400  # microns


def is_picture(start: bytes) -> bool:
    return start[:3] in _READERS


class Picture:
    def __init__(self, path: Path, start: bytes) -> None:
        self._reader, self._lock = _READERS[start[:3]], threading.Lock()
        self._whole: Image.Image | None = None
        with self._reader(path) as image:
            check_size(size := image.size)
            check_piece(size)
            scale = scale_of_resolution(*map(float, image.info.get("dpi", (0, 0))), _INCH)  # type: ignore[call-arg]
            # A PNG would be decoded to look for its EXIF, and cameras write JPEG.
            exif = image.getexif() if image.format == "JPEG" else {}
        self._turn = exif.get(ExifTags.Base.Orientation, 1)
        if self._turn in (5, 6, 7, 8):
            size, scale = size[::-1], scale and scale[::-1]
        held = size[0] * size[1] * _BYTES_PER_PIXEL * (1 if self._turn == 1 else 2)
        levels = (Level(size, (CELL, CELL)),)
        self.header = Header(path, str(image.format).lower(), levels, scale, WHITE, held)

    def decode(self, level: int, cell: Rect) -> Pixels:
        corners = cell.x, cell.y, cell.x + cell.width, cell.y + cell.height
        part = self._decoded().crop(corners)
        if part.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            part = Image.fromarray((np.asarray(part) >> 8).astype(np.uint8))
        rgba = np.asarray(part.convert("RGBA"))
        return over(WHITE, rgba[..., :3], rgba[..., 3])

    def verify(self) -> None:
        self._decoded()

    def _decoded(self) -> Image.Image:
        with self._lock:
            if self._whole is None:
                with self.header.path.open("rb") as file:
                    image = self._reader(file)
                    image.load()
                if self._turn != 1:
                    ImageOps.exif_transpose(image, in_place=True)
                self._whole = image
            return self._whole

"""A slide as a region source."""

import math
import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor

from snugfit.errors import InputError
from snugfit.slides import augmentation
from snugfit.slides.cells import Cells, cache_bytes, cell_bytes, threads_for
from snugfit.slides.formats import read_header, reading
from snugfit.slides.formats.pyramid import (
    CELL,
    Header,
    Level,
    Pixels,
    Rect,
    Size,
    check_size,
)
from snugfit.slides.masks import Mask, find_mask
from snugfit.slides.scaling import scaled, stages
from snugfit.slides.views import Matrix, View, stretch, warped
from snugfit.units import MiB

_SMALL = 8 * MiB  # a slide that takes no more is decoded while the one before it is in use
_COPIES_OF_A_CELL = 8  # that a thread holds while it makes one
_COPIES_OF_CHANNELS = 4  # of a file's own cell, whose values are not converted
_LEAST_CROP = 64  # pixels
_SAME_SCALE = 0.02  # the share by which two scales may differ


def open(
    path: str | os.PathLike[str],
    mpp: float | None = None,
    *,
    slide_mpp: float | None = None,
    override_mpp: float | None = None,
    scene: int | None = None,
    bits: int | None = None,
    channels: str | int | Iterable[str | int] | None = None,
) -> "Slide":
    """Opens a slide as a region source of 1 x channels x height x width, in float32 from 0 to 1.

    Args:
        mpp: the microns per pixel to read it at. By default, it is read at level 0.
        slide_mpp: the microns per pixel of level 0, for a file that does not say.
        override_mpp: the microns per pixel of level 0, whatever the file says.
        scene: which one to read, from 1, of a file that has several.
        bits: how many of its 16 bits a file uses, if it does not say.
        channels: those of fluorescence to read, by name or by number from 1, or "all".
    """
    for name, value in ("mpp", mpp), ("slide_mpp", slide_mpp), ("override_mpp", override_mpp):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name}={value!r}: it must be a number of microns above 0")
    if scene is not None and not (isinstance(scene, Integral) and scene >= 1):
        raise InputError(f"scene={scene!r}: it must be a whole number, and the first scene is 1")
    if bits is not None and bits not in range(8, 17):
        raise InputError(f"bits={bits!r}: it must be a whole number from 8 to 16")
    header = read_header(Path(path).expanduser().absolute(), scene, bits, channels)
    slide = from_header(header, slide_mpp, override_mpp)
    return slide if mpp is None else slide.at(mpp)


def from_header(header: Header, slide_mpp: float | None, override_mpp: float | None) -> "Slide":
    """Returns all of level 0. The scales are those of `open`."""
    stated = header.stated_mpp
    if own := override_mpp or (None if stated else slide_mpp):
        header = header._replace(mpp=(own, own))
    elif stated and slide_mpp and not is_same_scale(stated, slide_mpp):
        warnings.warn(
            f"{header.path} states {stated:.4g} microns per pixel, which is used, and not the "
            f"{slide_mpp:g} of --slide-mpp. If the file is wrong, give --override-mpp (in Python, "
            "override_mpp=).",
            stacklevel=3,
        )
    return Slide(header, header.mpp and header.mpp[0], header.size, View(header.size, np.eye(3)))


def is_same_scale(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_SAME_SCALE)


@dataclass(frozen=True, eq=False, repr=False)
class Slide:
    """What `open` returns. Its methods return new slides, and files are opened when it is read."""

    header: Header
    mpp: float | None
    extent: Size  # of the whole slide, at `mpp`
    view: View
    mask: Mask | None = None
    tint: augmentation.Tint | None = None  # of colours
    gains: augmentation.Gains | None = None  # of fluorescence
    dtype: ClassVar = torch.float32

    @property
    def shape(self) -> torch.Size:
        return torch.Size([1, self.header.planes, self.view.size[1], self.view.size[0]])

    @property
    def channels(self) -> tuple[str, ...]:
        """The name, or else the number, of each channel of fluorescence. Colours have none."""
        return self.header.labels

    def read(self, box: tuple[slice, ...]) -> Tensor:
        batch, channels, rows, columns = (range(n)[s] for n, s in zip(self.shape, box, strict=True))
        if rows.step != 1 or columns.step != 1:
            raise ValueError("a box has no steps; open the slide at a coarser mpp instead")
        planes = self.header.planes
        region = torch.empty(planes, len(rows), len(columns), dtype=self.dtype, device="cpu")
        if region.numel():
            rect = Rect(columns.start, rows.start, len(columns), len(rows))
            self._cells.read_into(region.numpy().transpose(1, 2, 0), rect, self._put_as_floats)
        is_all = (len(batch), len(channels)) == (1, planes)
        return region[None] if is_all else region[None][box[0], box[1]]

    def masked(self, mask: str | os.PathLike[str] = "tissue") -> "Slide":
        """Returns the slide cropped to a mask, with one colour outside it.

        `mask` is "tissue" or "stained", or the path of GeoJSON contours or of a picture.
        """
        return self.within(find_mask(self.header, mask))

    def within(self, found: Mask) -> "Slide":
        left, top, right, bottom = found.image().getbbox() or (0, 0, 0, 0)
        to_view = np.linalg.inv(self.view.to_slide) @ stretch(found.size, self.extent)
        corners = (to_view @ [[left, right] * 2, [top, top, bottom, bottom], [1] * 4])[:2].round(6)
        start = np.floor(corners.min(1)).clip(0, self.view.size)
        size = (np.ceil(corners.max(1)).clip(0, self.view.size) - start).clip(_LEAST_CROP)
        return replace(self, mask=found, view=self.view.cropped(Rect(*map(int, (*start, *size)))))

    def augmented(self, seed: int | None = None, kinds: Collection[str] | None = None) -> "Slide":
        """Returns the slide with one draw of each of `kinds`, which every box that is read shares.

        They are "flip", "turn", "rotate", "shift", "colour" and "stain"; by default, all but
        "rotate". With no `seed`, one is drawn from torch's generator.
        """
        kinds = (
            augmentation.USUAL if kinds is None else [kinds] if isinstance(kinds, str) else kinds
        )
        augmentation.check_kinds(kinds)
        rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
        view = augmentation.moved(self.view, kinds, rng)
        if self.channels:
            gains = np.ones(self.header.planes) if self.gains is None else self.gains
            return replace(self, view=view, gains=augmentation.amplified(gains, kinds, rng))
        return replace(self, view=view, tint=augmentation.tinted(self.tint, kinds, rng))

    @property
    def resident_bytes(self) -> int:
        """The bytes of its caches, and room for the next slide's if that is small."""
        return self._own_bytes + min(self._own_bytes, _SMALL)

    def at(self, mpp: float) -> "Slide":
        """Returns the whole slide at another scale."""
        with reading(self.header.path):
            if self.header.mpp is None:
                raise InputError(
                    f"it states no scale, so it cannot be read at {mpp:g} microns per pixel. Give "
                    "its own with --slide-mpp (in Python, slide_mpp=)."
                )
            pairs = zip(self.header.size, self.header.mpp, strict=True)
            width, height = (max(1, round(min(side * own / mpp, 1e18))) for side, own in pairs)
            check_size(extent := (width, height), f"at {mpp:g} microns per pixel it would have")
        return Slide(self.header, mpp, extent, View(extent, np.eye(3)))

    def on_canvas(self, width: int, height: int) -> "Slide":
        return replace(self, view=self.view.cropped(Rect(0, 0, width, height)))

    def closed(self) -> "Slide":
        """Returns a twin that shares no caches or files with it, so that they end with
        their use."""
        return replace(self)

    def coverage(self, columns: int, rows: int) -> NDArray[np.float32]:
        """Returns, for a grid over the canvas, the share of each cell that is on the
        slide's mask."""
        mask = self.mask.image() if self.mask else Image.new("L", (1, 1), 255)
        fine = 4 if columns * rows < 2**20 else 1
        grid = columns * fine, rows * fine
        samples = warped(mask, grid, self._to(mask.size) @ stretch(grid, self.view.size))
        shares: NDArray[np.float32] = (np.asarray(samples.reduce(fine)) / 255).astype(np.float32)
        return shares if shares.any() else shares + 1  # a speck that fell between the samples

    def to_level_0(self) -> Matrix:
        return self._to(self.header.size)

    def prefetch(self) -> None:
        if self._own_bytes <= _SMALL:
            self._cells.prefetch()

    def _to(self, size: Size) -> Matrix:
        """Returns the transform from the view to a picture of this size that covers the slide."""
        return stretch(self.extent, size) @ self.view.to_slide

    @property
    def _painted(self) -> Level | None:
        """The view as an image, or None if it is the slide as it is."""
        is_plain = self.view.is_plain and self.view.size == self.extent
        if is_plain and self.mask is None and self.tint is None:
            return None
        return Level(self.view.size, (CELL, CELL))

    @property
    def _own_bytes(self) -> int:
        levels = [*stages(self.header, self.extent), *filter(None, [self._painted])]
        pixel = self.header.pixel
        copies = [_COPIES_OF_CHANNELS if self.channels else _COPIES_OF_A_CELL]
        copies += [_COPIES_OF_A_CELL] * (len(levels) - 1)
        held = max(n * cell_bytes(it, pixel) for n, it in zip(copies, levels, strict=True))
        whole = pixel.itemsize * math.prod(levels[0].size)
        in_flight = min(threads_for(levels[0], pixel) * held, whole)
        mask = math.prod(self.mask.size) if self.mask else 0
        return self.header.held + sum(cache_bytes(it, pixel) for it in levels) + in_flight + mask

    @cached_property
    def _cells(self) -> Cells:
        cells = scaled(self.header, self.extent)
        if not self._painted:
            return cells
        mask, fill = (self.mask.image(), self.mask.fill) if self.mask else (None, None)
        tint = None if self.tint is None else augmentation.as_filter(self.tint)
        blank = (0,) * self.header.planes if self.channels else fill or self.header.background
        return Cells(
            self._painted,
            partial(_paint, cells, self.view, mask, blank, tint),
            cells.pixel,
            cells.threads,
        )

    def _put_as_floats(self, target: NDArray[np.float32], pixels: Pixels) -> None:
        full_scale = self.header.full_scale
        for channel in range(self.header.planes):  # plane by plane is several times as fast
            unit = np.float32(
                full_scale if self.gains is None else full_scale / self.gains[channel]
            )
            np.divide(pixels[..., channel], unit, out=target[..., channel])
        if self.header.dtype != "float32" and (self.gains is not None or self.header.bits % 8):
            np.minimum(target, 1, out=target)  # gains and the bicubic filter overshoot

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state without open files, for a DataLoader's workers."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        scale = f"{self.mpp:g} microns per pixel" if self.mpp else "level 0"
        return f"<slide {self.header.path.name!r}, {self.shape[3]} x {self.shape[2]} at {scale}>"


def _paint(
    slide: Cells,
    view: View,
    mask: Image.Image | None,
    fill: Sequence[int],
    tint: ImageFilter.Color3DLUT | None,
    cell: Rect,
) -> Pixels:
    part, outside = view.cropped(cell), None
    if mask:
        inside = warped(mask, part.size, stretch(slide.level.size, mask.size) @ part.to_slide)
        if not inside.getbbox():  # nothing is decoded
            return np.full(part.size[::-1], fill, slide.pixel)
        outside = np.asarray(inside) == 0
    pixels = part.render(slide, fill)
    if tint:
        pixels = np.asarray(Image.fromarray(pixels).filter(tint))
    if outside is not None and outside.any():
        pixels = pixels.copy()
        pixels[outside] = fill
    return pixels

"""What a model trains on: parts of slides, with their labels as a region source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, product
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from snugfit.slides.cells import Cells, cache_bytes
from snugfit.slides.formats.pyramid import Level, Pixels, Rect
from snugfit.slides.segmentation.label_image import (
    CHUNK,
    IGNORED,
    LabelImage,
    Labels,
    histogram,
    nearest,
    overlap,
    pieces,
)
from snugfit.slides.slide import Slide
from snugfit.slides.views import View, translation, warped

_MARGIN = 12  # times the model's stride: what is further away hardly counts
_CANVAS = 32  # pixels, of which a side is a multiple
_LABEL = np.dtype((np.uint8, (1,)))


class Truth(NamedTuple):
    """A slide's annotation, in a run's classes."""

    image: LabelImage
    lookup: Labels

    def read(self, rect: Rect, step: int = 1) -> Labels:
        return self.lookup[self.image.read(rect, step)]


class Tissue:
    """A slide's mask, at the slide's scale."""

    def __init__(self, slide: Slide) -> None:
        self._extent = slide.extent
        self._flags = np.asarray(slide.mask.image()) > 0 if slide.mask else np.ones((1, 1), bool)

    def clear_outside(self, labels: Labels, rect: Rect, value: int) -> Labels:
        """Returns the labels of `rect`, with `value` outside the mask."""
        columns, rows = (
            nearest(rect[n], rect[n + 2], self._extent[n], self._flags.shape[1 - n]) for n in (0, 1)
        )
        near = self._flags[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        if near.all() or not near.any():
            return labels if near[0, 0] else np.full_like(labels, value)
        return np.where(near[rows - rows[0]][:, columns - columns[0]], labels, np.uint8(value))


class Region(NamedTuple):
    slide: Slide
    truth: Truth
    core: Rect  # of the slide's extent. The margin round it is only looked at.
    counts: NDArray[np.int64]  # of its pixels on the mask, by label


def crop_of(slide: Slide) -> Rect:
    """Returns the part of its extent that a slide shows, unless it is augmented."""
    x, y = slide.view.to_slide[:2, 2].astype(int).tolist()
    return overlap(Rect(x, y, *slide.view.size), Rect(0, 0, *slide.extent))


def on_whole_strides(slide: Slide) -> Slide:
    return slide.on_canvas(*(ceil(side / _CANVAS) * _CANVAS for side in slide.view.size))


def regions_of(slide: Slide, truth: Truth, longest: int | None) -> Iterator[Region]:
    """Cuts a slide into equal regions of at most `longest` pixels a side, and yields those that
    have labels."""
    crop, tissue = crop_of(slide), Tissue(slide)
    across, down = (
        np.linspace(start, start + side, ceil(side / (longest or side)) + 1).astype(int).tolist()
        for start, side in (crop[::2], crop[1::2])
    )
    for (top, bottom), (left, right) in product(pairwise(down), pairwise(across)):
        core = Rect(left, top, right - left, bottom - top)
        labelled = (tissue.clear_outside(truth.read(it), it, IGNORED) for it in pieces(core))
        if (counts := np.sum([*map(histogram, labelled)], 0)[:IGNORED]).any():
            yield Region(slide, truth, core, counts)


@dataclass
class Regions:
    """A dataset for a `Segmenter`. The Runner seeds each draw by its position in the run."""

    regions: Sequence[Region]
    stride: int
    augment: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, index: int) -> tuple[dict[str, Any], Tensor]:
        region, margin = self.regions[index], _MARGIN * self.stride
        x, y, width, height = region.core
        around = Rect(x - margin, y - margin, width + 2 * margin, height + 2 * margin)
        seen = overlap(around, crop_of(region.slide))
        slide = replace(region.slide, view=View(seen[2:], translation(seen.x, seen.y)))
        slide = on_whole_strides(slide.augmented(kinds=self.augment))
        slide.prefetch()
        # The loss is among the model's outputs, so the target is a placeholder.
        return {"pixels": slide, "labels": LabelSource(region, slide.view)}, torch.zeros(1)


class LabelSource:
    """A region source of 1 x height x width, with the labels that a view of a region shows."""

    dtype = torch.uint8

    def __init__(self, region: Region, view: View) -> None:
        self._region, self._view, self._level = region, view, Level(view.size, (CHUNK // 2,) * 2)
        self.shape = torch.Size([1, *view.size[::-1]])
        mask = prod(region.slide.mask.size) if region.slide.mask else 0
        in_flight = 8 * min(CHUNK**2, prod(view.size))
        self.resident_bytes = cache_bytes(self._level, _LABEL) + mask + in_flight

    def read(self, box: tuple[slice, ...]) -> Labels:
        _, rows, columns = (range(size)[part] for size, part in zip(self.shape, box, strict=True))
        rect = Rect(columns.start, rows.start, len(columns), len(rows))
        return self._cells.read(rect)[None, ..., 0][box[0]]

    @cached_property
    def _cells(self) -> Cells:
        make = partial(_labels_in, self._region, Tissue(self._region.slide), self._view)
        return Cells(self._level, make, _LABEL)


def _labels_in(region: Region, tissue: Tissue, view: View, cell: Rect) -> Pixels:
    part = view.cropped(cell)
    rect = overlap(part.needed(region.slide.extent) or Rect(0, 0, 0, 0), region.core)
    if not min(rect[2:]):
        return np.full(part.size[::-1], IGNORED, _LABEL)
    labels = Image.fromarray(tissue.clear_outside(region.truth.read(rect), rect, IGNORED))
    to_labels = translation(-rect.x, -rect.y) @ part.to_slide
    return np.asarray(warped(labels, part.size, to_labels, fill=IGNORED))[..., None]

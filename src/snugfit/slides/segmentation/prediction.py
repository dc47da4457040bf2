"""Segments a whole slide in one call of the model, which snugfit tiles."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from snugfit import api
from snugfit.slides.formats.pyramid import Rect
from snugfit.slides.segmentation.label_image import (
    BACKGROUND,
    LabelImage,
    Labels,
    overlap,
    pieces,
    slices,
)
from snugfit.slides.segmentation.network import Segmenter
from snugfit.slides.segmentation.regions import Tissue, crop_of, on_whole_strides
from snugfit.slides.slide import Slide


@contextmanager
def segmented(
    model: Segmenter, slide: Slide, precision: str, spill_dir: str | None
) -> Iterator[LabelImage]:
    """Yields the classes of all of a slide, which are background outside its mask.

    `model` is fitted, and in evaluation mode. The result is in the spill folder until the end.
    """
    canvas = on_whole_strides(slide)
    is_narrow = precision == "bfloat16"
    with tempfile.TemporaryDirectory(prefix="snugfit-", dir=spill_dir) as folder:
        image = LabelImage(slide.extent, Path(folder))
        with torch.no_grad(), torch.autocast(model.mean.device.type, torch.bfloat16, is_narrow):
            api.write(model(canvas), _Placed(image, canvas))
        yield image


class _Placed:
    """Takes the model's output box by box, and puts it where it belongs on the slide."""

    def __init__(self, image: LabelImage, canvas: Slide) -> None:
        self._image, self._crop, self._tissue = image, crop_of(canvas), Tissue(canvas)
        self.shape = 1, *canvas.shape[2:]

    def __setitem__(self, box: tuple[slice, ...], labels: Labels) -> None:
        _, height, width = labels.shape
        rect = Rect(self._crop.x + box[2].start, self._crop.y + box[1].start, width, height)
        if min((shown := overlap(rect, self._crop))[2:]):
            for piece in pieces(shown):
                kept = self._tissue.clear_outside(labels[0][slices(piece, rect)], piece, BACKGROUND)
                self._image.write(piece.x, piece.y, kept)

"""Small pictures of a slide with its classes."""

from math import ceil

import numpy as np
from PIL import Image

from snugfit.slides.formats.pyramid import Size
from snugfit.slides.masks import preview
from snugfit.slides.scaling import overview
from snugfit.slides.segmentation.classes import colour_of
from snugfit.slides.segmentation.label_image import BACKGROUND, IGNORED, Labels
from snugfit.slides.segmentation.regions import Truth
from snugfit.slides.slide import Slide

SIDE = 512

_OPACITY, _GAP = 100, 8
_PALETTE = np.array([(*colour_of(label), _OPACITY) for label in range(256)], np.uint8)
_PALETTE[BACKGROUND], _PALETTE[IGNORED] = 0, (90, 90, 90, _OPACITY)


def step_for(size: Size, longest: int = SIDE) -> int:
    return ceil(max(size) / longest)


def annotated(slide: Slide, truth: Truth) -> Image.Image:
    """Returns the preview of a slide's mask, with its annotation."""
    header = slide.header
    picture = preview(header, slide.mask) if slide.mask else Image.fromarray(overview(header, SIDE))
    return _tinted(
        picture, truth.read(truth.image.whole, step_for(slide.extent, max(picture.size)))
    )


def side_by_side(slide: Slide, truth: Truth, predicted: Labels) -> Image.Image:
    """Returns the annotation on the left, and the prediction on the right."""
    picture = Image.fromarray(overview(slide.header, SIDE))
    both = Image.new("RGB", (2 * picture.width + _GAP, picture.height), "white")
    both.paste(_tinted(picture, truth.read(truth.image.whole, step_for(slide.extent))))
    both.paste(_tinted(picture, predicted), (picture.width + _GAP, 0))
    return both


def _tinted(picture: Image.Image, labels: Labels) -> Image.Image:
    tint = Image.fromarray(_PALETTE[labels]).resize(picture.size, Image.Resampling.NEAREST)
    return Image.alpha_composite(picture.convert("RGBA"), tint).convert("RGB")

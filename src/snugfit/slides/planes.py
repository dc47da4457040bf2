"""Pillow's filters for pixels of any depth and number of channels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from snugfit.slides.formats.pyramid import Pixels


def filtered(
    pixels: Pixels, apply: Callable[[Image.Image, Any], Image.Image], fill: Sequence[int] = ()
) -> Pixels:
    """Returns `apply(image, its fill)` of the pixels, in their own type.

    What is not 8-bit RGB is filtered channel by channel, as floats, and is rounded once.
    """
    count = pixels.shape[2]
    if pixels.dtype == np.uint8 and count == 3:
        return np.asarray(apply(Image.fromarray(pixels), tuple(fill)))
    planes = []
    for channel, value in zip(range(count), fill or [0] * count, strict=True):
        plane = np.asarray(apply(Image.fromarray(pixels[..., channel].astype(np.float32)), value))
        if pixels.dtype.kind == "u":
            plane = np.rint(plane).clip(0, np.iinfo(pixels.dtype).max)
        planes.append(plane.astype(pixels.dtype, copy=False))
    return np.stack(planes, axis=2)

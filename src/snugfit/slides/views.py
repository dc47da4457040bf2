"""A view is a canvas laid over a slide: cropped, flipped, turned or shifted."""

from collections.abc import Sequence
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from snugfit.slides.cells import Cells
from snugfit.slides.formats.pyramid import Colour, Pixels, Rect, Size
from snugfit.slides.planes import filtered

Matrix = NDArray[np.float64]  # 3 x 3, for points (x, y, 1). A pixel's centre is at one half.


def translation(x: float, y: float) -> Matrix:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def stretch(source: Size, target: Size) -> Matrix:
    return np.diag([target[0] / source[0], target[1] / source[1], 1.0])


class View(NamedTuple):
    size: Size
    to_slide: Matrix

    @property
    def is_plain(self) -> bool:
        return bool((self.to_slide == np.eye(3)).all())

    def cropped(self, rect: Rect) -> "View":
        return View((rect.width, rect.height), self.to_slide @ translation(rect.x, rect.y))

    def turned(self, linear: NDArray[Any]) -> "View":
        """Returns the view turned about its centre, on a canvas that holds all of it. `linear` is
        orthogonal."""
        width, height = (ceil(side - 1e-6) for side in np.abs(linear.T) @ self.size)
        turn = np.eye(3)
        turn[:2, :2] = linear
        centre, corner = translation(*np.divide(self.size, 2)), translation(-width / 2, -height / 2)
        return View((width, height), self.to_slide @ centre @ turn @ corner)

    def needed(self, slide: Size) -> Rect | None:
        """Returns the part of the slide that the view shows, or None if it lies beside it."""
        width, height = self.size
        xs, ys, _ = self.to_slide @ [[0, width, 0, width], [0, 0, height, height], [1] * 4]
        reach = 0 if self._is_exact else 2
        left, top = (max(0, floor(min(line)) - reach) for line in (xs, ys))
        right, bottom = map(min, (ceil(max(xs)) + reach, ceil(max(ys)) + reach), slide)
        return (
            Rect(left, top, right - left, bottom - top) if right > left and bottom > top else None
        )

    def render(self, slide: Cells, fill: Sequence[int]) -> Pixels:
        if not (part := self.needed(slide.level.size)):
            return np.full(self.size[::-1], fill, slide.pixel)
        blend = Image.Resampling.NEAREST if self._is_exact else Image.Resampling.BILINEAR
        to_part = translation(-part.x, -part.y) @ self.to_slide
        return filtered(
            slide.read(part), lambda image, own: warped(image, self.size, to_part, blend, own), fill
        )

    @property
    def _is_exact(self) -> bool:
        """Whether whole pixels move, and none are blended."""
        return bool((self.to_slide % 1 == 0).all())


def warped(
    image: Image.Image,
    size: Size,
    to_image: Matrix,
    blend: Image.Resampling = Image.Resampling.NEAREST,
    fill: Colour | int | None = None,
) -> Image.Image:
    numbers = to_image[:2].flatten().tolist()
    return image.transform(size, Image.Transform.AFFINE, numbers, blend, fillcolor=fill)

"""Samples of a cohort's pixels, by which a model standardises its inputs."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

from snugfit.slides.slide import Slide

Item = TypeVar("Item")

_SIDE, _WINDOWS, _MOST_SLIDES = 128, 16, 64


def windows(slides: Sequence[Slide], side: int, most_slides: int, each: int) -> Iterator[Tensor]:
    """Yields squares that are spread over the masks of some slides. An edge may cut them short."""
    for slide in _spread(slides, most_slides):
        slide = slide.closed()
        covered = slide.coverage(*(-(-length // side) for length in slide.view.size))
        for corner in _spread((np.argwhere(covered >= covered.max() / 2) * side).tolist(), each):
            yield slide.read((slice(1), slice(None), *(slice(at, at + side) for at in corner)))


def channel_statistics(slides: Sequence[Slide]) -> tuple[list[float], list[float]]:
    """Returns each channel's mean and standard deviation, in windows spread over the masks."""
    means, squares = [], []
    for window in windows(slides, _SIDE, _MOST_SLIDES, _WINDOWS):
        values = window[0].flatten(1).double().numpy()
        means.append(values.mean(1))
        squares.append(np.square(values).mean(1))
    mean = np.mean(means, 0)
    deviation = np.sqrt((np.mean(squares, 0) - mean**2).clip(0))
    # A channel that is constant in these slides must not be magnified in others.
    return mean.tolist(), np.where(deviation > 1e-6 * abs(mean), deviation, 1).tolist()


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    return [items[at] for at in sorted({int((n + 0.5) * len(items) / count) for n in range(count)})]

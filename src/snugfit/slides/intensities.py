"""The brightness of each channel in a cohort, by which a model standardises fluorescence."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from snugfit.slides.slide import Slide

Item = TypeVar("Item")

_SIDE, _WINDOWS, _MOST_SLIDES = 128, 16, 64


def channel_statistics(slides: Sequence[Slide]) -> tuple[list[float], list[float]]:
    """Returns each channel's mean and standard deviation, in windows spread over the masks."""
    means, squares = [], []
    for slide in _spread(slides, _MOST_SLIDES):
        slide = slide.closed()
        columns, rows = (-(-side // _SIDE) for side in slide.view.size)
        covered = slide.coverage(columns, rows)
        for corner in _spread(
            (np.argwhere(covered >= covered.max() / 2) * _SIDE).tolist(), _WINDOWS
        ):
            box = slice(1), slice(None), *(slice(start, start + _SIDE) for start in corner)
            values = slide.read(box)[0].flatten(1).double().numpy()
            means.append(values.mean(1))
            squares.append(np.square(values).mean(1))
    mean = np.mean(means, 0)
    deviation = np.sqrt((np.mean(squares, 0) - mean**2).clip(0))
    # A channel that is constant in these slides must not be magnified in others.
    return mean.tolist(), np.where(deviation > 1e-6 * abs(mean), deviation, 1).tolist()


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    return [
        items[at] for at in np.unique(np.linspace(0, len(items) - 1, count).round().astype(int))
    ]

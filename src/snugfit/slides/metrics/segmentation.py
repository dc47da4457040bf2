"""A class for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from snugfit.slides.metrics.bootstrap import Bootstrap, Metric, average
from snugfit.slides.metrics.means import measurement
from snugfit.slides.metrics.predictions import Column, Metrics, Predictions, Thresholds
from snugfit.slides.metrics.records import Array

_ABSENT = "nothing is annotated or predicted"


@dataclass(frozen=True, eq=False)
class Segmentation(Predictions):
    confusion: Column  # pixels: rows by true class by predicted class
    classes: Sequence[str]  # the first is the background, which is not scored

    KIND = "segmentation"
    HEADLINE = "dice"
    LABELS: ClassVar = {}
    OUTPUT = "confusion", int

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = len(self), len(self.classes), len(self.classes)
        object.__setattr__(self, "confusion", self.confusion.reshape(shape))

    def is_labelled(self) -> Array:
        return self.confusion.any((1, 2))  # type: ignore[no-any-return]

    def metrics(self, thresholds: Thresholds) -> Metrics:
        each = [metrics for at in range(1, len(self.classes)) if (metrics := self._of_class(at))]
        if not each:
            return dict.fromkeys(["dice", "iou", "slide_dice"], _ABSENT)
        return {name: average([metrics[name] for metrics in each]) for name in each[0]}

    def details(self, thresholds: Thresholds, bootstrap: Bootstrap) -> dict[str, Any]:
        details = {"classes": [*self.classes], "confusion": self.confusion.sum(0).tolist()}
        per_class: dict[str, Metrics] = {}
        row_dice = {}
        for at, name in [*enumerate(self.classes)][1:]:
            both, total = self._areas(at)
            row_dice[name] = 2 * both[total > 0] / total[total > 0]
            per_class[name] = {"dice": _ABSENT, **self._of_class(at)}
        return details | {
            "row_dice": row_dice,
            "per_class": per_class if len(per_class) > 1 else {},
        }

    def _errors(self) -> Array:
        both, total = np.sum([self._areas(at) for at in range(1, len(self.classes))], 0)
        return (total - 2 * both) / np.maximum(total, 1)  # type: ignore[no-any-return]

    def _pooled(self, outputs: Array, group_of_row: Array) -> Array:
        sums = np.zeros((group_of_row.max() + 1, *outputs.shape[1:]), int)
        np.add.at(sums, group_of_row, outputs)
        return sums

    def _areas(self, at: int) -> tuple[Array, Array]:
        """Returns each row's overlap, and the sum of its annotated and predicted areas."""
        counts = self.confusion
        return counts[:, at, at], counts[:, at].sum(1) + counts[:, :, at].sum(1)

    def _of_class(self, at: int) -> dict[str, Metric]:
        """Over all pixels, Dice and IoU are means of the rows' own, weighted by their areas."""
        both, total = self._areas(at)
        if not total.any():
            return {}
        dice, iou = 2 * both / np.maximum(total, 1), both / np.maximum(total - both, 1)
        return {
            "dice": measurement(dice, total, most=1),
            "iou": measurement(iou, total - both, most=1),
            "slide_dice": measurement(dice, total > 0, most=1),
        }

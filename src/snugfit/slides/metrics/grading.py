"""Classes that have an order, such as a tumour's grades."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from sklearn.metrics import cohen_kappa_score

from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import Bootstrap, Metric, average
from snugfit.slides.metrics.classification import counts_and_confusion
from snugfit.slides.metrics.means import proportion
from snugfit.slides.metrics.predictions import Column, Metrics, Predictions, Thresholds
from snugfit.slides.metrics.records import Array

_ONE_GRADE = "only one grade"
_PRIOR = 0.75  # patients


@dataclass(frozen=True, eq=False)
class Grading(Predictions):
    truth: Column  # an index into `grades`, or -1
    predicted: Column
    grades: Sequence[str]

    KIND = "grading"
    HEADLINE = "kappa"
    LABELS: ClassVar = {"truth": int}
    OUTPUT = "predicted", int

    def is_labelled(self) -> Array:
        return self.truth >= 0  # type: ignore[no-any-return]

    def metrics(self, thresholds: Thresholds) -> Metrics:
        errors, present = self._errors(), np.unique(self.truth)
        # The prior has every pair of grades, and less of one for each step that they are apart.
        cells = np.indices((len(self.grades),) * 2).reshape(2, -1)
        prior = 0.5 ** np.abs(cells[0] - cells[1])
        prior *= _PRIOR / prior.sum()
        truth, predicted = np.concatenate([[self.truth, self.predicted], cells], axis=1)
        metrics: Metrics = dict.fromkeys(["kappa", "balanced_accuracy"], _ONE_GRADE)
        if len(present) > 1:
            labels = np.arange(len(self.grades))
            kappa = cohen_kappa_score(
                self.truth, self.predicted, labels=labels, weights="quadratic"
            )
            metrics["kappa"] = Metric(
                float(kappa),
                lambda draws: weighted.quadratic_kappa(truth, predicted, draws.with_prior(prior)),
            )
            recalls = [proportion(errors == 0, self.truth == at) for at in present]
            metrics["balanced_accuracy"] = average(recalls, strata=len(recalls))
        return metrics | {
            "accuracy": proportion(errors == 0),
            "within_one": proportion(errors <= 1),
            "mae": Metric(
                float(errors.mean()),
                lambda draws: weighted.mean(np.abs(truth - predicted), draws.with_prior(prior)),
            ),
        }

    def details(self, thresholds: Thresholds, bootstrap: Bootstrap) -> dict[str, Any]:
        return counts_and_confusion(self.truth, self.predicted, self.grades)

    def _errors(self) -> Array:
        return np.abs(self.truth - self.predicted)  # type: ignore[no-any-return]

    def _pooled(self, outputs: Array, group_of_row: Array) -> Array:
        """Returns the grade nearest to the mean, and of two the higher."""
        return np.floor(np.bincount(group_of_row, outputs) / np.bincount(group_of_row) + 0.5)

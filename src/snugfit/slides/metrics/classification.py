"""Two or more classes, with a probability for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, log_softmax, logit
from sklearn.metrics import (
    average_precision_score,
    confusion_matrix,
    precision_recall_curve,
    roc_auc_score,
    roc_curve,
)

from snugfit.slides.metrics import calibration, weighted
from snugfit.slides.metrics.bootstrap import Bootstrap, Metric, average
from snugfit.slides.metrics.means import proportion, with_extremes
from snugfit.slides.metrics.predictions import Column, Metrics, Predictions, Thresholds
from snugfit.slides.metrics.records import Array, Curve, Estimate

ONE_CLASS = "only one class"
_SUREST = 1e4  # log odds that stand for a probability of exactly 0 or 1
# The prior of a ranking has a positive and a negative that are ranked right, then two that are not.
_PRIOR_TRUTH = np.array([True, False, True, False])
_PRIOR_SCORES = np.array([np.inf, -np.inf, -np.inf, np.inf])
_AUC_PRIOR = 0.5, 0.5, 0.125, 0.125
_AUPRC_PRIOR = 0.05, 0.25, 0.125, 0.125  # less of the first, since a small sample flatters it


def log_odds(logits: Array) -> Array:
    """Returns log odds along the last axis. Unlike probabilities, they do not round to a tie when
    they are large."""
    logs = log_softmax(logits.astype(np.float64), axis=-1)
    others = (np.delete(logs, at, axis=-1) for at in range(logs.shape[-1]))
    return logs - np.stack([np.logaddexp.reduce(rest, axis=-1) for rest in others], axis=-1)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Classification(Predictions):
    truth: Column  # an index into `classes`, or -1
    logits: Column  # rows by classes; the logarithms of probabilities will do
    classes: Sequence[str]
    positive: int = 1  # of two classes

    KIND = "classification"
    HEADLINE = "auc"
    LABELS: ClassVar = {"truth": int}
    OUTPUT = "logits", float

    def __post_init__(self) -> None:
        super().__post_init__()
        logits = self.logits.reshape(len(self), len(self.classes))
        object.__setattr__(self, "logits", np.where(np.isneginf(logits), -_SUREST, logits))

    def is_labelled(self) -> Array:
        return self.truth >= 0  # type: ignore[no-any-return]

    def metrics(self, thresholds: Thresholds) -> Metrics:
        is_right, present = self.logits.argmax(1) == self.truth, np.unique(self.truth)
        odds = log_odds(self.logits)
        scored = [at for at in self._scored() if at in present]
        each = [_ranking(self.truth == at, odds[:, at]) for at in scored if len(present) > 1]
        metrics: Metrics = dict.fromkeys(["auc", "auprc", "balanced_accuracy"], ONE_CLASS)
        if each:
            metrics |= {name: average([it[name] for it in each]) for name in each[0]}
            recalls = [proportion(is_right, self.truth == at) for at in present]
            metrics["balanced_accuracy"] = average(recalls, strata=len(recalls))
        metrics["accuracy"] = proportion(is_right)
        if self._is_binary():
            metrics |= self._at_threshold(self.positive, odds, thresholds)
        return metrics | {"brier": self._brier(expit(odds))}

    def other_estimates(self, bootstrap: Bootstrap) -> dict[str, Estimate]:
        odds = log_odds(self.logits)
        if not self._is_binary():
            is_right = odds.argmax(1) == self.truth
            return {"ece": calibration.expected_error(is_right, odds.max(1), bootstrap)}
        sample = self.truth == self.positive, odds[:, self.positive], bootstrap
        ece = calibration.expected_error(*sample)
        return {"ece": ece, **calibration.slope_and_intercept(*sample)}

    def details(self, thresholds: Thresholds, bootstrap: Bootstrap) -> dict[str, Any]:
        odds, predicted = log_odds(self.logits), self.logits.argmax(1)
        details = counts_and_confusion(self.truth, predicted, self.classes)
        details |= {"roc": {}, "precision_recall": {}, "calibration": {}, "per_class": {}}
        details["thresholds"] = {}
        for at in self._scored():
            name, is_it = self.classes[at], self.truth == at
            details["calibration"][name] = calibration.curve(is_it, odds[:, at], bootstrap)
            if is_mixed := 0 < is_it.sum() < len(self):
                details["roc"][name] = Curve(*roc_curve(is_it, odds[:, at])[:2])
                precision, recall, _ = precision_recall_curve(is_it, odds[:, at])
                details["precision_recall"][name] = Curve(recall, precision)
            if name in thresholds:
                details["thresholds"][name] = thresholds[name]
            if not self._is_binary():
                lacking = dict.fromkeys(["auc", "auprc"], ONE_CLASS if is_it.any() else "no case")
                ranking = _ranking(is_it, odds[:, at]) if is_mixed else lacking
                details["per_class"][name] = ranking | self._at_threshold(at, odds, thresholds)
        if not self._is_binary():
            return details
        name, is_it = self.classes[self.positive], self.truth == self.positive
        odds = odds[:, self.positive]
        if name in thresholds:
            called = np.where(odds >= logit(thresholds[name]), self.positive, 1 - self.positive)
            details["confusion_at_threshold"] = _confusion(self.truth, called, 2)
        return details | {"positive": name}

    def _choose_thresholds(self) -> dict[str, float]:
        odds = log_odds(self.logits)
        mixed = (at for at in self._scored() if 0 < (self.truth == at).sum() < len(self))
        return {self.classes[at]: _youden(self.truth == at, odds[:, at]) for at in mixed}

    def _errors(self) -> Array:
        return self.logits.max(1) - self.logits[np.arange(len(self)), self.truth]  # type: ignore[no-any-return]

    def _pooled(self, outputs: Array, group_of_row: Array) -> Array:
        """Returns the logarithm of the mean probability."""
        sizes = np.bincount(group_of_row)
        sums = np.full((len(sizes), len(self.classes)), -np.inf)
        with np.errstate(invalid="ignore"):  # `why_unusable` reports a NaN
            np.logaddexp.at(sums, group_of_row, log_softmax(outputs, axis=1))
        return sums - np.log(sizes)[:, None]  # type: ignore[no-any-return]

    def _brier(self, probabilities: Array) -> Metric:
        """Its prior is the model's surest prediction, once right and once wrong."""
        surest = probabilities[probabilities.max(1).argmax()]
        truth = np.append(self.truth, [surest.argmax(), surest.argmin()])
        errors = np.vstack([probabilities, surest, surest]) - np.eye(len(self.classes))[truth]
        return with_extremes((errors[:, self._scored()] ** 2).sum(1))

    def _is_binary(self) -> bool:
        return len(self.classes) == 2

    def _scored(self) -> Sequence[int]:
        """Returns the classes that are each told from the rest."""
        return [self.positive] if self._is_binary() else range(len(self.classes))

    def _at_threshold(self, at: int, odds: Array, thresholds: Thresholds) -> Metrics:
        name, is_it = self.classes[at], self.truth == at
        is_called = odds[:, at] >= logit(thresholds.get(name, 0.5))
        cases = {
            "sensitivity": (is_it, "no positive case"),
            "specificity": (~is_it, "no negative case"),
            "ppv": (is_called, "none is called positive"),
            "npv": (~is_called, "none is called negative"),
        }
        if name not in thresholds:
            return dict.fromkeys(cases, "no threshold from validation")
        return {
            key: proportion(is_called == is_it, among) if among.any() else reason
            for key, (among, reason) in cases.items()
        }


def counts_and_confusion(truth: Array, predicted: Array, classes: Sequence[str]) -> dict[str, Any]:
    confusion = _confusion(truth, predicted, len(classes))
    counts = {name: sum(row) for name, row in zip(classes, confusion, strict=True)}
    return {"classes": [*classes], "confusion": confusion, "counts": counts}


def _confusion(truth: Array, predicted: Array, classes: int) -> list[list[int]]:
    return confusion_matrix(truth, predicted, labels=np.arange(classes)).tolist()  # type: ignore[no-any-return]


def _ranking(is_positive: Array, scores: Array) -> dict[str, Metric]:
    columns = np.append(is_positive, _PRIOR_TRUTH), np.append(scores, _PRIOR_SCORES)

    def metric(value: float, statistic: Callable[..., Array], prior: Sequence[float]) -> Metric:
        return Metric(
            float(value),
            lambda draws: statistic(*columns, draws.with_prior(prior)),
            groups=(is_positive, ~is_positive),
        )

    precision = average_precision_score(is_positive, scores)
    return {
        "auc": metric(roc_auc_score(is_positive, scores), weighted.auc, _AUC_PRIOR),
        "auprc": metric(precision, weighted.average_precision, _AUPRC_PRIOR),
    }


def _youden(is_positive: Array, odds: Array) -> float:
    """Returns the probability at which sensitivity plus specificity is highest. It lies midway
    between two rows' log odds, so that neither is on the edge. Of equals, it takes the middle."""
    false, true, cuts = roc_curve(is_positive, odds, drop_intermediate=False)
    if not len(index := (true - false)[1:-1]):  # all rows have one score
        return 0.5
    best = np.flatnonzero(np.isclose(index, index.max())) + 1
    at = best[len(best) // 2]
    return float(expit((cuts[at] + cuts[at + 1]) / 2).clip(1e-300, 1 - 1e-15))

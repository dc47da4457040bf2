"""Turns predictions into figures."""

from collections.abc import Sequence

import numpy as np

from snugfit.slides.metrics.bootstrap import Bootstrap
from snugfit.slides.metrics.predictions import Metrics, Predictions, Thresholds
from snugfit.slides.metrics.records import Difference, Estimate, Scores


def score(predictions: Predictions, thresholds: Thresholds | None = None) -> Scores:
    """Returns all figures of the rows that have a label.

    Args:
        thresholds: what `Predictions.thresholds` chose on other rows.
    """
    known = predictions.take(predictions.is_labelled())
    bootstrap = Bootstrap(known.patients)
    sizes = len(known), bootstrap.patients, len(predictions) - len(known)
    if reason := known.why_unusable():
        return Scores(known.KIND, *sizes, {known.HEADLINE: Estimate(note=reason)})
    details = known.details(thresholds or {}, bootstrap)
    figures = _estimates(known.metrics(thresholds or {}), bootstrap) | known.other_estimates(
        bootstrap
    )
    per_class = details.pop("per_class", {})
    per_class = {name: _estimates(metrics, bootstrap) for name, metrics in per_class.items()}
    return Scores(known.KIND, *sizes, figures, per_class, **details)


def score_by(
    predictions: Predictions, values: Sequence[str], thresholds: Thresholds | None = None
) -> dict[str, Scores]:
    """Scores the rows of each value of a column apart, all at the same thresholds."""
    if len(values) != len(predictions):
        raise ValueError(f"there are {len(values)} values for {len(predictions)} rows")
    names, group_of_row = np.unique(np.asarray(values, str), return_inverse=True)
    groups = enumerate(names.tolist())
    return {name: score(predictions.take(group_of_row == at), thresholds) for at, name in groups}


def compare(
    predictions: Predictions,
    other: Predictions,
    thresholds: Thresholds | None = None,
    other_thresholds: Thresholds | None = None,
) -> dict[str, Difference]:
    """Tests each figure against that of another model, which has predicted the same rows."""
    _check_paired(predictions, other)
    first, second = (it.take(predictions.is_labelled()) for it in (predictions, other))
    if reason := first.why_unusable() or second.why_unusable():
        return {first.HEADLINE: Difference(note=reason)}
    bootstrap, differences = Bootstrap(first.patients), {}
    theirs = second.metrics(other_thresholds or {})
    for name, ours in first.metrics(thresholds or {}).items():
        if isinstance(ours, str):
            differences[name] = Difference(note=ours)
        elif isinstance(their := theirs[name], str):
            differences[name] = Difference(note=f"in the other run, {their}")
        else:
            differences[name] = bootstrap.difference(ours, their)
    return differences


def _estimates(metrics: Metrics, bootstrap: Bootstrap) -> dict[str, Estimate]:
    return {
        name: Estimate(note=metric) if isinstance(metric, str) else bootstrap.estimate(metric)
        for name, metric in metrics.items()
    }


def _check_paired(first: Predictions, second: Predictions) -> None:
    shapes = {(it.KIND, getattr(it, it.OUTPUT[0]).shape[1:]) for it in (first, second)}
    if len(shapes) > 1:
        raise ValueError("the two models have different tasks or classes")
    if not np.array_equal(first.patients, second.patients) or not all(
        np.array_equal(getattr(first, name), getattr(second, name), equal_nan=True)
        for name in first.LABELS
    ):
        raise ValueError("a paired test needs the same rows and labels, in the same order")

"""Fills the template, which escapes all text."""

import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from snugfit.files import write_together
from snugfit.slides.metrics import NAMES, Estimate, Scores, text
from snugfit.slides.report import charts, pictures
from snugfit.slides.report.cohort import cohort_table
from snugfit.slides.report.records import Report, Result

MOST_ERRORS, MOST_MASKS, MOST_GROUPS, MOST_CLASSES = 12, 24, 40, 30
_LIBRARIES = (
    *("snugfit", "torch", "timm", "transformers", "numpy", "scipy", "scikit-learn"),
    *("openslide-python", "openslide-bin", "tifffile"),
)
# For each kind of task, the figures that stand for it where there is no room for all.
_MAIN = {
    "classification": ("auc", "sensitivity", "specificity", "auprc", "balanced_accuracy", "brier"),
    "grading": ("kappa", "accuracy", "within_one"),
    "regression": ("r2", "mae", "rmse", "pearson"),
    "survival": ("c_index",),
    "segmentation": ("dice", "iou", "slide_dice"),
}
_MEANINGS = {
    "auc": "Chance that a positive case ranks above a negative one; 0.5 is guessing",
    "auprc": "Average precision; guessing gives the prevalence",
    "balanced_accuracy": "Share that is called right, as a mean over the classes",
    "accuracy": "Share that is called right",
    "sensitivity": "Share of the positive cases that is found",
    "specificity": "Share of the negative cases that is cleared",
    "ppv": "Share of the positive calls that is right",
    "npv": "Share of the negative calls that is right",
    "brier": "Mean squared error of the probabilities; 0 is best",
    "ece": "Mean gap between probability and outcome; a small cohort inflates it",
    "calibration_slope": "1 is best; below it the model is too sure",
    "calibration_intercept": "0 is best; above it the probabilities are too low",
    "kappa": "1 is full agreement, and 0 is chance",
    "within_one": "Share that is at most one grade off",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "r2": "Share of the variance that is explained; 0 is no better than the mean",
    "pearson": "Linear correlation",
    "spearman": "Correlation of the ranks",
    "c_index": "Chance that the higher risk has the earlier event; 0.5 is guessing",
    "dice": "Overlap with the annotation, over all pixels; 1 is best",
    "iou": "Intersection over union, over all pixels",
    "slide_dice": "Each case counts alike, whatever its area",
}


def write_report(path: Path, report: Report) -> None:
    # A file's name that is not valid Unicode reaches Python as lone surrogates.
    write_together({path: render(report).encode(errors="replace")})


def render(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "thousands": "{:,}".format,
        "name": lambda key: NAMES[key][0].upper() + NAMES[key][1:],
        "meaning": _MEANINGS.__getitem__,
        "main_keys": _main_keys,
        "largest": _largest,
        "bars": _bars,
        "charts": charts.result_charts,
        "thumbnail": pictures.thumbnail,
        "p": text.format_p,
        "threshold": text.format_threshold,
        "setting": _setting,
    }
    environment.globals |= {"AT_THRESHOLD": text.AT_THRESHOLD, "MOST_CLASSES": MOST_CLASSES}
    return environment.get_template("page.html").render(
        report=report,
        summary=_summary(report.results),
        kinds={result.scores.kind for result in report.results},
        cohort=cohort_table(report.cohort) if report.cohort else None,
        learning=charts.learning_charts(report.learning),
        errors=report.errors[:MOST_ERRORS],
        masks=pictures.evenly(report.masks, MOST_MASKS),
        versions=dict(_versions()),
    )


def _summary(results: Sequence[Result]) -> dict[int, Result]:
    """Returns the results of each label's first split, by their numbers."""
    first = {result.label: result.split for result in reversed(results)}
    return {at: it for at, it in enumerate(results, 1) if it.split == first[it.label]}


def _main_keys(scores: Scores) -> list[str]:
    return [key for key in _MAIN[scores.kind] if key in scores.figures]


def _largest(groups: Mapping[str, Scores]) -> dict[str, Scores]:
    kept = set(sorted(groups, key=lambda name: -groups[name].rows)[:MOST_GROUPS])
    return {name: scores for name, scores in groups.items() if name in kept}


def _bars(estimates: Iterable[Estimate]) -> list[list[float] | None]:
    """Returns each one's low end, value and high end for a forest plot, in percent of one scale."""
    spans = np.array([(it.low, it.value, it.high) for it in estimates], float)
    spans = np.where(np.isnan(spans), spans[:, 1:2], spans)
    if len(ends := spans[~np.isnan(spans)]):
        spans = (100 * (spans - ends.min()) / (np.ptp(ends) or 1)).round(1)
    return [None if np.isnan(span).any() else span.tolist() for span in spans]


def _setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _versions() -> Iterator[tuple[str, str]]:
    yield "Python", platform.python_version()
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            yield name, version(name)

"""The figures of a study, with 95% intervals that count patients and not slides.

A record of `Predictions` holds the truth and a model's output for one label. `score` turns it into
`Scores`, and `compare` tests it against another model's.
"""

from snugfit.slides.metrics.classification import Classification, log_odds
from snugfit.slides.metrics.grading import Grading
from snugfit.slides.metrics.predictions import Predictions
from snugfit.slides.metrics.records import Difference, Estimate, Scores, as_json
from snugfit.slides.metrics.regression import Regression
from snugfit.slides.metrics.scoring import compare, score, score_by
from snugfit.slides.metrics.segmentation import Segmentation
from snugfit.slides.metrics.survival import Survival
from snugfit.slides.metrics.text import NAMES, describe, describe_comparison

__all__ = [
    "NAMES",
    "Classification",
    "Difference",
    "Estimate",
    "Grading",
    "Predictions",
    "Regression",
    "Scores",
    "Segmentation",
    "Survival",
    "as_json",
    "compare",
    "describe",
    "describe_comparison",
    "log_odds",
    "score",
    "score_by",
]

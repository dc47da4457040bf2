"""A number for each slide."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import r2_score

from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import Bootstrap, Draws, Metric, Statistic
from snugfit.slides.metrics.means import DEVIATIONS, OUTLIERS, measurement
from snugfit.slides.metrics.predictions import Column, Metrics, Predictions, Thresholds
from snugfit.slides.metrics.records import Array, Curve

_PRIOR = *OUTLIERS, *OUTLIERS


@dataclass(frozen=True, eq=False)
class Regression(Predictions):
    truth: Column  # or NaN
    predicted: Column

    KIND = "regression"
    HEADLINE = "r2"
    LABELS: ClassVar = {"truth": float}
    OUTPUT = "predicted", float

    def is_labelled(self) -> Array:
        return np.isfinite(self.truth)  # type: ignore[no-any-return]

    def metrics(self, thresholds: Thresholds) -> Metrics:
        errors = self._errors()
        # The square of a normal error of three standard deviations is about six of its own out.
        mse = measurement(errors**2, deviations=2 * DEVIATIONS)
        rmse = replace(mse, value=mse.value**0.5, resampled=lambda it: mse.resampled(it) ** 0.5)
        metrics: Metrics = {"mae": measurement(errors), "rmse": rmse}
        if not np.ptp(self.truth):
            return dict.fromkeys(["r2", "pearson", "spearman"], "only one true value") | metrics
        return {"r2": self._r2(), **self._correlations(), **metrics}

    def details(self, thresholds: Thresholds, bootstrap: Bootstrap) -> dict[str, Any]:
        return {"scatter": Curve(self.truth, self.predicted)}

    def _errors(self) -> Array:
        return np.abs(self.truth - self.predicted)  # type: ignore[no-any-return]

    def _r2(self) -> Metric:
        """The prior's patients are outliers in how far they move the logarithm of 1 - R2."""
        truth, squares = self.truth - self.truth.mean(), self._errors() ** 2
        influence = squares / (squares.mean() or 1) - truth**2 / truth.var()
        shifts = np.append(np.zeros(len(self)), DEVIATIONS * influence.std())

        def resampled(draws: Draws) -> Array:
            mean, square, error = (
                weighted.mean(it, draws.weights) for it in (truth, truth**2, squares)
            )
            shift = weighted.mean(shifts, draws.with_prior(OUTLIERS))
            return 1 - error / (square - mean**2) * np.exp(shift)  # type: ignore[no-any-return]

        return _metric(r2_score(self.truth, self.predicted), resampled)

    def _correlations(self) -> Metrics:
        if not np.ptp(self.predicted):
            return dict.fromkeys(["pearson", "spearman"], "only one predicted value")
        x, y = ((it - it.mean()) / it.std() for it in (self.truth, self.predicted))
        r, rho = pearsonr(x, y).statistic, spearmanr(self.truth, self.predicted).statistic
        # The prior's patients are outliers along the diagonal, and across it.
        along, across = np.kron(np.diag([(x + y).std(), (x - y).std()]), DEVIATIONS)
        x, y = np.append(x, (along + across) / 2), np.append(y, (along - across) / 2)

        def pearson(draws: Draws) -> Array:
            return weighted.correlation(x[:, None], y[:, None], draws.with_prior(_PRIOR))

        def spearman(draws: Draws) -> Array:
            weights = draws.with_prior(_PRIOR)
            first, second = (weighted.ranks(it, weights) for it in (x, y))
            return weighted.correlation(first, second, weights)

        return {"pearson": _metric(r, pearson), "spearman": _metric(rho, spearman)}


def _metric(value: float, resampled: Statistic) -> Metric:
    return Metric(float(value), resampled, needs_spread=True)

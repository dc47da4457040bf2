"""Times to an event, some of them censored."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.stats import CensoredData, ecdf, logrank, rankdata

from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import Bootstrap, Draws, Metric
from snugfit.slides.metrics.predictions import Column, Metrics, Predictions, Thresholds
from snugfit.slides.metrics.records import Array, Curve, RiskGroup

_PRIOR = (
    0.125,
    0.125,
)  # patients with the first event of all: one at the highest risk, one the lowest


@dataclass(frozen=True, eq=False)
class Survival(Predictions):
    time: Column  # or NaN
    event: Column  # false if the time is censored
    risk: Column  # higher for an earlier event

    KIND = "survival"
    HEADLINE = "c_index"
    LABELS: ClassVar = {"time": float, "event": bool}
    OUTPUT = "risk", float

    def is_labelled(self) -> Array:
        return np.isfinite(self.time)  # type: ignore[no-any-return]

    def metrics(self, thresholds: Thresholds) -> Metrics:
        """Returns Harrell's C."""
        columns = self.time, self.event, self.risk
        concordant, comparable = weighted.concordance(*columns, np.ones((len(self), 1)))
        if not comparable.item():
            return {"c_index": "no patient is known to have outlived another"}

        def resampled(draws: Draws) -> Array:
            right, wrong = draws.with_prior(_PRIOR)[-2:] * draws.weights.sum(0)
            concordant, comparable = weighted.concordance(*columns, draws.weights)
            return (concordant + right) / (comparable + right + wrong)  # type: ignore[no-any-return]

        value = concordant.item() / comparable.item()
        return {"c_index": Metric(value, resampled, groups=(self.event,))}

    def details(self, thresholds: Thresholds, bootstrap: Bootstrap) -> dict[str, Any]:
        events = int(self.event.sum())
        details: dict[str, Any] = {"counts": {"events": events, "censored": len(self) - events}}
        # Both the curves' intervals and the test take each row for a person.
        if not len(patients := self.per_patient()):
            return details
        if "risk" not in thresholds:
            return details | {"risk_groups": {"all": patients._risk_group()}}
        is_high = patients.risk > thresholds["risk"]
        groups = {"low risk": patients.take(~is_high), "high risk": patients.take(is_high)}
        details["risk_groups"] = {name: it._risk_group() for name, it in groups.items() if len(it)}
        details["thresholds"] = {"risk": thresholds["risk"]}
        if all(map(len, groups.values())) and patients.event.any():
            with np.errstate(invalid="ignore", divide="ignore"):
                p_value = logrank(*(group._sample() for group in groups.values())).pvalue
            details["log_rank_p"] = float(p_value) if np.isfinite(p_value) else None
        return details

    def _choose_thresholds(self) -> dict[str, float]:
        risks = self.per_patient().risk
        return {"risk": float(np.median(risks))} if len(risks) else {}

    def _errors(self) -> Array:
        """Returns how far the rank of a row's risk is from that of its time. A censored time can
        only show that a risk was too high."""
        safety = 1 - (rankdata(self.risk) - 0.5) / len(self)
        curve = ecdf(self._sample()).cdf
        before, after = (curve.evaluate(it) for it in (np.nextafter(self.time, -1), self.time))
        too_early = np.where(self.event, safety - after, 0)
        return np.maximum(np.where(self.event, before, after) - safety, too_early)  # type: ignore[no-any-return]

    def _sample(self) -> CensoredData:
        return CensoredData.right_censored(self.time, ~self.event)

    def _risk_group(self) -> RiskGroup:
        survival = ecdf(self._sample()).sf
        with warnings.catch_warnings(action="ignore"):  # there is no interval at 0 and at 1
            band = survival.confidence_interval(method="log-log")
        steps = (np.append(1.0, it.probabilities) for it in (survival, band.low, band.high))
        return RiskGroup(Curve(np.append(0.0, survival.quantiles), *steps), self.time, self.event)

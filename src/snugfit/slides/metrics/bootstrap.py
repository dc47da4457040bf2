"""Intervals and paired tests, by a Bayesian bootstrap over patients (Rubin, 1981).

Each draw gives every patient a random weight, so no draw lacks a class. A small sample may have
missed a kind of patient altogether, so each metric adds a prior: a few pseudo-observations, which
together weigh about as much as one patient. For a proportion that is Jeffreys's interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtr, stdtrit

from snugfit.slides.metrics.records import Array, Difference, Estimate

_FEWEST_DRAWS, _MOST_DRAWS = 500, 2000
_BLOCK = 2_000_000  # weights in memory at once
FEWEST_FOR_A_SPREAD = 5  # patients
_FEWEST_IN_A_GROUP = 3  # patients, for a paired test
_LEAST_TAIL = 0.005  # in a tiny cohort the prior gives the width, and the last few draws only noise
_ROUNDING = 1e-9  # a spread of less than this share of a figure is none


class Draws(NamedTuple):
    weights: Array  # rows by draws
    rows_per_patient: float
    rng: np.random.Generator
    prior_share: float = 1.0

    def with_prior(self, patients: ArrayLike) -> Array:
        """Returns the weights, then those of pseudo-observations worth so many patients each."""
        shapes = np.asarray(patients)[:, None] * self.prior_share
        prior = self.rng.standard_gamma(shapes, (len(shapes), self.weights.shape[1]))
        return np.concatenate([self.weights, prior * self.rows_per_patient])


Statistic = Callable[[Draws], Array]


@dataclass(frozen=True)
class Metric:
    value: float
    resampled: Statistic
    sizes: Array | None = None  # how much each row counts, if not all alike
    needs_spread: bool = False  # whether its prior is scaled to the spread of the rows
    strata: int = 1  # classes that each have a mean of their own
    is_count: bool = False  # whether it counts the rows that are right
    groups: tuple[Array, ...] = ()  # masks of rows, whose sizes limit a paired test


def average(metrics: Sequence[Metric], strata: int = 1) -> Metric:
    """Returns the mean of several classes' metrics. They share one prior's weight, since their
    errors cancel in a mean and the priors' pull would not."""

    def resampled(draws: Draws) -> Array:
        shared = draws._replace(prior_share=draws.prior_share / len(metrics))
        return np.array([metric.resampled(shared) for metric in metrics]).mean(0)  # type: ignore[no-any-return]

    sizes = [it.sizes / it.sizes.sum() for it in metrics if it.sizes is not None]
    value = float(np.mean([metric.value for metric in metrics]))
    all_sizes = np.sum(sizes, 0) if sizes else None
    groups = tuple(group for metric in metrics for group in metric.groups)
    mean = replace(metrics[0], value=value, resampled=resampled)
    return replace(mean, sizes=all_sizes, strata=strata, groups=groups)


class Bootstrap:
    """The draws are seeded, and do not depend on the order of the rows."""

    def __init__(self, patients: Array) -> None:
        names, self.patient_of_row = np.unique(patients, return_inverse=True)
        self.patients, rows = len(names), max(1, len(patients))
        # A large cohort's intervals are narrow, so fewer draws place their ends as closely.
        draws = min(max(_BLOCK // rows, _FEWEST_DRAWS), _MOST_DRAWS)
        self._weights = np.random.default_rng(0).standard_exponential((self.patients, draws))
        self._blocks = -(-rows * draws // _BLOCK)

    def resample(self, statistic: Statistic, seed: int = 1, prior_share: float = 1) -> Array:
        """Returns the statistic of each draw. `seed` changes only the prior's weights."""
        rng, rows = np.random.default_rng(seed), self.patient_of_row
        blocks = np.array_split(self._weights, self._blocks, axis=1)
        draws = (Draws(it[rows], len(rows) / self.patients, rng, prior_share) for it in blocks)
        return np.concatenate([*map(statistic, draws)])

    def estimate(self, metric: Metric) -> Estimate:
        if reason := self._too_few(metric):
            return Estimate(metric.value, note=reason)
        freedom, widening = self._small_sample(metric)
        tail = ndtr(stdtrit(freedom, 0.025) * widening)  # 2.5% in a large cohort, else less
        tail = tail if metric.needs_spread else max(tail, _LEAST_TAIL)
        low, high = np.quantile(self.resample(metric.resampled), [tail, 1 - tail]).tolist()
        if not high - low > _ROUNDING * abs(metric.value):
            return Estimate(metric.value, note="it is the same for every patient")
        return Estimate(metric.value, min(low, metric.value), max(high, metric.value))

    def difference(self, first: Metric, second: Metric) -> Difference:
        """Returns a paired t-test, with the standard error of the draws' differences."""
        value, pair = first.value - second.value, (first.value, second.value)
        sizes = np.array([*map(self._patients_among, first.groups)] or [self.patients])
        if first.strata > 1:  # a mean of classes is as sure as if each had their harmonic mean
            effective, is_thin = len(sizes) ** 2 / (1 / sizes).sum(), False
        else:
            effective, is_thin = 2 * sizes.min(), sizes.min() < _FEWEST_IN_A_GROUP
        thin = f"fewer than {_FEWEST_IN_A_GROUP} patients of some outcome" if is_thin else ""
        if reason := self._too_few(first) or thin:
            return Difference(value, None, None, reason, None, *pair)
        # A count rests on the few rows where the models disagree, so each class needs a whole
        # prior. In other metrics that would drown a small, steady difference between two models.
        pairs, share = enumerate((first, second), 1), first.strata * first.is_count
        ours, theirs = (self.resample(it.resampled, seed, share) for seed, it in pairs)
        error = float(np.std(ours - theirs))
        if not error > _ROUNDING * abs(first.value):
            return Difference(value, None, None, "it is the same for every patient", None, *pair)
        freedom, widening = self._small_sample(first, effective)
        margin = float(stdtrit(freedom, 0.975)) * error * widening
        p_value = 2 * float(stdtr(freedom, -abs(value) / (error * widening)))
        return Difference(value, value - margin, value + margin, "", p_value, *pair)

    def _small_sample(self, metric: Metric, most: float = np.inf) -> tuple[float, float]:
        """Returns the degrees of freedom, from Kish's effective number of patients, and the factor
        by which the draws understate a standard error."""
        shares = np.bincount(self.patient_of_row, metric.sizes)
        freedom = max(1.0, min(float(shares.sum() ** 2 / (shares**2).sum()), most) - metric.strata)
        return freedom, (1 + (metric.strata + 1) / freedom) ** 0.5

    def _too_few(self, metric: Metric) -> str:
        fewest = FEWEST_FOR_A_SPREAD if metric.needs_spread else 2
        return f"fewer than {fewest} patients" * (self._patients_among(metric.sizes) < fewest)

    def _patients_among(self, rows: Array | None) -> int:
        return int(np.count_nonzero(np.bincount(self.patient_of_row, rows)))

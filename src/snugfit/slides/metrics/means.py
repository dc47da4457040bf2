"""Metrics that are a mean over rows, with the two kinds of prior that those take."""

import numpy as np

from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import Draws, Metric
from snugfit.slides.metrics.records import Array

JEFFREYS = 0.5, 0.5
OUTLIERS = 0.25, 0.25  # patients, so far below and above the mean:
DEVIATIONS = np.array([-3.0, 3.0])


def proportion(is_so: Array, among: Array | None = None) -> Metric:
    among = np.ones(len(is_so), bool) if among is None else among
    values, counted = np.append(is_so, [0.0, 1.0]), np.append(among, [1.0, 1.0])
    return Metric(
        float(is_so[among].mean()),
        lambda draws: weighted.mean(values, draws.with_prior(JEFFREYS), counted),
        is_count=True,
        groups=(among,),
    )


def with_extremes(values: Array) -> Metric:
    """Returns the mean of all values but the last two, which are the prior's."""
    mean = float(values[:-2].mean())
    return Metric(mean, lambda draws: weighted.mean(values, draws.with_prior(OUTLIERS)))


def measurement(
    values: Array, sizes: Array | None = None, most: float = np.inf, deviations: Array = DEVIATIONS
) -> Metric:
    """Returns the mean of values from 0 to `most`. The prior's patients are outliers."""
    sizes = np.ones(len(values)) if sizes is None else sizes.astype(np.float64)
    mean = float(np.average(values, weights=sizes))
    spread = np.average((values - mean) ** 2, weights=sizes) ** 0.5
    all_values = np.append(values, (mean + deviations * spread).clip(0, most))
    all_sizes = np.append(sizes, [sizes[sizes > 0].mean()] * 2)

    def resampled(draws: Draws) -> Array:
        return weighted.mean(all_values, draws.with_prior(OUTLIERS), all_sizes)

    return Metric(mean, resampled, sizes, needs_spread=True)

"""Whether a probability means what it says."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, stdtrit
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import FEWEST_FOR_A_SPREAD, Bootstrap, Draws
from snugfit.slides.metrics.records import Array, Curve, Estimate

BINS = 10
_PATIENTS_IN_A_BIN = 10
_PRIOR = 0.125, 0.125
_SUREST = 30.0  # log odds; beyond them a logistic regression has no gradient to follow
_TOO_FEW = f"fewer than {FEWEST_FOR_A_SPREAD} patients"


def curve(happened: Array, odds: Array, bootstrap: Bootstrap) -> Curve:
    """Returns the observed share against the mean probability, in bins with equally many rows.
    Wilson's interval of a bin counts each of its patients once."""
    bins = min(max(bootstrap.patients // _PATIENTS_IN_A_BIN, 2), BINS)
    bin_of_row = np.searchsorted(np.quantile(odds, np.arange(1, bins) / bins), odds)
    points = []
    for rows in (bin_of_row == at for at in np.unique(bin_of_row)):
        observed, patients = happened[rows].mean(), len(np.unique(bootstrap.patient_of_row[rows]))
        low, high = binomtest(round(observed * patients), patients).proportion_ci(method="wilson")
        points.append((expit(odds[rows]).mean(), observed, min(low, observed), max(high, observed)))
    return Curve(*np.transpose(points))


def expected_error(happened: Array, odds: Array, bootstrap: Bootstrap) -> Estimate:
    """Returns the expected calibration error (ECE), in bins of equal width.

    Noise in the bins only adds to it, so every draw overstates it. The lower end is therefore the
    estimate less all that noise could account for.
    """
    probability = expit(odds)
    bin_of_row = np.minimum((probability * BINS).astype(int), BINS - 1)
    residuals = happened - probability
    gaps = np.bincount(bin_of_row, residuals, BINS) / len(odds)
    value = float(np.abs(gaps).sum())
    if bootstrap.patients < FEWEST_FOR_A_SPREAD:
        return Estimate(value, note=_TOO_FEW)
    # The prior is the lowest probability and the highest, both wrong.
    ends = [odds.argmin(), odds.argmax()]
    all_bins = np.append(bin_of_row, bin_of_row[ends])
    all_residuals = np.append(residuals, [1, 0] - probability[ends])

    def resampled(draws: Draws) -> Array:
        weights = draws.with_prior(_PRIOR)
        return (weighted.totals(all_bins, BINS, weights, all_residuals) / weights.sum(0)).T  # type: ignore[no-any-return]

    drawn = bootstrap.resample(resampled)
    noise = float(np.quantile(np.abs(drawn - gaps).sum(1), 0.975))
    margin = float(stdtrit(bootstrap.patients - 1, 0.975) * np.abs(drawn).sum(1).std())
    return Estimate(value, max(0.0, value - noise), min(1.0, value + margin))


def slope_and_intercept(happened: Array, odds: Array, bootstrap: Bootstrap) -> dict[str, Estimate]:
    """Returns the slope of a logistic regression on the log odds, and its intercept when the slope
    is held at 1. They are 1 and 0 if the model is calibrated."""
    odds = odds.clip(-_SUREST, _SUREST)
    slope = intercept = Estimate(note="only one class")
    if 0 < happened.sum() < len(happened):
        reach = 2 * _SUREST
        shift = brentq(lambda shift: (expit(odds + shift) - happened).sum(), -reach, reach)
        intercept = _wald(shift, np.ones((len(odds), 1)), happened, expit(odds + shift), bootstrap)
        inside, outside = odds[happened], odds[~happened]
        slope = Estimate(note="the classes do not overlap")
        if inside.min() < outside.max() and outside.min() < inside.max():
            slope = _slope(happened, odds, bootstrap)
    return {"calibration_slope": slope, "calibration_intercept": intercept}


def _slope(happened: Array, odds: Array, bootstrap: Bootstrap) -> Estimate:
    standard = ((odds - odds.mean()) / odds.std())[:, None]
    model = LogisticRegression(C=np.inf, tol=1e-9, max_iter=1000).fit(standard, happened)
    design = np.column_stack([odds - odds.mean(), np.ones(len(odds))])
    fitted = expit(model.decision_function(standard))
    return _wald(model.coef_.item() / odds.std(), design, happened, fitted, bootstrap)


def _wald(
    value: float, design: Array, happened: Array, fitted: Array, bootstrap: Bootstrap
) -> Estimate:
    """Returns the interval of a regression's first coefficient. The variance is the cluster-robust
    one, or the model's own where few patients make that one larger."""
    if (patients := bootstrap.patients) < FEWEST_FOR_A_SPREAD:
        return Estimate(float(value), note=_TOO_FEW)
    covariance = np.linalg.pinv(design.T * (fitted * (1 - fitted)) @ design, rcond=0)
    scores = weighted.totals(bootstrap.patient_of_row, patients, design, happened - fitted)
    robust = ((scores @ covariance[0]) ** 2).sum() * patients / (patients - 1)
    margin = stdtrit(patients - 1, 0.975) * max(robust, covariance[0, 0]) ** 0.5
    return Estimate(float(value), float(value - margin), float(value + margin))

"""Simulated cohorts for each kind of task. A patient's slides share a label and half their noise.

Each function takes a generator and a number of patients, and returns the predictions of a model.
`qualities` has one entry for each model; they see the same patients, and share half their noise.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, ndtri

from snugfit.slides import metrics


def patients_of_slides(rng: np.random.Generator, patients: int, most_slides: int) -> np.ndarray:
    return np.repeat(np.arange(patients), rng.integers(1, most_slides + 1, patients))


def noises(rng: np.random.Generator, owner: np.ndarray, models: int, *shape: int) -> np.ndarray:
    """Returns standard normal noise, by model and slide."""
    sizes = (models + 1, owner[-1] + 1, *shape), (models + 1, len(owner), *shape)
    parts = (rng.normal(size=sizes[0])[:, owner] + rng.normal(size=sizes[1])) / 2
    return parts[0] + parts[1:]


def binary(
    rng, patients, qualities: Sequence[float], slides=1, prevalence=0.5, sureness=1.0, missed=0.0
):
    """The quality is the AUC. The probabilities are calibrated if `sureness` is 1.
    The share `missed` of the positive patients look even less so than the negative ones."""
    owner = patients_of_slides(rng, patients, slides)
    truth = (rng.random(patients) < prevalence)[owner].astype(int)
    looks = np.where((rng.random(patients) < missed)[owner] & (truth == 1), -1, truth)
    for auc, noise in zip(qualities, noises(rng, owner, len(qualities)), strict=True):
        gap = 2**0.5 * ndtri(auc)
        odds = gap * (noise + gap * (looks - 0.5)) + np.log(prevalence / (1 - prevalence))
        logits = np.column_stack([0 * odds, sureness * odds])
        yield metrics.Classification(owner, truth, logits, ["no", "yes"])


def classes(rng, patients, qualities: Sequence[float], slides=1, shares=(1 / 3,) * 3):
    """The quality is the lead of the true class's logit, in standard deviations."""
    owner, count = patients_of_slides(rng, patients, slides), len(shares)
    truth = rng.choice(count, patients, p=shares)[owner]
    for lead, noise in zip(qualities, noises(rng, owner, len(qualities), count), strict=True):
        logits = lead * (noise + lead * np.eye(count)[truth]) + np.log(shares)
        yield metrics.Classification(owner, truth, logits, [*"abcdefgh"[:count]])


def grades(rng, patients, qualities: Sequence[float], slides=1, count=5):
    """The quality is one over the noise, in grades."""
    owner = patients_of_slides(rng, patients, slides)
    truth = rng.integers(count, size=patients)[owner]
    for quality, noise in zip(qualities, noises(rng, owner, len(qualities)), strict=True):
        predicted = np.rint(truth + noise / quality).clip(0, count - 1)
        yield metrics.Grading(owner, truth, predicted, [*map(str, range(count))])


def numbers(rng, patients, qualities: Sequence[float], slides=1, freedom=None):
    """The quality is the correlation. With `freedom`, the errors have Student's heavy tails."""
    owner = patients_of_slides(rng, patients, slides)
    truth = rng.normal(size=patients)[owner]
    scale = ((freedom - 2) / rng.chisquare(freedom, patients))[owner] ** 0.5 if freedom else 1
    for r, noise in zip(qualities, noises(rng, owner, len(qualities)), strict=True):
        predicted = r * (r * truth + (1 - r**2) ** 0.5 * noise * scale)
        yield metrics.Regression(owner, 50 + 10 * truth, 50 + 10 * predicted)


def survival(rng, patients, qualities: Sequence[float], slides=1, effect=1.0, censoring=0.4):
    """The quality is the correlation of the risk with the log hazard, whose spread is `effect`."""
    owner, cause = patients_of_slides(rng, patients, slides), rng.normal(size=patients)
    death = rng.exponential(np.exp(-effect * cause))
    loss = rng.exponential(1 / censoring, patients)
    time, event = np.minimum(death, loss)[owner], (death <= loss)[owner]
    for r, noise in zip(qualities, noises(rng, owner, len(qualities)), strict=True):
        yield metrics.Survival(owner, time, event, r * cause[owner] + (1 - r**2) ** 0.5 * noise)


def masks(rng, patients, qualities: Sequence[float], slides=1, spread=0.5, areas=0.5):
    """The quality is the log odds of a typical slide's Dice, and `spread` their deviation.
    `areas` is the deviation of the logarithm of the tumour's area."""
    owner = patients_of_slides(rng, patients, slides)
    area = 1e5 * rng.lognormal(0, areas, patients)[owner]
    for quality, noise in zip(qualities, noises(rng, owner, len(qualities)), strict=True):
        found = area * expit(quality + spread * noise)
        confusion = np.stack([10 * area, area - found, area - found, found], 1)
        yield metrics.Segmentation(owner, confusion.reshape(-1, 2, 2), ["rest", "tumour"])

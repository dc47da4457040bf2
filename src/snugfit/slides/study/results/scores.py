"""The area under the ROC curve, and how sure it is."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import log_softmax
from scipy.stats import rankdata

_RESAMPLES = 2000
_Z = 1.959964  # standard deviations that hold 95%


def auc(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Returns the mean AUC of each class that occurs against the rest."""
    ranks = rankdata(log_odds(logits), axis=0)
    areas = []
    for label in np.unique(labels):
        inside, outside = (labels == label).sum(), (labels != label).sum()
        wins = ranks[labels == label, label].sum() - inside * (inside + 1) / 2
        areas.append(wins / (inside * outside))
    return float(np.mean(areas))


def log_odds(logits: NDArray[Any]) -> NDArray[Any]:
    """Returns log odds along the last axis. Unlike probabilities, they do not round to a tie when
    they are large."""
    logs = log_softmax(logits.astype(np.float64), axis=-1)
    others = (np.delete(logs, at, axis=-1) for at in range(logs.shape[-1]))
    return logs - np.stack([np.logaddexp.reduce(rest, axis=-1) for rest in others], axis=-1)  # type: ignore[no-any-return]


def interval(logits: NDArray[Any], labels: NDArray[Any], patients: Sequence[str]) -> list[float]:
    """Returns a 95% interval of the AUC, which spans those of two methods.

    A bootstrap sees no doubt where all slides are ranked right or all are tied, and too little
    with few patients. A score interval does, but assumes how the scores are spread.
    """
    counts = Counter(label for label, _ in set(zip(labels.tolist(), patients, strict=True)))
    area = auc(logits, labels)
    ends = *_score_interval(area, counts), *_bootstrap(logits, labels, patients)
    # A kind of patient that the model gets wholly wrong, or right, may have been missed by chance.
    seen = 0.05 ** (1 / (min(counts.values()) * (len(counts) - 1)))
    return [min(*ends, area * seen), max(*ends, 1 - (1 - area) * seen)]


def _score_interval(area: float, patients: Counter[int]) -> tuple[float, float]:
    """Returns the true AUCs from which `area` is `_Z` of their own standard deviations away.

    That is Wilson's construction, with Hanley and McNeil's variance, as Newcombe (2006) has it.
    """
    inside = np.array([*patients.values()])
    outside, mean_size = inside.sum() - inside, inside.sum() / 2

    def excess(true: float) -> float:
        spread = 1 + (mean_size - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        # The areas of two classes are one and the same, so a mean of K has K - 1 to average.
        variance = true * (1 - true) * np.mean(spread / (inside * outside)) / (len(inside) - 1)
        return float((true - area) ** 2 - _Z**2 * variance)

    middle = min(max(area, 1e-9), 1 - 1e-9)  # 0 and 1 are roots themselves
    low, high = (end if abs(end - area) < 1e-9 else brentq(excess, end, middle) for end in (0, 1))
    return float(low), float(high)


def _bootstrap(logits: NDArray[Any], labels: NDArray[Any], patients: Sequence[str]) -> list[float]:
    """Draws whole patients, and keeps the mix of their classes."""
    slides, strata = defaultdict(list), defaultdict(list)
    for at, patient in enumerate(patients):
        slides[patient].append(at)
    for members in slides.values():
        strata[frozenset(labels[members].tolist())].append(members)
    rng, areas = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        drawn = (s[n] for s in strata.values() for n in rng.integers(len(s), size=len(s)))
        chosen = [at for members in drawn for at in members]
        areas.append(auc(logits[chosen], labels[chosen]))
    return np.percentile(areas, [2.5, 97.5]).tolist()  # type: ignore[no-any-return]

"""The area under the ROC curve, and how sure it is."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from scipy.stats import rankdata

_RESAMPLES = 2000


def auc(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Of each class that occurs against the rest, averaged."""
    ranks = rankdata(log_odds(logits), axis=0)
    areas = []
    for label in np.unique(labels):
        inside, outside = (labels == label).sum(), (labels != label).sum()
        wins = ranks[labels == label, label].sum() - inside * (inside + 1) / 2
        areas.append(wins / (inside * outside))
    return float(np.mean(areas))


def log_odds(logits: NDArray[Any]) -> NDArray[Any]:
    """Along the last axis. Unlike probabilities, they do not round to a tie when they are large."""
    logs = log_softmax(logits.astype(np.float64), axis=-1)
    others = (np.delete(logs, at, axis=-1) for at in range(logs.shape[-1]))
    return logs - np.stack([np.logaddexp.reduce(rest, axis=-1) for rest in others], axis=-1)  # type: ignore[no-any-return]


def interval(logits: NDArray[Any], labels: NDArray[Any], patients: Sequence[str]) -> list[float]:
    """95%, by a bootstrap that draws whole patients and keeps the mix of their classes."""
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

"""Statistics under many sets of weights at once, which no library computes.

`weights` is rows by draws, and each result has one value for each draw.
"""

import numpy as np
from scipy.sparse import csr_array

from snugfit.slides.metrics.records import Array

_DENSE = 256  # rows whose pairs are quicker to count in a matrix than by sorting


def totals(group_of_row: Array, groups: int, weights: Array, factors: Array | None = None) -> Array:
    """Returns the sum of each group's weights, each times its row's factor."""
    rows = len(group_of_row)
    factors = np.ones(rows) if factors is None else factors.astype(np.float64)
    return csr_array((factors, (group_of_row, np.arange(rows))), (groups, rows)) @ weights  # type: ignore[no-any-return]


def mean(values: Array, weights: Array, sizes: Array | None = None) -> Array:
    sizes = np.ones(len(values)) if sizes is None else sizes
    return (values * sizes) @ weights / (sizes @ weights)


def ranks(values: Array, weights: Array) -> Array:
    """Returns for each row the weight of the rows with a lower value, and half that of its ties."""
    levels, level_of_row = np.unique(values, return_inverse=True)
    tied = totals(level_of_row, len(levels), weights)
    return (tied.cumsum(0) - tied / 2)[level_of_row]  # type: ignore[no-any-return]


def auc(is_positive: Array, scores: Array, weights: Array) -> Array:
    positives, negatives = is_positive @ weights, ~is_positive @ weights
    return _wins(scores, is_positive, ~is_positive, weights) / (positives * negatives)  # type: ignore[no-any-return]


def average_precision(is_positive: Array, scores: Array, weights: Array) -> Array:
    levels = np.unique(-scores[is_positive])
    level_of_row = np.searchsorted(levels, -scores)
    hits = totals(level_of_row, len(levels) + 1, weights, is_positive)[:-1]
    called = totals(level_of_row, len(levels) + 1, weights)[:-1].cumsum(0)
    precision = np.divide(hits.cumsum(0), called, out=np.zeros_like(hits), where=called > 0)
    return (hits * precision).sum(0) / hits.sum(0)  # type: ignore[no-any-return]


def correlation(x: Array, y: Array, weights: Array) -> Array:
    """Returns Pearson's r. `x` and `y` have a column for each draw, or one for all."""
    shares = weights / weights.sum(0)
    x, y = (it - (it * shares).sum(0) for it in (x, y))
    xy, xx, yy = (np.einsum("ij,ij,ij->j", a, b, shares) for a, b in ((x, y), (x, x), (y, y)))
    return (xy / np.sqrt(xx * yy)).clip(-1, 1)  # type: ignore[no-any-return]


def quadratic_kappa(truth: Array, predicted: Array, weights: Array) -> Array:
    squares = mean(truth**2 + predicted**2, weights)
    by_chance = squares - 2 * mean(truth, weights) * mean(predicted, weights)
    return 1 - mean((truth - predicted) ** 2, weights) / by_chance  # type: ignore[no-any-return]


def concordance(time: Array, event: Array, risk: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the weight of the pairs that `risk` puts in the right order, and of all whose order
    is known. Who is censored at the time of an event has outlived it."""
    place = 2 * np.unique(time, return_inverse=True)[1] + ~event
    at_place = totals(place, place.max() + 1, weights)
    later = at_place[:0:-1].cumsum(0)[::-1]
    order = np.argsort(place)
    concordant = _concordant(place[order], event[order], risk[order], weights[order])
    return concordant, (at_place[:-1:2] * later[::2]).sum(0)


def _concordant(place: Array, event: Array, risk: Array, weights: Array) -> Array:
    """Splits the rows, which are in order of time, as a merge sort does."""
    if len(place) <= _DENSE:
        wins = (1 + np.sign(risk[event, None] - risk)) / 2 * (place[event, None] < place)
        return (weights[event] * (wins @ weights)).sum(0)  # type: ignore[no-any-return]
    if not len(cuts := np.flatnonzero(np.diff(place)) + 1):
        return np.zeros(weights.shape[1])
    is_late = np.arange(len(place)) >= (cut := cuts[np.abs(cuts - len(place) // 2).argmin()])
    early, late = (
        _concordant(place[half], event[half], risk[half], weights[half])
        for half in (slice(cut), slice(cut, None))
    )
    return early + late + _wins(risk, event & ~is_late, is_late, weights)  # type: ignore[no-any-return]


def _wins(scores: Array, is_first: Array, is_second: Array, weights: Array) -> Array:
    """Returns the weight of the pairs in which the first scores higher. A tie counts half."""
    levels = np.unique(scores[is_first])
    # Odd places are the first's levels, and even ones the gaps between them.
    place = np.searchsorted(levels, scores) + np.searchsorted(levels, scores, "right")
    firsts = totals(place[is_first] // 2, len(levels), weights[is_first])
    seconds = totals(place, 2 * len(levels) + 1, weights, is_second)
    gaps, ties = seconds[:-1:2], seconds[1::2]
    return (firsts * ((gaps + ties).cumsum(0) - ties / 2)).sum(0)  # type: ignore[no-any-return]

"""Divides slides into training, validation and test sets, with each patient in one of them."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from snugfit.slides.study.sheets.rows import Row, patient_of

_PARTS = 5  # if the sheet has no splits, one of these is for validation

Strata = Sequence[Sequence[Hashable]]  # for each row, what the splits should have alike


class Split(NamedTuple):
    """Indices of rows."""

    train: list[int]
    valid: list[int]


def divide(
    rows: Sequence[Row],
    folds: int,
    seed: int,
    strata: Strata | None = None,
    sites: Sequence[str] | None = None,
) -> list[Split]:
    """Returns a split for each model. With folds, all but the test set takes turns to validate.

    With `sites`, one for each row, a site is never on both sides.
    """
    pool = [at for at, row in enumerate(rows) if row.split != "test"]
    strata = strata or [[*enumerate(row.labels)] or [None] for row in rows]
    if folds == 1 and any(row.split for row in rows):
        held_out = [{at for at in pool if rows[at].split == "valid"}]
    else:
        groups = _groups(rows, pool, sites)
        held_out = _stratified(groups, strata, _PARTS if folds == 1 else folds, seed)
        if sites and folds == 1:  # sites are large, so the parts are uneven
            held_out.sort(key=lambda part: _unfitness(part, pool, strata))
    return [Split([at for at in pool if at not in part], sorted(part)) for part in held_out[:folds]]


def _groups(rows: Sequence[Row], pool: list[int], sites: Sequence[str] | None) -> list[list[int]]:
    """Returns the rows that stay together. A patient who was seen at two sites joins them."""
    joined, first = DisjointSet(pool), dict[tuple[str, str], int]()
    for at in pool:
        joined.merge(at, first.setdefault(("patient", patient_of(rows[at])), at))
        if sites:
            joined.merge(at, first.setdefault(("site", sites[at]), at))
    return sorted(map(sorted, joined.subsets()))


def _stratified(groups: list[list[int]], strata: Strata, count: int, seed: int) -> list[set[int]]:
    """Divides groups into `count` parts. Each goes to the part that has least of its strata so far.

    Unlike scikit-learn's `StratifiedGroupKFold`, this lets a row be in several strata.
    """
    totals = Counter(stratum for group in groups for at in group for stratum in strata[at])
    random.Random(seed).shuffle(groups)
    parts, held = [set[int]() for _ in range(count)], [Counter[Hashable]() for _ in range(count)]
    for group in sorted(groups, key=len, reverse=True):
        own = Counter(stratum for at in group for stratum in strata[at])
        loads = [sum(n * it[name] / totals[name] ** 2 for name, n in own.items()) for it in held]
        emptiest = loads.index(min(loads))
        parts[emptiest].update(group)
        held[emptiest].update(own)
    return parts


def _unfitness(part: set[int], pool: list[int], strata: Strata) -> tuple[int, float]:
    """Returns a key that is lowest for the best part to validate on: both sides have all strata,
    and it is near a fifth."""
    sides = part, [at for at in pool if at not in part]
    present = sum(len({stratum for at in side for stratum in strata[at]}) for side in sides)
    return -present, abs(len(part) - len(pool) / _PARTS)


def named_sets(rows: Sequence[Row], splits: Sequence[Split]) -> dict[str, list[int]]:
    sets = {"the test split": [at for at, row in enumerate(rows) if row.split == "test"]}
    for number, split in enumerate(splits, 1):
        fold = f" of fold {number}" * (len(splits) > 1)
        sets |= {f"the train split{fold}": split.train, f"the valid split{fold}": split.valid}
    return sets


def crossings(
    rows: Sequence[Row], splits: Sequence[Split], sites: Sequence[str] | None = None
) -> list[str]:
    """Returns a problem for each patient and each site that the sheet puts in two splits."""
    places = defaultdict(set)
    for at, row in enumerate(rows):
        place = "train" if len(splits) > 1 and row.split == "valid" else row.split
        places[f"patient {row.patient!r}" if row.patient else f"the slide {row.slide!r}"].add(place)
        if sites:
            places[f"the site {sites[at]!r}"].add(place)
    return [
        f"{who} is in two splits: {' and '.join(sorted(names - {''}))}"
        for who, names in places.items()
        if len(names - {""}) > 1
    ]

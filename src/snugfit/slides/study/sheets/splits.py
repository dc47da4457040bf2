"""Divides slides into training, validation and test sets, with each patient in one of them."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from snugfit.slides.study.sheets.rows import Row

_PARTS = 5  # if the sheet has no splits, one of these is for validation


class Split(NamedTuple):
    """Indices of rows."""

    train: list[int]
    valid: list[int]


def patient_of(row: Row) -> str:
    return row.patient or f"/{row.slide}"


def divide(rows: Sequence[Row], folds: int, seed: int) -> list[Split]:
    """Returns a split for each model. With folds, all but the test set takes turns to validate."""
    pool = [at for at, row in enumerate(rows) if row.split != "test"]
    if folds == 1 and any(row.split for row in rows):
        held_out = [{at for at in pool if rows[at].split == "valid"}]
    else:
        held_out = _stratified(rows, pool, _PARTS if folds == 1 else folds, seed)[:folds]
    return [Split([at for at in pool if at not in part], sorted(part)) for part in held_out]


def _stratified(rows: Sequence[Row], pool: list[int], count: int, seed: int) -> list[set[int]]:
    """Divides patients into `count` parts. Each patient goes to the part that has least of that
    patient's classes so far."""
    patients = defaultdict(list)
    for at in pool:
        patients[patient_of(rows[at])].append(at)
    groups = list(patients.values())
    random.Random(seed).shuffle(groups)
    parts, held = [set[int]() for _ in range(count)], [Counter[str]() for _ in range(count)]
    for group in sorted(groups, key=len, reverse=True):
        labels = [rows[at].label for at in group]
        loads = [sum(counts[label] for label in labels) for counts in held]
        emptiest = loads.index(min(loads))
        parts[emptiest].update(group)
        held[emptiest].update(labels)
    return parts


def split_problems(rows: Sequence[Row], splits: Sequence[Split]) -> list[str]:
    classes, problems = {row.label for row in rows}, []
    if len(classes) < 2:
        return [f"all slides have one class, {min(classes)!r}"] if classes else []
    places = defaultdict(set)
    for row in rows:
        is_pooled = len(splits) > 1 and row.split == "valid"
        places[patient_of(row)].add("train" if is_pooled else row.split)
    for patient, names in places.items():
        if len(names := names - {""}) > 1:
            who = f"the slide {patient[1:]!r}" if patient[0] == "/" else f"patient {patient!r}"
            problems.append(f"{who} is in two splits: {' and '.join(sorted(names))}")
    sets = {"the test split": [at for at, row in enumerate(rows) if row.split == "test"]}
    for number, split in enumerate(splits, 1):
        fold = f" of fold {number}" * (len(splits) > 1)
        sets |= {f"the train split{fold}": split.train, f"the valid split{fold}": split.valid}
    for name, members in sets.items():
        present, is_training = {rows[at].label for at in members}, "train" in name
        if len(present) == 1:
            problems.append(f"{name} has only one class, {min(present)!r}")
        elif present != classes and (is_training or ("fold" in name and not present)):
            problems.append(
                f"{name} has no slide of {', '.join(map(repr, sorted(classes - present)))}"
            )
    return problems

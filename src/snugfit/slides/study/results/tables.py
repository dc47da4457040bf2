"""The predictions for a set of slides, by slide and by patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.distributed.group.world import World
from snugfit.files import write_text
from snugfit.slides.study.cohorts.cohort import Bag, Cohort, shared_truth
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.slides.study.results.predictions import Predictor
from snugfit.slides.study.sheets.rows import patient_of
from snugfit.slides.study.tasks.target import Array
from snugfit.slides.study.tasks.task import Task
from snugfit.tables import csv_line

SLIDES, PATIENTS = "slides", "patients"


@dataclass(frozen=True)
class Table:
    """A row for each slide, or for each patient."""

    task: Task
    cohort: Cohort
    members: list[Bag]  # of the cohort
    truth: Array
    predictions: list[Array]  # for each target

    def record(self, about: int) -> Any:
        """Returns what `snugfit.slides.metrics` takes, for one target."""
        target, truth = list(self.task.truths(self.truth))[about]
        patients = [patient_of(self.cohort.rows[bag[0]]) for bag in self.members]
        return target.record(patients, truth, self.predictions[about])

    def values(self, column: Sequence[str]) -> list[str]:
        """Returns a column of the cohort, such as the site. A patient may have several values."""
        return [" + ".join(sorted({column[at] for at in bag})) for bag in self.members]

    def lines(self, unit: str, *more: str) -> list[str]:
        lines = []
        for at, bag in enumerate(self.members):
            row = self.cohort.rows[bag[0]]
            name = row.slide if unit == SLIDES else row.patient or row.slide
            shown = (it.shown(own).values() for it, own in self.task.truths(self.truth[at]))
            truth = [cell for cells in shown for cell in cells]
            lines.append(
                prediction_line(self.task, name, [it[at] for it in self.predictions], *truth, *more)
            )
        return lines


Tables = dict[str, Table]  # by unit


def predict_tables(
    predictor: Predictor,
    cohort: Cohort,
    truth: Array,
    members: Sequence[int],
    world: World,
    folds: dict[int, int] | None = None,
) -> Tables:
    """Predicts rows of a cohort, each by the fold that `folds` gives for it, or by all of them.

    A patient's prediction is that of their bag, or else the mean of their slides'.
    """
    task, by_patient = predictor.run.task, predictor.run.by_patient
    bags, patients = cohort.bags(members, by_patient), cohort.bags(members, True)

    def predict(bag: Bag) -> list[Array]:
        name, own = cohort.rows[bag[0]].slide, folds and [folds[bag[0]]]
        return predictor.predict(name, list(map(cohort.source, bag)), own or None)

    found = list(map_over_ranks(world, "predicting", predict, bags))
    place = {at: number for number, at in enumerate(chain.from_iterable(bags))}
    slides = [[at] for at in members]  # in an order that does not depend on the bags
    of_slides, of_patients = [], []
    for target, parts in zip(task.targets, zip(*found, strict=True), strict=True):
        each = np.concatenate([part[1:] if len(part) > 2 else part[:1] for part in parts])
        of_slides.append(each[[place[at] for at in members]])
        means = (target.mean(each[[place[at] for at in bag]]) for bag in patients)
        of_patients.append(np.stack([part[0] for part in parts] if by_patient else list(means)))
    return {
        unit: Table(task, cohort, rows, shared_truth(truth, rows), predictions)
        for unit, rows, predictions in (
            (SLIDES, slides, of_slides),
            (PATIENTS, patients, of_patients),
        )
    }


def header_line(task: Task, first: str = "slide", with_truth: bool = False, *more: str) -> str:
    is_alone = len(task.targets) == 1
    names = [name for target in task.targets for name in target.header(is_alone)]
    truth = ["truth"] if len(task.columns) == 1 else [f"truth_{name}" for name in task.columns]
    return csv_line([first, *names, *truth * with_truth, *more])


def prediction_line(task: Task, name: str, predictions: Sequence[Array], *more: object) -> str:
    pairs = zip(task.targets, predictions, strict=True)
    return csv_line([name, *(cell for target, own in pairs for cell in target.cells(own)), *more])


def is_of_predictions(columns: Sequence[str]) -> bool:
    """Returns whether a sheet with these columns is one that `header_line` began."""
    is_of_classes = [name[:2] for name in columns[2:4]] == ["p_"] * 2
    second = "".join(columns[1:2])
    return is_of_classes or second.startswith("predicted_") or list(columns[1:]) == ["risk"]


def write_tables(folder: Path, task: Task, splits: dict[str, Tables], with_splits: bool) -> None:
    """Writes `predictions.csv`, and the same for each patient as `patients.csv`."""
    for unit, first, name in (SLIDES, "slide", "predictions"), (PATIENTS, "patient", "patients"):
        lines = [header_line(task, first, True, *["split"] * with_splits)]
        for split, tables in splits.items():
            lines += tables[unit].lines(unit, *[split] * with_splits)
        write_text(folder / f"{name}.csv", "".join(lines))

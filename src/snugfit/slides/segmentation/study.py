"""Checks a sheet for training, and finds its classes, its splits and its regions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snugfit.slides.segmentation.classes import MOST_CLASSES, ClassRules
from snugfit.slides.segmentation.cohort import COLUMN, AnnotatedCohort, doubts, open_cohort
from snugfit.slides.segmentation.regions import Region, regions_of
from snugfit.slides.segmentation.run import Settings
from snugfit.slides.study.cohorts.checking import refuse
from snugfit.slides.study.cohorts.cohort import in_order
from snugfit.slides.study.cohorts.leaks import Record
from snugfit.slides.study.mapping import map_in_threads
from snugfit.slides.study.sheets.rows import folded
from snugfit.slides.study.sheets.sheet import read_sheet
from snugfit.slides.study.sheets.splits import crossings, divide

SPLITS = "train", "valid", "test"


@dataclass(frozen=True)
class Study:
    cohort: AnnotatedCohort
    classes: list[str]  # the first is the background
    splits: list[str]  # of each row
    regions: list[list[Region]]  # of each row, unless it is for the test
    notes: list[str]  # how the sheet was understood

    def members(self, split: str) -> list[int]:
        return [at for at, name in enumerate(self.splits) if name == split]

    def regions_in(self, split: str) -> list[Region]:
        return [region for at in self.members(split) for region in self.regions[at]]

    def areas(self, split: str) -> NDArray[np.int64]:
        """Returns the pixels of each class on the masks."""
        counts = (it.counts[: len(self.classes)] for it in self.regions_in(split))
        return sum(counts, np.zeros(len(self.classes), np.int64))

    def records(self) -> list[Record]:
        return [
            record | {"split": split, "annotation_digest": self.cohort.annotation_digest(at)}
            for at, (record, split) in enumerate(zip(self.cohort.records, self.splits, strict=True))
        ]

    def describe(self) -> list[str]:
        train, valid, test = (len(self.members(split)) for split in SPLITS)
        areas, checked = self.areas("train"), self.cohort.checked
        shares = (
            f"{n / areas.sum():.1%} {name!r}" for name, n in zip(self.classes, areas, strict=True)
        )
        scale = f"{checked.mpp:.3g} microns per pixel" if checked.mpp else "not stated"
        return [
            f"slides: {train} to train, {valid} to validate, {test} to test",
            *self.notes,
            f"labels to train on: {', '.join(shares)}, in {len(self.regions_in('train'))} regions",
            f"scale: {scale}",
            *[f"channels: {', '.join(checked.channels)}"] * bool(checked.channels),
        ]


def examine(sheet: Path, settings: Settings) -> Study:
    """Raises one error that lists all that is wrong."""
    rows, problems, notes = read_sheet(sheet, settings.patient_column, labels=(), more=[COLUMN])
    rows, rules = in_order(rows), ClassRules(settings.rename, settings.unannotated)
    cohort = open_cohort(sheet, rows, settings.reading, rules, problems)
    own = [sorted({*cohort.classes_in(at)}) for at in range(len(rows))]
    classes = [
        "background",
        *sorted(set().union(*own), key=lambda name: (len(name) * name.isdecimal(), folded(name))),
    ]
    (split,) = divide(rows, 1, settings.seed, [names or [""] for names in own])
    problems += [*crossings(rows, [split]), *doubts(cohort)]
    named = dict.fromkeys(split.train, "train") | dict.fromkeys(split.valid, "valid")
    splits = [named.get(at, "test") for at in range(len(rows))]

    def regions(at: int) -> list[Region]:
        if splits[at] == "test" or not cohort.annotations[at] or len(classes) > MOST_CLASSES:
            return []
        longest = None if isinstance(settings.region, str) else settings.region
        return list(regions_of(cohort.slide(at), cohort.truth(at, classes), longest))

    study = Study(
        cohort, classes, splits, map_in_threads("regions", regions, range(len(rows))), notes
    )
    if all(cohort.annotations) and len(classes) <= MOST_CLASSES:
        problems += _gaps(study)
    refuse(f"{sheet} cannot be trained on yet", problems)
    return study


def _gaps(study: Study) -> list[str]:
    areas, problems = study.areas("train"), []
    if absent := [
        repr(name) for name, area in zip(study.classes[1:], areas[1:], strict=True) if not area
    ]:
        problems.append(f"the train split has no pixel of {', '.join(absent)} on its masks")
    elif np.count_nonzero(areas) < 2:
        only = repr(study.classes[int(areas.argmax())]) if areas.any() else "none"
        problems.append(f"training needs two classes, and the train split has {only}")
    if study.members("valid") and not study.areas("valid")[1:].any() and areas[1:].any():
        problems.append("the valid split has only background, so it cannot choose an epoch by Dice")
    return problems

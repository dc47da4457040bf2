"""Reads all that a run is to be trained on, and lists what is wrong with it before any work."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.slides.formats.scenes import LARGEST
from snugfit.slides.slide import is_same_scale
from snugfit.slides.study.cohorts.checking import refuse
from snugfit.slides.study.cohorts.cohort import Cohort, disagreements, in_order, open_cohort
from snugfit.slides.study.cohorts.leaks import Record, leaks
from snugfit.slides.study.features.files import FeatureKind
from snugfit.slides.study.features.folder import open_features
from snugfit.slides.study.models.sources import find_model
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.sheets.rows import Row, with_one_spelling
from snugfit.slides.study.sheets.sheet import Sheet, read_sheet
from snugfit.slides.study.sheets.splits import Split, crossings, divide, named_sets
from snugfit.slides.study.tasks.target import Array
from snugfit.slides.study.tasks.task import Task


class Study(NamedTuple):
    cohort: Cohort
    task: Task
    truth: Array
    splits: list[Split]
    sites: list[str] | None
    notes: list[str]  # how the sheet was understood

    @property
    def tested(self) -> list[int]:
        return [at for at, row in enumerate(self.cohort.rows) if row.split == "test"]

    @property
    def folds(self) -> dict[int, int]:
        """For each row that validates, the index of its fold."""
        return {at: fold for fold, split in enumerate(self.splits) for at in split.valid}

    def records(self) -> list[Record]:
        folds = {at: fold + 1 for at, fold in self.folds.items()}
        return [it | {"validates_fold": folds.get(at)} for at, it in enumerate(self.cohort.records)]


def examine(
    sheet: Path, settings: RunSettings, resumed: StudyRun | None, start: StudyRun | None
) -> Study:
    """Reads a sheet, and checks its slides or their features. `start` is the run of `--from`."""
    more = [settings.site_column] if settings.site_column else []
    rows, problems, notes = read_sheet(
        sheet, settings.patient_column, settings.folds, labels=settings.columns, more=more
    )
    rows = in_order(rows)
    if resumed and resumed.is_migrated:
        rows, problems, notes = _as_recorded(rows, resumed)
    understood = f" ({'; '.join(notes)})" if any(row.patient for row in rows) else ""
    what = f"{sheet} cannot be trained on yet{understood}"
    if not rows:
        refuse(what, problems)
    earlier = resumed or start
    task = earlier.task if earlier else Task.of(settings, rows)
    truth, cohort = task.truth(rows, problems), _cohort(sheet, rows, settings, resumed, start)
    problems += cohort.problems
    sites = _sites(rows, more[0], problems) if more else None
    if resumed and len(rows) == len(resumed.slides):
        splits = _recorded_splits(resumed)
    else:
        splits = divide(rows, settings.folds, settings.seed, task.strata(truth), sites)
    problems += [*crossings(rows, splits, sites), *task.lacks(truth, named_sets(rows, splits))]
    if settings.bag == "patient":
        problems += disagreements(rows, truth, cohort.bags(range(len(rows)), True), task.columns)
    study = Study(cohort, task, truth, splits, sites, notes)
    if start and not resumed:
        problems += _held_out_but_seen(study, start, settings)
    refuse(what, problems)
    return study


def _cohort(
    sheet: Path,
    rows: list[Row],
    settings: RunSettings,
    resumed: StudyRun | None,
    start: StudyRun | None,
) -> Cohort:
    reading, earlier = settings.reading, resumed or start
    if settings.features:
        folder = Path(settings.features)
        own = open_features(folder)
        kind = earlier.features if earlier else own.kind if own else None
        cohort = open_cohort(sheet, rows, reading, None, folder, kind)
        cohort.problems.extend(_not_as_asked(cohort.kind, settings) if cohort.kind else ())
        return cohort
    if is_migrated := bool(resumed and resumed.is_migrated):
        reading = reading._replace(bits=16)
    channels = earlier.channels if earlier else None
    usual = earlier.mpp if earlier else find_model(settings.model).mpp
    reading = reading._replace(mpp=reading.mpp or usual)
    return open_cohort(sheet, rows, reading, channels=channels, is_migrated=is_migrated)


def _not_as_asked(kind: FeatureKind, settings: RunSettings) -> Iterator[str]:
    if settings.mpp and kind.mpp and not is_same_scale(settings.mpp, kind.mpp):
        yield (
            f"the features are at another scale: {kind.mpp:g} microns per pixel, not --mpp "
            f"{settings.mpp:g}"
        )
    names = (name.removeprefix("hf-hub:") for name in (settings.model, kind.encoder or ""))
    if settings.model and kind.encoder and len({*names}) > 1:
        told = f"{kind.encoder!r}, not --model {settings.model}"
        yield f"the features are from another encoder: {told}"


def _sites(rows: Sequence[Row], column: str, problems: list[str]) -> list[str]:
    sites = with_one_spelling([row.others[column] for row in rows])
    problems += [
        f"row {row.number} has no {column}" for row, it in zip(rows, sites, strict=True) if not it
    ]
    return sites


def _recorded_splits(run: StudyRun) -> list[Split]:
    pool = {at: it["validates_fold"] for at, it in enumerate(run.slides) if it["split"] != "test"}
    return [
        Split([at for at in pool if pool[at] != fold], [at for at in pool if pool[at] == fold])
        for fold in range(1, run.settings.folds + 1)
    ]


def _held_out_but_seen(study: Study, start: StudyRun, settings: RunSettings) -> Iterator[str]:
    """Yields the validation and test slides that the run of `--from` has been trained on."""
    held_out = [(start.seen, study.tested)] + [
        ([it for it in start.seen if it["validates_fold"] != fold], split.valid)
        for fold, split in enumerate(study.splits, 1)
    ]
    for seen, members in held_out:
        rows = [study.cohort.rows[at] for at in members]
        records = [study.cohort.records[at] for at in members]
        for problem in leaks(seen, rows, records, str(start.folder), settings.different_patients):
            yield f"held out now, but {problem}"


def _as_recorded(rows: list[Row], run: StudyRun) -> Sheet:
    """Returns the rows as a migrated run read them, since its splits must stay as they were."""
    records, kept = {record["slide"]: record for record in run.slides}, []
    for row in rows:
        record = records.get(row.slide, row._asdict())
        before = {name: record[name] for name in ("split", "patient")}
        kept.append(row._replace(**before, mpp=None, scene=LARGEST))
    if [row._replace(scene=LARGEST) for row in rows] != kept:
        warnings.warn(
            f"{run.folder} goes on with the patients, splits and scales that it was begun with, "
            "but the sheet now gives others. If a patient is in two splits, train again.",
            stacklevel=1,
        )
    return Sheet(kept, [], ["patients: as recorded in run.json"])


def check_same_slides(study: Study, run: StudyRun) -> None:
    """Raises unless the slides are those that a run has recorded."""

    def is_same(old: Record, new: Record) -> bool:
        # Beside features, the slides need not be there.
        unknown = ("digests", "bytes", "stated_mpp") if run.features else ("digests",)
        has_content = "digests" not in old or not {*old["digests"]}.isdisjoint(new["digests"])
        return has_content and all(old[name] == new[name] for name in old if name not in unknown)

    now = study.records()
    if len(now) != len(run.slides) or not all(map(is_same, run.slides, now)):
        raise InputError(
            f"{study.cohort.sheet} or its slides are not those that {run.folder} was begun with, "
            "which are listed in its run.json. Put them back, or choose another --output."
        )

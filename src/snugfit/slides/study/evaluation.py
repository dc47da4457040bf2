"""Scores a finished run on another cohort, which it must not have seen."""

import json
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.distributed.group.world import World
from snugfit.errors import InputError
from snugfit.files import write_text
from snugfit.slides import report
from snugfit.slides.masks import preview
from snugfit.slides.study.cohorts.checking import refuse
from snugfit.slides.study.cohorts.cohort import Cohort, in_order, mixed_patients, open_cohort
from snugfit.slides.study.cohorts.leaks import leaks, unchecked
from snugfit.slides.study.results import reporting, scoring
from snugfit.slides.study.results.predictions import predicting
from snugfit.slides.study.results.tables import SLIDES, Tables, predict_tables, write_tables
from snugfit.slides.study.runs.loading import check_has_encoder, check_trained
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.runs.thresholds import fixed_thresholds
from snugfit.slides.study.settings import Reading
from snugfit.slides.study.sheets.rows import Column, Row, columns_named, with_one_spelling
from snugfit.slides.study.sheets.sheet import Sheet, column_names, read_sheet
from snugfit.slides.study.tasks.target import Array
from snugfit.slides.study.writing import is_empty

VERSION = 1
MARK = "snugfit_evaluation"  # in results.json, with the version
SAME_IDS = "Equal IDs were declared to be other people than those of training."
_MASKS = 12


class Request(NamedTuple):
    """The options of `snugfit slides evaluate`."""

    sheet: Path
    output: Path
    reading: Reading
    features: Path | None
    by: Sequence[str]
    split: str | None
    patient_column: str | None
    different_patients: bool


@dataclass(frozen=True)
class _Trial:
    """A run, and the cohort as that has to see it."""

    run: StudyRun
    cohort: Cohort
    truth: Array


def evaluate(
    run: StudyRun,
    other: StudyRun | None,
    request: Request,
    hardware: dict[str, Any],
    say: Callable[[str], None],
    world: World,
) -> None:
    """Writes the figures of `run`, and its differences from the `other` one."""
    runs = [run, *filter(None, [other])]
    _check_request(runs, request)
    rows, problems, notes = rows_of(request, run.settings.patient_column, run.task.columns)
    trials = [_trial(it, rows, request, problems) for it in runs]
    refuse(f"{request.sheet} cannot be evaluated yet", problems)
    cohort, truth = trials[0].cohort, trials[0].truth
    notes = [f"slides: {len(rows)}", *run.task.describe(truth), *notes]
    say("\n".join(notes))
    cautions = _cautions(trials)
    for caution in cautions if world.is_main_rank else ():
        warnings.warn(caution, stacklevel=1)
    tables, errors = _predicted(trials[0], hardware, world, with_errors=True)
    rival = None
    if other:
        theirs, _ = _predicted(trials[1], hardware, world, with_errors=False)
        rival = scoring.Rival(other.folder.name, theirs, fixed_thresholds(other))
    if not world.is_main_rank:
        return
    by = columns_of(rows, request.by)
    split, thresholds = request.split or "external", fixed_thresholds(run)
    results = list(scoring.results_of(split, tables, thresholds, by=by, rival=rival))
    figures = {MARK: VERSION} | scoring.as_json(results, thresholds) | {"warnings": cautions}
    write_text(request.output / "results.json", json.dumps(figures, indent=1))
    write_tables(request.output, run.task, {split: tables}, with_splits=False)
    say("\n".join(scoring.describe(results)))
    remarks = [SAME_IDS] * request.different_patients + reporting.imbalance(run.task, truth)
    page = report.Report(
        title=f"Evaluation of {run.folder.absolute().name} on {request.sheet.name}",
        cohort=reporting.members(run.task, cohort, truth, [split] * len(rows), by),
        results=results,
        errors=errors,
        masks=_masks(cohort),
        settings=reporting.methods(run),
        notes=[*notes, *cautions, *remarks],
    )
    report.write_report(request.output / "report.html", page)
    say(f"\nreport: {request.output / 'report.html'}")


def _check_request(runs: Sequence[StudyRun], request: Request) -> None:
    for run in runs:
        check_trained(run)
        fixed_thresholds(run)
        if not (request.features and run.features):
            check_has_encoder(run)
    if request.features and not any(run.features for run in runs):
        raise InputError(
            f"{runs[0].folder} trained its encoder, so it reads slides and no --features"
        )
    if len({tuple(target.meaning for target in run.task.targets) for run in runs}) > 1:
        raise InputError(f"--compare {runs[1].folder}: it predicts other labels or classes")
    check_output_folder(request.output)


def check_output_folder(folder: Path) -> None:
    """Raises unless the folder is new or empty, or has an evaluation, which will be replaced."""
    with suppress(OSError, ValueError, TypeError):
        if MARK in json.loads((folder / "results.json").read_bytes()):
            return
    if folder.is_file() or not is_empty(folder):
        raise InputError(f"{folder} is neither empty nor an evaluation. Choose another --output.")


def rows_of(
    request: Request, usual: str | None, labels: Sequence[str], more: Sequence[str] = ()
) -> Sheet:
    """Reads the rows to evaluate on. `usual` is the run's column of patients."""
    patients = request.patient_column
    columns = [Column(name, []) for name in column_names(request.sheet)]
    if not patients and usual and columns_named(columns, usual):
        patients = usual
    rows, problems, notes = read_sheet(
        request.sheet,
        patients,
        labels=labels,
        more=[*request.by, *more],
        uses_splits=bool(request.split),
    )
    if not (rows := in_order(row for row in rows if row.split == (request.split or ""))):
        none = f"no row has the split {request.split!r}"
        refuse(f"{request.sheet} cannot be evaluated yet", problems or [none])
    return Sheet(rows, problems, notes)


def columns_of(rows: Sequence[Row], names: Sequence[str]) -> dict[str, list[str]]:
    """Returns the values that `--by` divides the rows by."""
    spelt = {name: with_one_spelling([row.others[name] for row in rows]) for name in names}
    return {name: [cell or "not stated" for cell in cells] for name, cells in spelt.items()}


def _trial(run: StudyRun, rows: list[Row], request: Request, problems: list[str]) -> _Trial:
    features = request.features if run.features else None
    cohort = open_cohort(
        request.sheet, rows, request.reading, run.trained(), features, run.features
    )
    truth = run.task.truth(rows, problems)
    problems += cohort.problems
    problems += leaks(run.seen, rows, cohort.records, str(run.folder), request.different_patients)
    return _Trial(run, cohort, truth)


def _cautions(trials: Sequence[_Trial]) -> list[str]:
    cohort, task, truth = trials[0].cohort, trials[0].run.task, trials[0].truth
    found = [
        told for it in trials for told in unchecked(it.run.seen, cohort.rows, str(it.run.folder))
    ]
    return [*dict.fromkeys(found), *mixed_patients(cohort, truth, task.columns)]


def _predicted(
    trial: _Trial, hardware: dict[str, Any], world: World, with_errors: bool
) -> tuple[Tables, list[report.Picture]]:
    cohort = trial.cohort
    with predicting(trial.run, hardware, reads_slides=not cohort.kind) as predictor:
        tables = predict_tables(predictor, cohort, trial.truth, range(len(cohort.rows)), world)
        return tables, reporting.worst_errors(
            predictor, tables[SLIDES], world
        ) if with_errors else []


def _masks(cohort: Cohort) -> list[report.Picture]:
    if cohort.kind:
        return reporting.masks(cohort, [None] * len(cohort.rows))
    pairs = list(zip(cohort.rows, cohort.slides, strict=True))[:: -(-len(cohort.rows) // _MASKS)]
    return [
        report.Picture(row.slide, preview(it.header, it.mask))
        for row, it in pairs
        if it and it.mask
    ]

"""Scores a run's models, and writes its predictions, its results and its report."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.distributed.group.world import World
from snugfit.files import write_text
from snugfit.slides import report
from snugfit.slides.study.results import reporting, scoring
from snugfit.slides.study.results.curves import learning_curves
from snugfit.slides.study.results.predictions import predicting
from snugfit.slides.study.results.tables import SLIDES, predict_tables, write_tables
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.runs.run_files import preview_path
from snugfit.slides.study.training.estimates import describe_cohort
from snugfit.slides.study.training.folds import steps_per_epoch
from snugfit.slides.study.training.study import Study

_FLATTERS = "These slides chose the best epoch and the thresholds, so their figures flatter."


def finish(
    run: StudyRun, study: Study, hardware: dict[str, Any], say: Callable[[str], None], world: World
) -> None:
    cohort, folds = study.cohort, study.folds
    sets = {"valid": (list(folds), folds), "test": (study.tested, None)}
    with predicting(run, hardware, reads_slides=not run.features) as predictor:
        tables = {
            name: predict_tables(predictor, cohort, study.truth, members, world, own)
            for name, (members, own) in sets.items()
            if members
        }
        errors = []
        for name in list(tables)[-1:]:
            errors = reporting.worst_errors(predictor, tables[name][SLIDES], world, sets[name][1])
    if not world.is_main_rank:
        return
    thresholds = scoring.thresholds_of(tables["valid"]) if folds else {}
    replace(run, thresholds=thresholds).save()
    write_tables(run.folder, run.task, tables, with_splits=True)
    by = {run.settings.site_column or "": study.sites} if study.sites else {}
    results = {}
    for name, own in tables.items():
        parts, caveat = by, _FLATTERS if name == "valid" else ""
        if name == "valid" and len(study.splits) > 1:
            parts = by | {"fold": [str(folds.get(at, 0) + 1) for at in range(len(cohort.rows))]}
        results[name] = list(scoring.results_of(name, own, thresholds, by=parts, caveat=caveat))
    figures = {name: scoring.as_json(found, thresholds) for name, found in results.items()}
    write_text(run.folder / "results.json", json.dumps(figures, indent=1))
    for found in results.values():
        say("\n".join(scoring.describe(found)))
    if not results:
        say("There are no figures, since the sheet has no valid or test slides.")
    page = report.Report(
        title=f"Run {run.folder.absolute().name}",
        cohort=reporting.members(run.task, cohort, study.truth, _split_names(study), by),
        results=[result for found in reversed(results.values()) for result in found],
        learning=_curves(run, study),
        errors=errors,
        masks=reporting.masks(cohort, previews(run, study)),
        settings=reporting.methods(run),
        notes=describe_cohort(study).splitlines() + reporting.imbalance(run.task, study.truth),
    )
    report.write_report(run.folder / "report.html", page)
    say(f"\nreport: {run.folder / 'report.html'}")


def previews(run: StudyRun, study: Study) -> list[Path]:
    pairs = enumerate(zip(study.cohort.slides, study.cohort.rows, strict=True), 1)
    return [
        preview_path(run.folder, it.header.path if it else Path(row.slide), n)
        for n, (it, row) in pairs
    ]


def _split_names(study: Study) -> list[str]:
    folds, is_single = study.folds, len(study.splits) == 1
    names = {at: "valid" if is_single else f"fold {fold + 1}" for at, fold in folds.items()}
    names |= dict.fromkeys(study.tested, "test")
    return [names.get(at, "train") for at in range(len(study.truth))]


def _curves(run: StudyRun, study: Study) -> list[report.Series]:
    return [
        series
        for fold, folder in enumerate(run.model_folders)
        for series in learning_curves(
            folder, steps_per_epoch(run, study, fold), f"fold {fold + 1}, " * (folder != run.folder)
        )
    ]

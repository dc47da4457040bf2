"""Scores a segmentation run on another cohort, which it must not have seen."""

import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from snugfit.distributed.group.world import World
from snugfit.errors import InputError
from snugfit.files import write_text
from snugfit.slides import report
from snugfit.slides.segmentation import previews, results
from snugfit.slides.segmentation.classes import ClassRules
from snugfit.slides.segmentation.cohort import COLUMN, AnnotatedCohort, open_cohort
from snugfit.slides.segmentation.run import SegmentationRun
from snugfit.slides.study.cohorts.checking import refuse
from snugfit.slides.study.cohorts.leaks import leaks, unchecked
from snugfit.slides.study.evaluation import (
    MARK,
    SAME_IDS,
    VERSION,
    Request,
    check_output_folder,
    columns_of,
    rows_of,
)
from snugfit.slides.study.results.scoring import describe

_MASKS = 12


def evaluate(
    runs: Sequence[SegmentationRun],
    request: Request,
    renamed: Sequence[str],
    unannotated: str | None,
    hardware: dict[str, Any],
    say: Callable[[str], None],
    world: World,
) -> None:
    """Writes the figures of the first run, and its differences from the second, if there is one.

    `renamed` adds to the first run's rules for annotations, and `unannotated` replaces its own.
    """
    check_output_folder(request.output)
    run, settings = runs[0], runs[0].settings
    if runs[-1].classes != run.classes:
        raise InputError(f"--compare {runs[-1].path}: it predicts other classes")
    rows, problems, notes = rows_of(request, settings.patient_column, (), [COLUMN])
    rules = ClassRules([*settings.rename, *renamed], unannotated or settings.unannotated)
    cohorts, cautions = [], list[str]()
    for each in runs:  # which may read the slides at another scale
        name, trained = str(each.path), each.trained()
        cohorts.append(open_cohort(request.sheet, rows, request.reading, rules, problems, trained))
        problems += _unknown_classes(cohorts[-1], run.classes)
        problems += leaks(each.seen, rows, cohorts[-1].records, name, request.different_patients)
        cautions += [it for it in unchecked(each.seen, rows, name) if it not in cautions]
    refuse(f"{request.sheet} cannot be evaluated yet", problems)
    say("\n".join(notes := [f"slides: {len(rows)}", *notes]))
    for caution in cautions if world.is_main_rank else ():
        warnings.warn(caution, stacklevel=1)
    cohort, split, members = cohorts[0], request.split or "external", range(len(rows))
    comparison, *rival = (
        results.compare(*pair, {split: members}, hardware, world)[0]
        for pair in zip(runs, cohorts, strict=True)
    )
    if not world.is_main_rank:
        return
    found = comparison.results(by := columns_of(rows, request.by), rival[0] if rival else None)
    figures = {MARK: VERSION} | results.as_json(found) | {"warnings": cautions}
    write_text(request.output / "results.json", json.dumps(figures, indent=1))
    write_text(request.output / "slides.csv", "".join([results.HEADER, *comparison.lines()]))
    say("\n".join(describe(found)))
    own = {"Renamed": ", ".join(renamed), "Unannotated areas": unannotated}
    page = report.Report(
        title=f"Evaluation of {run.path.absolute().name} on {request.sheet.name}",
        cohort=results.members(cohort, [split] * len(rows), by),
        results=found,
        errors=comparison.worst_errors(),
        errors_caption=comparison.caption,
        masks=[_preview(cohort, at, run) for at in members[:: -(-len(rows) // _MASKS)]],
        settings=results.methods(run) | {f"{k}, in this cohort": v for k, v in own.items() if v},
        notes=[*notes, *cautions, *[SAME_IDS] * request.different_patients],
    )
    report.write_report(request.output / "report.html", page)
    say(f"\nreport: {request.output / 'report.html'}")


def _unknown_classes(cohort: AnnotatedCohort, classes: Sequence[str]) -> list[str]:
    problems = []
    for at, row in enumerate(cohort.rows):
        try:
            if cohort.annotations[at]:
                cohort.truth(at, classes)
        except InputError as error:
            problems.append(f"row {row.number}: {row.others[COLUMN]}: {error}")
    return problems


def _preview(cohort: AnnotatedCohort, at: int, run: SegmentationRun) -> report.Picture:
    picture = previews.annotated(cohort.slide(at), cohort.truth(at, run.classes))
    return report.Picture(cohort.rows[at].slide, picture)

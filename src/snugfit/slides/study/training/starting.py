"""Starts a run, or takes one up again. Nothing is written until all checks have passed."""

import shutil
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.distributed.group.world import World
from snugfit.files import replacing
from snugfit.runner import Runner
from snugfit.slides.study.cohorts.checking import save_previews
from snugfit.slides.study.cohorts.leaks import without_digests
from snugfit.slides.study.features.folder import ENCODER, open_features
from snugfit.slides.study.runs.loading import files_read
from snugfit.slides.study.runs.run import RECORD, StudyRun, is_run, open_run
from snugfit.slides.study.runs.run_files import check_free, check_resumable, replace_run
from snugfit.slides.study.settings import RunSettings, check_unchanged, new_settings
from snugfit.slides.study.sheets.sheet import located
from snugfit.slides.study.training.estimates import describe_cohort, describe_estimates
from snugfit.slides.study.training.finishing import finish, previews
from snugfit.slides.study.training.folds import Training
from snugfit.slides.study.training.inheritance import inherited
from snugfit.slides.study.training.limits import least, resumed_hardware
from snugfit.slides.study.training.models import new_model, new_optimizer
from snugfit.slides.study.training.study import Study, check_same_slides, examine
from snugfit.slides.study.writing import shared_output

_MOVABLE = "features", "start"  # paths, which may have changed when a run is resumed


def train(
    sheet: Path,
    folder: Path,
    given: dict[str, Any],
    hardware: dict[str, Any],
    resume: bool,
    overwrite: bool,
    say: Callable[[str], None],
    world: World,
) -> None:
    """Starts or resumes a run. `given` has the `RunSettings` that the user named, and `hardware` a
    Runner's arguments."""
    earlier, start = open_run(folder) if resume and is_run(folder) else None, None
    if earlier:
        check_resumable(earlier)
        settings = _unchanged(earlier, given)
        hardware = resumed_hardware(earlier.limits, earlier.ranks, world.size, hardware)
    else:
        check_free(folder, overwrite)
        start = open_run(Path(given["start"])) if "start" in given else None
        settings = new_settings(given, inherited(given, start), world.size)
    world.check_same(settings=replace(settings, features=None, start=None))
    study = examine(sheet, settings, earlier, start)
    if earlier:
        check_same_slides(study, earlier)
        run = replace(earlier, settings=settings, slides=study.records())
    else:
        run = _new_run(folder, settings, study, start)
    say(describe_cohort(study))
    world.check_same(digest_of_the_slides=zlib.crc32(repr(without_digests(run.slides)).encode()))
    run = _planned(run, study, hardware, bool(earlier), say, world)

    def begin() -> None:
        if not earlier and (old := check_free(folder, overwrite)):  # one may have begun meanwhile
            replace_run(old, run, _inputs(study, settings, start))
        _begin(run, study)

    with shared_output(folder / RECORD, world, begin):
        training = Training(run, study, hardware | run.limits, say, world)
        for fold in range(settings.folds):
            training.finish_fold(fold)
        world.barrier("the last checkpoint")
        finish(run, study, hardware | run.limits, say, world)


def _unchanged(run: StudyRun, given: dict[str, Any]) -> RunSettings:
    moved = {
        name: given[name] for name in _MOVABLE if name in given and getattr(run.settings, name)
    }
    if run.is_migrated and (given.get("mask"), run.settings.mask) == ("tissue", "stained"):
        given = given | {"mask": "stained"}
    check_unchanged(settings := replace(run.settings, **moved), given, run.folder)
    return settings


def _new_run(folder: Path, settings: RunSettings, study: Study, start: StudyRun | None) -> StudyRun:
    cohort, records = study.cohort, study.records()
    run = StudyRun(folder, settings, study.task, cohort.mpp, records, None, cohort.kind)
    if start:
        own = set(map(repr, records))
        run = replace(run, inherited=[it for it in start.seen if repr(it) not in own])
    if not (cohort.kind and settings.features):
        return replace(run, channels=[*cohort.channels])
    made = open_features(Path(settings.features))
    if made and (made.path / ENCODER).exists():
        return replace(run, architecture=made.architecture, channels=made.channels)
    return replace(
        run, settings=replace(settings, model=settings.model or cohort.kind.encoder or "")
    )


def _planned(
    run: StudyRun,
    study: Study,
    hardware: dict[str, Any],
    is_resumed: bool,
    say: Callable[[str], None],
    world: World,
) -> StudyRun:
    """Builds the model and plans a step. Returns the run with its architecture and its limits."""
    settings, model = run.settings, new_model(run, study, 0, is_resumed)
    optimizer = new_optimizer(model, settings.lr)
    with Runner(model, optimizer=optimizer, precision=settings.precision, **hardware) as runner:
        if told := describe_estimates(runner, model, study, settings, world.size):
            say(told)
        own = runner.limits
    limits, architecture = least(world.gather("their budgets", own)), model.architecture
    return replace(
        run, architecture=architecture or run.architecture, limits=limits, ranks=world.size
    )


def _inputs(study: Study, settings: RunSettings, start: StudyRun | None) -> list[Path]:
    cohort = study.cohort
    return [
        cohort.sheet,
        Path(settings.weights or "none"),
        *(files_read(start) if start else ()),
        *(slide.header.path for slide in cohort.slides if slide),
        *(located(cohort.sheet, row.mask) for row in cohort.rows if row.mask),
    ]


def _begin(run: StudyRun, study: Study) -> None:
    run.save()
    if not run.settings.features:
        save_previews(list(filter(None, study.cohort.slides)), previews(run, study))
    elif run.architecture and not (run.folder / ENCODER).exists():  # so that the folder travels
        with (
            Path(run.settings.features, ENCODER).open("rb") as source,
            replacing(run.folder / ENCODER) as copy,
        ):
            shutil.copyfileobj(source, copy)

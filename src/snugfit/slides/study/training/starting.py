"""Starts a run, or takes one up again. Nothing is written until all checks have passed."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from snugfit.distributed.group.world import World
from snugfit.errors import InputError
from snugfit.files import locked, replacing
from snugfit.runner import Runner
from snugfit.slides.masks import preview
from snugfit.slides.study.cohorts.cohort import Cohort, examine
from snugfit.slides.study.runs.run import VERSION, StudyRun, is_run, open_run
from snugfit.slides.study.runs.run_files import check_free, preview_path, replace_run
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.training.estimates import describe_cohort, describe_estimates
from snugfit.slides.study.training.folds import Training, new_model, new_optimizer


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
    earlier = open_run(folder) if resume and is_run(folder) else None
    if earlier:
        settings = _unchanged(earlier, given)
        chosen = {name: value for name, value in hardware.items() if value not in (None, "auto")}
        hardware = _limits_of(earlier, hardware, world) | chosen
    else:
        check_free(folder, overwrite)
        settings = replace(RunSettings(accumulate=max(RunSettings.accumulate, world.size)), **given)
    world.check_same(settings=settings)
    cohort = examine(sheet, settings, earlier)
    if earlier and not _is_same_cohort(cohort, earlier):
        raise InputError(
            f"{sheet} or its slides are not those that {folder} was begun with, which are listed "
            "in its run.json. Put them back, or choose another --output."
        )
    say(describe_cohort(cohort))
    world.check_same(digest_of_the_slides=zlib.crc32(repr(_record(cohort)).encode()))
    own = _dry_run(cohort, settings, hardware, not earlier, say, world)
    limits = _least(world.gather("their budgets", own))
    slides, begun = (
        (earlier.slides, earlier.first_version) if earlier else (_record(cohort), VERSION)
    )
    run = StudyRun(folder, settings, cohort.classes, cohort.mpp, limits, slides, world.size, begun)
    with ExitStack() as stack:
        if world.is_main_rank:
            stack.enter_context(locked(folder))
            # Another run may have begun meanwhile.
            if not earlier and (old := check_free(folder, overwrite)):
                replace_run(old, run, [*cohort.files, Path(settings.weights or "none")])
            run.save()
            _save_previews(cohort, folder)
        world.barrier("the run's folder")
        if not is_run(folder):
            raise InputError(f"rank 0's {folder} is not here. All machines have to share it.")
        Training(run, cohort, hardware | limits, say, world).finish()


def _limits_of(earlier: StudyRun, hardware: dict[str, Any], world: World) -> dict[str, Any]:
    """Returns the limits for a resumed run. More ranks than before may have to share a machine."""
    if world.size == earlier.ranks:
        return earlier.limits
    with Runner(nn.Identity(), **hardware) as runner:
        free = runner.limits
    return _least([earlier.limits, free])


def _least(limits: list[dict[str, Any]]) -> dict[str, Any]:
    def size(limit: int | str) -> int:
        return 0 if isinstance(limit, str) else limit  # "min"

    return {name: min((each[name] for each in limits), key=size) for name in limits[0]}


def _unchanged(run: StudyRun, given: dict[str, Any]) -> RunSettings:
    for name, value in given.items():
        before = getattr(run.settings, name)
        if value != before and not (run.is_migrated and (value, before) == ("tissue", "stained")):
            raise InputError(
                f"{run.folder} was begun with --{name.replace('_', '-')} {before}, and cannot go "
                f"on with {value}. Leave the option out, or choose another --output."
            )
    return run.settings


def _is_same_cohort(cohort: Cohort, run: StudyRun) -> bool:
    """Compares what the run has recorded of each slide."""
    now = _record(cohort)
    if (len(now), cohort.classes) != (len(run.slides), run.classes):
        return False
    return all(old.items() <= new.items() for old, new in zip(run.slides, now, strict=True))


def _record(cohort: Cohort) -> list[dict[str, Any]]:
    folds = {at: n for n, split in enumerate(cohort.splits, 1) for at in split.valid}
    return [
        {
            **{name: value for name, value in row._asdict().items() if name != "number"},
            "validates_fold": folds.get(at),
            "bytes": slide.header.path.stat().st_size,
            "stated_mpp": slide.header.stated_mpp,
        }
        for at, (row, slide) in enumerate(zip(cohort.rows, cohort.slides, strict=True))
    ]


def _dry_run(
    cohort: Cohort,
    settings: RunSettings,
    hardware: dict[str, Any],
    pretrained: bool,
    say: Callable[[str], None],
    world: World,
) -> dict[str, Any]:
    """Builds the model and plans a step. Returns the budget and the caps, in bytes."""
    model = new_model(settings, len(cohort.classes), pretrained)
    optimizer = new_optimizer(model, settings)
    with Runner(model, optimizer=optimizer, precision=settings.precision, **hardware) as runner:
        say(describe_estimates(runner, model, cohort, settings, world.size))
        return runner.limits


def _save_previews(cohort: Cohort, folder: Path) -> None:
    for number, slide in enumerate(cohort.slides, 1):
        path = preview_path(folder, slide.header.path, number)
        if slide.mask and not path.exists():
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as file:
                preview(slide.header, slide.mask).save(file, "PNG", compress_level=1)

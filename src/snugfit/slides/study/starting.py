"""Starts a run, or takes one up again. Nothing is written until all checks have passed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.files import locked, replacing
from snugfit.slides.masks import preview
from snugfit.slides.study.cohort import Cohort, examine
from snugfit.slides.study.forecast import describe_cohort, forecast
from snugfit.slides.study.run import Run, check_free, clear, is_run, open_run
from snugfit.slides.study.settings import Settings
from snugfit.slides.study.training import Training, new_model, new_optimizer
from snugfit.training.runner import Runner


def train(
    sheet: Path,
    folder: Path,
    given: dict[str, Any],
    hardware: dict[str, Any],
    resume: bool,
    overwrite: bool,
    say: Callable[[str], None],
) -> None:
    """`given` has the `Settings` that the user named, and `hardware` a Runner's arguments."""
    earlier = open_run(folder) if resume and is_run(folder) else None
    if earlier:
        settings = _unchanged(earlier, given)
        hardware = earlier.limits | {k: v for k, v in hardware.items() if v not in (None, "auto")}
    else:
        check_free(folder, overwrite)
        settings = Settings(**given)
    cohort = examine(sheet, settings)
    if earlier and (_record(cohort), cohort.classes) != (earlier.slides, earlier.classes):
        raise InputError(
            f"{sheet} or its slides are not those that {folder} was begun with, which are listed "
            "in its run.json. Put them back, or choose another --output."
        )
    say(describe_cohort(cohort))
    limits = _rehearse(cohort, settings, hardware, not earlier, say)
    with locked(folder):
        if not earlier:
            check_free(folder, overwrite)  # another run may have begun meanwhile
            clear(folder)
        run = Run(folder, settings, cohort.classes, cohort.mpp, limits, _record(cohort))
        run.save()
        _save_previews(cohort, folder / "masks")
        Training(run, cohort, hardware | limits, say).finish()


def _unchanged(run: Run, given: dict[str, Any]) -> Settings:
    for name, value in given.items():
        if value != (before := getattr(run.settings, name)):
            raise InputError(
                f"{run.folder} was begun with --{name.replace('_', '-')} {before}, and cannot go "
                f"on with {value}. Leave the option out, or choose another --output."
            )
    return run.settings


def _record(cohort: Cohort) -> list[dict[str, Any]]:
    folds = {at: n for n, split in enumerate(cohort.splits, 1) for at in split.valid}
    return [
        {
            **{name: value for name, value in row._asdict().items() if name != "number"},
            "validates_fold": folds.get(at),
            "bytes": slide.header.path.stat().st_size,
        }
        for at, (row, slide) in enumerate(zip(cohort.rows, cohort.slides, strict=True))
    ]


def _rehearse(
    cohort: Cohort,
    settings: Settings,
    hardware: dict[str, Any],
    pretrained: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Builds the model and plans a step. Returns the budget and the caps, in bytes."""
    model = new_model(settings, len(cohort.classes), pretrained)
    optimizer = new_optimizer(model, settings)
    with Runner(model, optimizer=optimizer, precision=settings.precision, **hardware) as runner:
        say(forecast(runner, model, cohort, settings))
        return runner.limits


def _save_previews(cohort: Cohort, folder: Path) -> None:
    for number, slide in enumerate(cohort.slides, 1):
        path = folder / f"{slide.header.path.stem[:60]}-{number}.png"
        if slide.mask and not path.exists():
            folder.mkdir(exist_ok=True)
            with replacing(path) as file:
                preview(slide.header, slide.mask).save(file, "PNG", compress_level=1)

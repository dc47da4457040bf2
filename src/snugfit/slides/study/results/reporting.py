"""What a run's report and an evaluation's have in common."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from snugfit.distributed.group.world import World
from snugfit.slides import report
from snugfit.slides.study.cohorts.cohort import Cohort
from snugfit.slides.study.features.folder import preview_of
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.slides.study.results.heatmaps import heat_map, picture
from snugfit.slides.study.results.predictions import Predictor
from snugfit.slides.study.results.tables import Table
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.sheets.rows import patient_of
from snugfit.slides.study.tasks.categories import Categories, Classes
from snugfit.slides.study.tasks.target import Array
from snugfit.slides.study.tasks.task import Task

_ERRORS, _PICTURE = 6, 768
_UNEVEN = 2 / 3  # of an even share


def members(
    task: Task,
    cohort: Cohort,
    truth: Array,
    splits: Sequence[str],
    columns: Mapping[str, Sequence[str]],
) -> list[report.Member]:
    found = []
    for at, (row, split) in enumerate(zip(cohort.rows, splits, strict=True)):
        values = {k: v for it, own in task.truths(truth[at]) for k, v in it.shown(own).items()}
        values |= {name: cells[at] for name, cells in columns.items()}
        found.append(report.Member(split, patient_of(row), values))
    return found


def worst_errors(
    predictor: Predictor, slides: Table, world: World, folds: dict[int, int] | None = None
) -> list[report.Picture]:
    """Returns the slides that are most wrong, in each label by turns, with their heat maps."""
    cohort, task = slides.cohort, slides.task
    each = [
        [(about, at) for at in slides.record(about).worst(_ERRORS)]
        for about in range(len(task.targets))
    ]
    errors = list(islice(filter(None, chain.from_iterable(zip_longest(*each))), _ERRORS))

    def draw(error: tuple[int, int]) -> tuple[str, Array] | None:
        about, (row,) = error[0], slides.members[error[1]]
        target, slide, file = task.targets[about], cohort.slides[row], cohort.features[row]
        if not slide or (file and not file.side and not len(file.read().coords)):
            return None
        label = None
        if isinstance(target, Classes):  # of two, a map of the negative class would be all hot
            predicted = int(slides.predictions[about][error[1]].argmax())
            label = target.classes[target.positive if target.scores == 2 else predicted]
        own = [folds[row]] if folds else None
        heat = heat_map(predictor, cohort.source(row), about, label, own)
        return heat.label, np.asarray(picture(heat, slide, _PICTURE))

    pictures = []
    for (about, at), drawn in zip(
        errors, map_over_ranks(world, "heat maps", draw, errors), strict=True
    ):
        target, truth = list(task.truths(slides.truth[at]))[about]
        first, *shares = target.cells(slides.predictions[about][at])
        facts = {name: _text(value) for name, value in target.shown(truth).items()}
        facts["predicted"] = _text(first)
        if isinstance(target, Categories):
            facts["predicted"] += f" ({shares[target.classes.index(first)]:.2f})"
        facts |= {"heat map": drawn[0]} if drawn else {}
        name = cohort.rows[slides.members[at][0]].slide
        pictures.append(report.Picture(name, drawn and Image.fromarray(drawn[1]), facts))
    return pictures


def masks(cohort: Cohort, paths: Sequence[Path | None]) -> list[report.Picture]:
    """Returns the previews that there are: at `paths`, or beside the features."""
    found = []
    for row, file, own in zip(cohort.rows, cohort.features, paths, strict=True):
        if (path := preview_of(file.path) if file else own) and path.exists():
            found.append(report.Picture(row.slide, path))
    return found


def imbalance(task: Task, truth: Array) -> list[str]:
    """Returns a remark on calibration, if the classes of a label are far from equally common."""
    for target, own in task.truths(truth):
        counts = [(own == at).sum() for at in range(target.scores)]
        if isinstance(target, Classes) and min(counts) < _UNEVEN * np.mean(counts):
            return [
                "Training weighs all classes alike, and here they are not equally common. So the "
                "probabilities of the rarer ones are too high, which calibration shows."
            ]
    return []


def methods(run: StudyRun) -> dict[str, Any]:
    """Returns the settings that a methods section needs."""
    settings, about = run.settings, run.architecture
    how = f"LoRA of rank {settings.lora}" if settings.lora else "end to end"
    found = {
        "Task": f"{settings.task}, of {', '.join(run.task.columns)}",
        "One prediction for each": settings.bag,
        "Encoder": settings.model,
        "Encoder's weights": "random" if settings.weights == "none" else settings.weights,
        "Encoder's training": "none: cached features" if run.features else how,
        "Started from": settings.start and Path(settings.start).name,
        "Frozen": ", ".join(settings.freeze),
        "Input": _input(run),
        "Microns per pixel": run.mpp or "not stated",
        "Channels": ", ".join(run.channels or ()),
        "Normalisation": about and f"mean {_text(about.mean)}, deviation {_text(about.std)}",
        "Mask": (about or not run.features) and settings.mask,
        "Pooling": {"avg": "average", "max": "maximum"}.get(settings.pool, "gated attention"),
        "Augmentation": ", ".join(settings.augment) or "none",
        "Loss": run.task.targets[0].LOSS,
        "Optimiser": f"Adam, with a warm-up to {settings.lr:g} and a cosine decay",
        "Bags in a step": settings.accumulate,
        "Epochs": settings.epochs,
        "Patience": settings.patience,
        "BatchNorm": not run.features and settings.norm,
        "Precision": settings.precision,
        "Folds": settings.folds,
        "Kept apart in the splits": " and ".join(filter(None, ["patients", settings.site_column])),
        "Seed": str(settings.seed),
    }
    return {name: value for name, value in found.items() if value}


def _input(run: StudyRun) -> str:
    if run.architecture and run.architecture.patch:
        return "patches of {1} x {0} pixels".format(*run.architecture.patch)
    if run.features:
        return f"patches of {run.features.patch} pixels" if run.features.patch else "patches"
    return "the whole slide"


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)

"""Starts a run, or takes one up again. Nothing is written until all checks have passed."""

import os
from collections.abc import Callable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from snugfit.distributed.group.world import World
from snugfit.errors import InputError
from snugfit.runner import Runner
from snugfit.slides.intensities import windows
from snugfit.slides.segmentation import previews, training
from snugfit.slides.segmentation.cohort import annotation_path
from snugfit.slides.segmentation.network import Segmenter
from snugfit.slides.segmentation.regions import Regions, on_whole_strides
from snugfit.slides.segmentation.run import RECORD, SegmentationRun, Settings, is_run, open_run
from snugfit.slides.segmentation.study import Study, examine
from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.checking import save_missing_previews, threads_for
from snugfit.slides.study.cohorts.leaks import without_digests
from snugfit.slides.study.models.encoders import Encoder, create_encoder, freeze
from snugfit.slides.study.models.sources import ModelSource, find_model
from snugfit.slides.study.runs.run_files import check_vacant, replace_files, runner_files
from snugfit.slides.study.settings import check_unchanged
from snugfit.slides.study.sheets.sheet import located
from snugfit.slides.study.training.limits import least, resumed_hardware
from snugfit.slides.study.writing import shared_output
from snugfit.units import format_bytes

_WINDOW, _WINDOWS = 192, 32  # their side and their number, that features are standardised by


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
    """Starts or resumes a run. `given` has the `Settings` that the user named, and `hardware` a
    Runner's arguments."""
    earlier = open_run(folder) if resume and is_run(folder) else None
    if earlier:
        check_unchanged(settings := earlier.settings, given, folder)
        hardware = resumed_hardware(earlier.limits, earlier.ranks, world.size, hardware)
    else:
        check_vacant(folder, is_run(folder), overwrite)
        settings = replace(Settings(accumulate=world.size), **given)
    world.check_same(settings=settings)
    is_begun = bool(earlier) and (folder / "checkpoints/last.safetensors").exists()
    source = None if is_begun else find_model(settings.model)
    study = examine(sheet, settings)
    records = study.records()
    if earlier and without_digests(records) != without_digests(earlier.slides):
        raise InputError(
            f"{sheet}, its slides or their annotations are not those that {folder} was begun with, "
            "which its segmentation.json lists. Put them back, or choose another --output."
        )
    say("\n".join(study.describe()))
    world.check_same(slides=without_digests(records))
    run, model = _with_model(folder, settings, study, records, source, earlier)
    own = _planned(model, study, settings, hardware, say, world)
    run = replace(run, limits=least(world.gather("their budgets", own)), ranks=world.size)

    def begin() -> None:
        if not earlier:  # another run may have begun meanwhile
            check_vacant(folder, is_run(folder), overwrite)
        if not earlier and is_run(folder):
            old = _files_of(open_run(folder))
            replace_files(folder, old, _files_of(run), _inputs(study, settings))
        run.save()
        _save_previews(run, study)

    with shared_output(folder / RECORD, world, begin):
        training.fit(run, study, model, hardware | run.limits, say)
        del model
        world.barrier("the last checkpoint")
        training.finish(run, study, hardware | run.limits, say, world)


def _with_model(
    folder: Path,
    settings: Settings,
    study: Study,
    records: list[dict[str, Any]],
    source: ModelSource | None,
    earlier: SegmentationRun | None,
) -> tuple[SegmentationRun, Segmenter]:
    """Returns the run and its first model. With no `source`, a checkpoint has the weights."""
    torch.manual_seed(settings.seed)
    if source:
        slides = list(map(study.cohort.slide, study.members("train")))
        encoder, checked = _encoder(source, settings, slides), study.cohort.checked
        found = study.classes, checked.mpp, [*checked.channels], records
        run = SegmentationRun(folder, settings, encoder.architecture, *found)
        model = run.new_model(encoder.module)
        model.balance(study.areas("train").tolist())
        canvases = list(map(on_whole_strides, slides))
        model.standardise(windows(canvases, _WINDOW, _WINDOWS, -(-_WINDOWS // len(slides))))
    else:
        assert earlier
        run, model = earlier, earlier.new_model()
    freeze(model.encoder, settings.freeze)
    return run, model


def _encoder(source: ModelSource, settings: Settings, slides: list[Slide]) -> Encoder:
    encoder = create_encoder(source, settings.weights, None, slides)
    if encoder.architecture.patch or not hasattr(encoder.module, "prune_intermediate_layers"):
        raise InputError(
            f"--model {settings.model} gives no maps of features for a slide of any size. "
            "Segmentation needs a convolutional encoder of timm's, such as a ResNet or a ConvNeXt."
        )
    return encoder


def _planned(
    model: Segmenter,
    study: Study,
    settings: Settings,
    hardware: dict[str, Any],
    say: Callable[[str], None],
    world: World,
) -> dict[str, Any]:
    """Plans a step on the largest region. Returns the budget and the caps, in bytes."""
    areas = [prod(it.core[2:]) for it in study.regions_in("train")]
    largest = study.regions_in("train")[areas.index(max(areas))]
    inputs, _ = Regions([largest], settings.stride)[0]
    optimizer = training.new_optimizer(model, settings)
    with Runner(model, optimizer=optimizer, precision=settings.precision, **hardware) as runner:
        plan = runner.plan(inputs, accumulate=-(-settings.accumulate // world.size))
        limits = runner.limits
    budget = limits["budget"] if limits["budget"] == "min" else format_bytes(limits["budget"])
    seconds = plan.seconds * settings.epochs * sum(areas) / max(areas) / world.size
    say(
        f"largest region: {largest.core.width:,} x {largest.core.height:,} pixels, in up to "
        f"{plan.tiles:,} tiles\n  memory: {format_bytes(plan.planned_peak)} of {budget} (plain "
        f"PyTorch: an estimated {format_bytes(plan.plain_peak)})\n  disk: "
        f"{format_bytes(plan.disk_peak)}\nall steps (estimate): {tqdm.format_interval(seconds)}"
    )
    return limits


def _save_previews(run: SegmentationRun, study: Study) -> None:
    cohort = study.cohort
    save_missing_previews(
        training.preview_paths(run),
        lambda at: previews.annotated(cohort.slide(at), cohort.truth(at, run.classes)),
        threads_for(cohort.checked.slides),
    )


def _files_of(run: SegmentationRun) -> set[Path]:
    """Returns the files in the run's folder that have a name which this run writes."""
    named = [run.path / name for name in ("slides.csv", "results.json", "report.html")]
    return set(
        filter(os.path.lexists, [*named, *runner_files(run.path), *training.preview_paths(run)])
    )


def _inputs(study: Study, settings: Settings) -> list[Path]:
    sheet, rows = study.cohort.sheet, study.cohort.rows
    named = [located(sheet, name) for row in rows for name in (row.slide, row.mask) if name]
    annotations = filter(None, (annotation_path(sheet, row) for row in rows))
    return [sheet, Path(settings.weights or "none"), *named, *annotations]

"""Trains a segmentation run's model, and writes its results and its report."""

import json
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any

import torch

from snugfit.distributed.group.world import World
from snugfit.files import write_text
from snugfit.runner import Event, Runner
from snugfit.slides import report
from snugfit.slides.segmentation import results
from snugfit.slides.segmentation.network import Segmenter, mean_dice
from snugfit.slides.segmentation.regions import Regions
from snugfit.slides.segmentation.run import SegmentationRun, Settings
from snugfit.slides.segmentation.study import Study
from snugfit.slides.study.results.curves import learning_curves
from snugfit.slides.study.results.scoring import describe
from snugfit.slides.study.runs.run_files import preview_path
from snugfit.slides.study.training.models import rate

_PRETRAINED_RATE = 1 / 30  # of the decoder's
_FLATTERS = "These slides chose the best epoch, so their figures flatter."


def new_optimizer(model: Segmenter, settings: Settings) -> torch.optim.Optimizer:
    trained = [(name, it) for name, it in model.named_parameters() if it.requires_grad]
    encoder = [it for name, it in trained if name.startswith("encoder.")]
    decoder = [it for name, it in trained if not name.startswith("encoder.")]
    slower = settings.lr * (1 if settings.weights == "none" else _PRETRAINED_RATE)
    groups: list[dict[str, Any]] = [{"params": decoder}, {"params": encoder, "lr": slower}]
    return torch.optim.Adam(groups, settings.lr)


def fit(
    run: SegmentationRun,
    study: Study,
    model: Segmenter,
    hardware: dict[str, Any],
    say: Callable[[str], None],
) -> None:
    """Does whatever of the training is still to do."""
    settings, areas = run.settings, study.areas("train")
    train, valid = study.regions_in("train"), study.regions_in("valid")
    # One divisor for all regions, so that a pixel counts as much in a small one as in a large one.
    usual_area = float(areas.sum() / len(train))
    per_epoch, optimizer = _steps_per_epoch(run, study), new_optimizer(model, settings)
    steps = per_epoch * settings.epochs

    def after(event: Event) -> None:
        if event.kind == "evaluation":
            figures = f"loss {event.metrics['loss']:.3f}, Dice {event.metrics['dice']:.3f}"
            say(f"epoch {event.step // per_epoch}: valid {figures}")

    with Runner(
        model,
        criterion=lambda output, _: output[0, 0] / usual_area,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate(step, steps)),
        folder=run.path,
        resume=True,
        precision=settings.precision,
        seed=settings.seed,
        workers=0,  # slides decode on threads of their own
        **hardware,
    ) as runner:
        runner.train(
            Regions(train, settings.stride, settings.augment),
            Regions(valid, settings.stride) if valid else None,
            steps=steps,
            evaluate_every=per_epoch,
            accumulate=min(settings.accumulate, len(train)),
            metrics={"dice": lambda outputs, _: mean_dice(outputs)},
            monitor="dice",
            patience=settings.patience if valid else None,
            callbacks=[after],
        )


def finish(
    run: SegmentationRun,
    study: Study,
    hardware: dict[str, Any],
    say: Callable[[str], None],
    world: World,
) -> None:
    held_out = {split: study.members(split) for split in ("valid", "test")}
    comparisons = results.compare(run, study.cohort, held_out, hardware, world)
    if not world.is_main_rank:
        return
    found = {it.split: it.results(caveat=_FLATTERS * (it.split == "valid")) for it in comparisons}
    lines = [results.HEADER, *(line for it in comparisons for line in it.lines())]
    write_text(run.path / "slides.csv", "".join(lines))
    figures = {split: results.as_json(own) for split, own in found.items()}
    write_text(run.path / "results.json", json.dumps(figures, indent=1))
    told = (line for own in found.values() for line in describe(own))
    say("\n".join(told) or "There is no Dice, since no slide validates or tests.")
    names = [row.slide for row in study.cohort.rows]
    page = report.Report(
        title=f"Run {run.path.absolute().name}",
        cohort=results.members(study.cohort, study.splits),
        results=[result for own in reversed(found.values()) for result in own],
        learning=learning_curves(run.path, _steps_per_epoch(run, study)),
        errors=comparisons[-1].worst_errors() if comparisons else [],
        errors_caption=comparisons[-1].caption if comparisons else "",
        masks=list(map(report.Picture, names, preview_paths(run))),
        settings=results.methods(run),
        notes=study.describe(),
    )
    report.write_report(run.path / "report.html", page)
    say(f"\nreport: {run.path / 'report.html'}")


def preview_paths(run: SegmentationRun) -> list[Path]:
    return [preview_path(run.path, Path(it["slide"]), n) for n, it in enumerate(run.slides, 1)]


def _steps_per_epoch(run: SegmentationRun, study: Study) -> int:
    return ceil(len(study.regions_in("train")) / run.settings.accumulate)

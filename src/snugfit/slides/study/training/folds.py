"""Trains a model for each fold of a run."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.checkpoint.writing import write_tensors
from snugfit.distributed.group.world import World
from snugfit.runner import Event, Runner, checkpoints
from snugfit.slides import metrics
from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.cohort import Bag, shared_truth
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.linear_probe import fit_head
from snugfit.slides.study.runs.loading import best_checkpoint
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.tasks.categories import Categories
from snugfit.slides.study.training.models import new_model, new_optimizer, rate
from snugfit.slides.study.training.study import Study
from snugfit.slides.study.writing import one_of_many


class _Samples:
    """A dataset of bags. The Runner seeds each draw by its position in the run."""

    def __init__(
        self, model: Classifier, study: Study, bags: list[Bag], augment: Sequence[str] = ()
    ) -> None:
        self._model, self._cohort, self.bags, self._augment = model, study.cohort, bags, augment
        self.weighted = study.task.weighted(shared_truth(study.truth, bags)) if bags else Tensor()

    def __len__(self) -> int:
        return len(self.bags)

    def __getitem__(self, index: int) -> tuple[dict[str, Any], Tensor]:
        return self.inputs(self.bags[index]), self.weighted[index : index + 1].clone()

    def inputs(self, bag: Bag, seed: int | None = None) -> dict[str, Any]:
        sources = [self._cohort.source(at) for at in bag]
        for number, (at, source) in enumerate(zip(bag, sources, strict=True)):
            if isinstance(source, Slide):
                sources[number] = source.augmented(
                    None if seed is None else seed + at, self._augment
                )
        return self._model.inputs(*sources)


def steps_per_epoch(run: StudyRun, study: Study, fold: int) -> int:
    bags = study.cohort.bags(study.splits[fold].train, run.by_patient)
    return math.ceil(len(bags) / run.settings.accumulate)


@dataclass
class Training:
    run: StudyRun
    study: Study
    hardware: dict[str, Any]  # arguments of a Runner
    say: Callable[[str], None]
    world: World

    def finish_fold(self, fold: int) -> None:
        """Does whatever of a fold is still to do."""
        run, settings, folder = self.run, self.run.settings, self.run.model_folders[fold]
        is_begun = (folder / "checkpoints/last.safetensors").exists()
        model = new_model(run, self.study, fold, is_begun)
        train, valid = (
            _Samples(model, self.study, self.study.cohort.bags(members, run.by_patient), augment)
            for members, augment in zip(
                self.study.splits[fold], (settings.augment, ()), strict=True
            )
        )
        if not (is_begun or settings.start):
            fit_head(model, self._pooled(model, train), train.weighted)
        if settings.epochs:
            self._train(model, fold, train, valid, is_begun)
            return
        if (
            self.world.is_main_rank
            and not (path := folder / "checkpoints/best.safetensors").exists()
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            checkpoints.save(path, {"model": model.state_dict()})
            self._export(model, folder, "best")
        self.world.barrier("a checkpoint")

    def _train(
        self, model: Classifier, fold: int, train: _Samples, valid: _Samples, is_begun: bool
    ) -> None:
        settings, folder, task = self.run.settings, self.run.model_folders[fold], self.run.task
        per_epoch, key = steps_per_epoch(self.run, self.study, fold), task.targets[0].HEADLINE
        steps, measured = per_epoch * settings.epochs, {key: task.headline}
        optimizer = new_optimizer(model, settings.lr, len(train) if self.run.features else None)

        def tell(epoch: int, found: dict[str, float]) -> None:
            figures = f"loss {found['loss']:.3f}, {metrics.NAMES[key]} {found[key]:.3f}"
            self.say(f"{folder.name}, epoch {epoch}: valid {figures}")

        def after(event: Event) -> None:
            if event.kind == "evaluation":
                tell(event.step // per_epoch, event.metrics)
                for name in ("best", "last") if event.is_best else ("last",):
                    self._export(model, folder, name)

        with Runner(
            model,
            criterion=task.loss,
            optimizer=optimizer,
            scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(n, steps)),
            folder=folder,
            resume=True,
            precision=settings.precision,
            seed=settings.seed,
            workers=0,  # slides decode on threads of their own
            **self.hardware,
        ) as runner:
            if settings.start and valid and not is_begun:
                tell(0, runner.evaluate(valid, metrics=measured))
            runner.train(
                train,
                valid or None,
                steps=steps,
                evaluate_every=per_epoch,
                accumulate=min(settings.accumulate, len(train)),
                metrics=measured,
                monitor=key,
                patience=settings.patience if valid else None,
                callbacks=[after],
            )
            self._export(model, folder, "last")
            runner.load(best_checkpoint(folder))
            self._export(model, folder, "best")

    def _pooled(self, model: Classifier, samples: _Samples) -> Tensor:
        """Returns the untrained model's pooled features of each bag. Those of slides are kept for
        the other folds, and for a resumed run."""
        settings, folder = self.run.settings, self.run.folder / "features"

        def find(bag: Bag) -> Any:
            inputs = samples.inputs(bag, settings.seed * len(self.study.cohort.rows))
            return runner.predict(inputs | {"want": "features"})[0].output[0].numpy()

        def kept(bag: Bag) -> Any:
            if not (path := folder / f"{bag[0]}.npy").exists():
                with one_of_many(path) as partial, partial.open("wb") as file:
                    np.save(file, find(bag))
            return np.load(path)

        with Runner(model, precision=settings.precision, **self.hardware) as runner:
            work = find if self.run.features else kept
            rows = list(map_over_ranks(self.world, "fitting the head", work, samples.bags))
        return torch.from_numpy(np.stack(rows))

    def _export(self, model: Classifier, folder: Path, name: str) -> None:
        if self.world.is_main_rank and (state := model.for_timm()):
            settings, target = self.run.settings, self.run.task.targets[0]
            described = {"model": settings.model, "pool": settings.pool}
            if isinstance(target, Categories):
                described["classes"] = json.dumps(target.classes)
            write_tensors(folder / f"{name}.safetensors", state, described)

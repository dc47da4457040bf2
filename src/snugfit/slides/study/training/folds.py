"""Trains a model for each fold of a run, and scores them."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from snugfit.checkpoint.writing import write_tensors
from snugfit.distributed.group.world import World
from snugfit.files import replacing, write_text
from snugfit.runner import Event, Runner
from snugfit.slides.study.cohorts.cohort import Cohort
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.encoders import create_encoder, freeze
from snugfit.slides.study.results.predictions import (
    best_checkpoint,
    ensemble,
    finite,
    header_line,
    prediction_line,
)
from snugfit.slides.study.results.scores import auc, interval
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.sheets.splits import Split, patient_of

_WARM_UP = 0.05  # of the steps; Adam's first ones move every weight by the whole rate

Logits = dict[int, NDArray[Any]]  # by the index of a slide


def new_model(settings: RunSettings, classes: int, pretrained: bool) -> Classifier:
    torch.manual_seed(settings.seed)
    encoder = create_encoder(settings.model, settings.weights if pretrained else "none")
    freeze(encoder, settings.freeze)
    return Classifier(encoder, classes, settings)


def new_optimizer(model: nn.Module, settings: RunSettings) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], settings.lr)


@dataclass
class _Samples:
    """A dataset. The Runner seeds each draw by its position in the run."""

    model: Classifier
    cohort: Cohort
    members: Sequence[int]
    augment: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> tuple[dict[str, Any], Tensor]:
        at = self.members[index]
        slide = self.cohort.slides[at].augmented(kinds=self.augment)
        return self.model.inputs(slide), _labels(self.cohort, [at])


@dataclass
class Training:
    run: StudyRun
    cohort: Cohort
    hardware: dict[str, Any]  # arguments of a Runner
    say: Callable[[str], None]
    world: World

    def finish(self) -> None:
        """Does whatever of the run is still to do."""
        tested = [at for at, row in enumerate(self.cohort.rows) if row.split == "test"]
        pairs = zip(self.run.model_folders, self.cohort.splits, strict=True)
        folds = [self._fold(folder, split, tested) for folder, split in pairs]
        valid = {at: logits for fold in folds for at, logits in fold.items() if at not in tested}
        test = {at: ensemble(np.stack([fold[at] for fold in folds])) for at in tested}
        if self.world.is_main_rank:
            self._report({"valid": valid, "test": test})

    def _fold(self, folder: Path, split: Split, tested: list[int]) -> Logits:
        settings, cohort = self.run.settings, self.cohort
        is_begun = (folder / "checkpoints/last.safetensors").exists()
        model = new_model(settings, len(cohort.classes), pretrained=not is_begun)
        labels = _labels(cohort, split.train)
        balance = len(labels) / (len(cohort.classes) * labels.bincount())
        if not is_begun:
            model.fit_head(self._features(model, split.train), labels, balance)
        accumulate = min(settings.accumulate, len(labels))
        per_epoch = math.ceil(len(labels) / accumulate)
        steps, optimizer = per_epoch * settings.epochs, new_optimizer(model, settings)

        def after(event: Event) -> None:
            if event.kind == "evaluation":
                figures = f"loss {event.metrics['loss']:.3f}, AUC {event.metrics['auc']:.3f}"
                self.say(f"{folder.name}, epoch {event.step // per_epoch}: valid {figures}")
                for name in ("best", "last") if event.is_best else ("last",):
                    self._export(model, folder, name)

        with Runner(
            model,
            # A mean over one slide would cancel its weight.
            criterion=nn.CrossEntropyLoss(balance, reduction="sum"),
            optimizer=optimizer,
            scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: _rate(n, steps)),
            folder=folder,
            resume=True,
            precision=settings.precision,
            seed=settings.seed,
            workers=0,  # slides decode on threads of their own
            **self.hardware,
        ) as runner:
            runner.train(
                _Samples(model, cohort, split.train, settings.augment),
                _Samples(model, cohort, split.valid) if split.valid else None,
                steps=steps,
                evaluate_every=per_epoch,
                accumulate=accumulate,
                metrics={"auc": lambda logits, labels: auc(logits.numpy(), labels.numpy())},
                monitor="auc",
                patience=settings.patience if split.valid else None,
                callbacks=[after],
            )
            self._export(model, folder, "last")
            runner.load(best_checkpoint(folder))
            self._export(model, folder, "best")

            def logits(at: int) -> NDArray[Any]:
                (prediction,) = runner.predict(model.inputs(cohort.slides[at].closed()))
                return finite(np.asarray(prediction.output[0]), cohort.slides[at])

            held_out = [*split.valid, *tested]
            found = map_over_ranks(self.world, "predicting", logits, held_out)
            return dict(zip(held_out, found, strict=True))

    def _features(self, model: Classifier, members: list[int]) -> Tensor:
        """Returns the untrained encoder's features. They are kept for the other folds, and for a
        resumed run."""
        settings, folder = self.run.settings, self.run.folder / "features"
        folder.mkdir(exist_ok=True)
        missing = [at for at in members if not (folder / f"{at}.npy").exists()]
        missing = self.world.gather("the features to find", missing)[0]

        def store(at: int) -> None:
            seed = settings.seed * len(self.cohort.slides) + at
            inputs = model.inputs(self.cohort.slides[at].augmented(seed, settings.augment))
            (prediction,) = runner.predict(inputs | {"want": "features"})
            with replacing(folder / f"{at}.npy") as file:
                np.save(file, prediction.output[0].numpy())

        with Runner(model, precision=settings.precision, **self.hardware) as runner:
            list(map_over_ranks(self.world, "fitting the head", store, missing))
        return torch.from_numpy(np.stack([np.load(folder / f"{at}.npy") for at in members]))

    def _export(self, model: Classifier, folder: Path, name: str) -> None:
        if not self.world.is_main_rank:
            return
        settings = self.run.settings
        described = {"model": settings.model, "pool": settings.pool}
        described["classes"] = json.dumps(self.run.classes)
        write_tensors(folder / f"{name}.safetensors", model.for_timm(), described)

    def _report(self, splits: dict[str, Logits]) -> None:
        rows, classes, results = self.cohort.rows, self.cohort.classes, {}
        lines = [header_line(classes, "truth", "split")]
        for name, found in splits.items():
            if not found:
                continue
            logits, labels = np.stack([*found.values()]), _labels(self.cohort, [*found]).numpy()
            area = auc(logits, labels)
            low, high = interval(logits, labels, patients := [patient_of(rows[at]) for at in found])
            results[name] = {"auc": area, "auc_95": [low, high], "slides": len(found)}
            results[name]["patients"] = count = len(set(patients))
            # Rounded outwards, so that a narrow interval does not look like none.
            ends = f"{math.floor(low * 1000) / 1000:.3f} to {math.ceil(high * 1000) / 1000:.3f}"
            told = f"{name} AUC {area:.3f} (95% CI {ends}), {len(found)} slides"
            told += f" of {count} patients" * (count < len(found))
            if absent := [repr(it) for at, it in enumerate(classes) if at not in labels]:
                told += f"; it says nothing of {', '.join(absent)}, which none of them has"
            if name == "valid" and self.run.settings.epochs > 1:
                told += "; they chose the epoch, so it flatters"
            self.say(told)
            for at, row in ((at, rows[at]) for at in found):
                lines.append(prediction_line(row.slide, found[at], classes, row.label, name))
        if not results:
            self.say("There is no AUC, since the sheet has no valid or test slides.")
        write_text(self.run.folder / "predictions.csv", "".join(lines))
        write_text(self.run.folder / "results.json", json.dumps(results, indent=1))


def _labels(cohort: Cohort, members: Sequence[int]) -> Tensor:
    return torch.tensor([cohort.classes.index(cohort.rows[at].label) for at in members])


def _rate(step: int, steps: int) -> float:
    """Returns the factor of the learning rate: a linear warm-up, and a cosine decay."""
    rising = min(1, (step + 1) / math.ceil(_WARM_UP * steps))
    return rising * (1 + math.cos(math.pi * step / steps)) / 2

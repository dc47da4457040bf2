"""Runs the models of a finished run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from snugfit.errors import InputError
from snugfit.runner import Runner
from snugfit.slides.slide import Slide
from snugfit.slides.study.features.encoding import encode
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.patches import PatchFeatures
from snugfit.slides.study.runs.loading import (
    check_trained,
    fold_state,
    frozen_state,
    untrained_model,
)
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.tasks.target import Array

Source = Slide | PatchFeatures


class Predictor:
    def __init__(self, run: StudyRun, runner: Runner) -> None:
        self.run, self._runner = run, runner
        self._loaded: int | None = None

    @property
    def model(self) -> Classifier:
        return self._runner.model  # type: ignore[return-value]

    def encoded(self, source: Source) -> Source:
        """Returns a slide's features, which all folds share, if the run's encoder is frozen."""
        if not (self.run.features and isinstance(source, Slide)):
            return source
        assert self.model.patch
        (features,) = encode(self._runner, [source], self.model.patch)
        return features

    def outputs(self, inputs: dict[str, Any], folds: Sequence[int] | None = None) -> Array:
        """Returns the output of each fold's model."""
        found = []
        for fold in range(self.run.settings.folds) if folds is None else folds:
            if fold != self._loaded:
                self.model.load_parts(fold_state(self.run, fold))
                self._loaded = fold
            found.append(self._runner.predict(inputs)[0].output.numpy())
        return np.stack(found)

    def predict(
        self, name: str, bag: Sequence[Source], folds: Sequence[int] | None = None
    ) -> list[Array]:
        """Returns for each target the mean prediction of the folds: a row for the bag, and then one
        for each of its slides alone."""
        inputs = self.model.inputs(*map(self.encoded, bag)) | {"want": "each"}
        if not np.isfinite(outputs := self.outputs(inputs, folds)).all():
            raise InputError(f"{name}: the model's output for it is not a finite number")
        pairs = zip(self.run.task.targets, self.run.task.predictions(outputs), strict=True)
        return [target.mean(predictions) for target, predictions in pairs]


@contextmanager
def predicting(run: StudyRun, hardware: dict[str, Any], reads_slides: bool) -> Iterator[Predictor]:
    """Yields a predictor. One that is given only features needs no encoder."""
    check_trained(run)
    model = untrained_model(run, reads_slides)
    if reads_slides and run.features:
        model.load_parts(frozen_state(run) | fold_state(run, 0))
    with Runner(model, precision=run.settings.precision, **hardware) as runner:
        yield Predictor(run, runner)

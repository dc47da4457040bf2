"""Runs the models of a finished run on other slides."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, logsumexp, softmax

from snugfit.errors import InputError
from snugfit.runner import Runner
from snugfit.slides.formats import read_header
from snugfit.slides.formats.pyramid import Header
from snugfit.slides.slide import Slide, from_header, is_same_scale
from snugfit.slides.study.cohorts.cohort import prepared
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.encoders import create_encoder
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.sheets.rows import folded
from snugfit.tables import csv_line


class SlideOptions(NamedTuple):
    """How to read the slides. Each is the option of the same name."""

    slide_mpp: float | None
    override_mpp: float | None
    scene: int | None
    bits: int | None
    mask: str | None


def best_checkpoint(folder: Path) -> Path:
    """Returns the best checkpoint, or the last one if there was nothing to validate on."""
    for name in "best", "last":
        if (path := folder / f"checkpoints/{name}.safetensors").exists():
            return path
    raise InputError(f"{folder} has no checkpoint yet. Finish the run with --resume.")


class Predictor:
    def __init__(self, run: StudyRun, runner: Runner) -> None:
        self.run, self._runner = run, runner
        self._checkpoints = list(map(best_checkpoint, run.model_folders))
        self._loaded: Path | None = None

    @property
    def model(self) -> Classifier:
        return self._runner.model  # type: ignore[return-value]

    def open(self, path: Path, options: SlideOptions) -> Slide:
        settings = self.run.settings
        header = read_header(
            path.expanduser().absolute(), options.scene, options.bits or settings.bits
        )
        is_given = options.override_mpp or (options.slide_mpp and not header.stated_mpp)
        override = options.override_mpp if is_given else _corrected_scale(self.run, header)
        if not (is_given or override or header.stated_mpp) and (override := settings.slide_mpp):
            told = f"{path} states no scale, and gets the run's --slide-mpp {override:g}"
            warnings.warn(told, stacklevel=1)
        slide = from_header(header, options.slide_mpp, override)
        if slide.mpp and not self.run.mpp:
            warnings.warn(
                f"{path} is read at its own {slide.mpp:.4g} microns per pixel. The run's slides "
                "stated no scale, so check that theirs is the same.",
                stacklevel=1,
            )
        return prepared(slide, self.run.mpp, options.mask or settings.mask)

    def outputs(self, inputs: dict[str, Any]) -> NDArray[Any]:
        """Returns the output of each fold's model."""
        found = []
        for checkpoint in self._checkpoints:
            if checkpoint != self._loaded:
                self._runner.load(checkpoint)
                self._loaded = checkpoint
            found.append(self._runner.predict(inputs)[0].output.numpy())
        return np.stack(found)

    def logits(self, slide: Slide) -> NDArray[Any]:
        return ensemble(finite(self.outputs(self.model.inputs(slide))[:, 0], slide))


def _corrected_scale(run: StudyRun, header: Header) -> float | None:
    """Returns the scale that training gave to this very file, in place of its own.

    Raises for another file whose scale training has shown to be a placeholder.
    """
    stated, length = header.stated_mpp, header.path.stat().st_size
    scales = []
    for row in run.slides:
        scale = row.get("mpp") or run.settings.override_mpp
        if row.get("stated_mpp", 0) == stated:
            if (folded(Path(row["slide"]).name), row["bytes"]) == (
                folded(header.path.name),
                length,
            ):
                return scale
            scales.append(scale)
    if stated and scales and all(it and not is_same_scale(it, stated) for it in scales):
        raise InputError(
            f"{header.path}: it states {stated:.4g} microns per pixel, which was wrong in all of "
            "the run's slides that did. Give its true scale with --override-mpp."
        )
    return None


@contextmanager
def predicting(run: StudyRun, hardware: dict[str, Any]) -> Iterator[Predictor]:
    model = Classifier(create_encoder(run.settings.model, "none"), len(run.classes), run.settings)
    with Runner(model, precision=run.settings.precision, **hardware) as runner:
        yield Predictor(run, runner)


def finite(logits: NDArray[Any], slide: Slide) -> NDArray[Any]:
    """Returns the logits, or raises where a NaN would be read as the first class."""
    if not np.isfinite(logits).all():
        raise InputError(f"{slide.header.path}: the model's output for it is not a finite number")
    return logits


def ensemble(logits: NDArray[Any]) -> NDArray[Any]:
    """Logits for the mean of the probabilities, over the first axis."""
    return logsumexp(log_softmax(logits.astype(np.float64), axis=-1), axis=0)  # type: ignore[no-any-return]


def header_line(classes: Sequence[str], *more: str) -> str:
    return csv_line(["slide", "label", *(f"p_{name}" for name in classes), *more])


def prediction_line(name: str, logits: NDArray[Any], classes: Sequence[str], *more: str) -> str:
    return csv_line([name, classes[int(logits.argmax())], *softmax(logits).tolist(), *more])

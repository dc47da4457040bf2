"""Compares a model's segmentation of whole slides with their annotations, and reports on it."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.distributed.group.world import World
from snugfit.runner import Runner
from snugfit.slides import metrics, report
from snugfit.slides.segmentation import previews
from snugfit.slides.segmentation.classes import colour_name
from snugfit.slides.segmentation.cohort import AnnotatedCohort
from snugfit.slides.segmentation.label_image import IGNORED, LabelImage, histogram, pieces
from snugfit.slides.segmentation.prediction import segmented
from snugfit.slides.segmentation.regions import Truth
from snugfit.slides.segmentation.run import SegmentationRun
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.slides.study.sheets.rows import patient_of
from snugfit.tables import csv_line

_ERRORS = 6


@dataclass(frozen=True)
class Comparison:
    """How a run did on some rows of a cohort."""

    run: SegmentationRun
    cohort: AnnotatedCohort
    split: str
    members: Sequence[int]
    record: metrics.Segmentation
    thumbnails: list[bytes]  # of the predictions, compressed

    def results(
        self,
        by: Mapping[str, Sequence[str]] = {},
        rival: "Comparison | None" = None,
        caveat: str = "",
    ) -> list[report.Result]:
        """Returns the figures for slides and then, if any has several, for patients."""
        found, has_several = [], len({*self.record.patients}) < len(self.record)
        for unit in ("slides", "patients") if has_several else ("slides",):
            record, paired = self._by(unit), dict[str, Any]()
            parts = {
                name: metrics.score_by(record, self._values(unit, it)) for name, it in by.items()
            }
            if rival:
                paired["comparison"] = metrics.compare(record, rival._by(unit))
                paired["other"] = rival.run.path.name
            figures = metrics.score(record), parts
            found.append(
                report.Result("label", self.split, unit, *figures, caveat=caveat, **paired)
            )
        return found

    def _by(self, unit: str) -> metrics.Segmentation:
        return self.record if unit == "slides" else self.record.per_patient()

    def _values(self, unit: str, column: Sequence[str]) -> Sequence[str]:
        """Returns a column, such as the site, for slides or patients. A patient may have two."""
        if unit == "slides":
            return column
        own = defaultdict(set)
        for patient, value in zip(self.record.patients, column, strict=True):
            own[patient].add(value)
        return [" + ".join(sorted(own[patient])) for patient in self._by(unit).patients]

    @property
    def caption(self) -> str:
        named = [*enumerate(self.run.classes)][1:]
        colours = ", ".join(f"{name} is {colour_name(label)}" for label, name in named)
        return (
            f"Of the {self.split} slides, with the annotation on the left and the prediction on "
            f"the right. Here and in the masks, {colours}, and what is ignored is grey."
        )

    def lines(self) -> list[str]:
        """Returns a line for each slide and class, of the columns of `HEADER`."""
        lines = []
        for at, counts in zip(self.members, self.record.confusion, strict=True):
            row = self.cohort.rows[at]
            for label, name in [*enumerate(self.run.classes)][1:]:
                areas = [
                    int(it.sum()) for it in (counts[label], counts[:, label], counts[label, label])
                ]
                dice = 2 * areas[2] / total if (total := areas[0] + areas[1]) else ""
                lines.append(csv_line([row.slide, row.patient, self.split, name, dice, *areas]))
        return lines

    def worst_errors(self) -> list[report.Picture]:
        pictures = []
        for place in self.record.worst(_ERRORS):
            at = self.members[place]
            slide, truth = self.cohort.slide(at), self.cohort.truth(at, self.run.classes)
            columns = len(range(0, slide.extent[0], previews.step_for(slide.extent)))
            predicted = np.frombuffer(zlib.decompress(self.thumbnails[place]), np.uint8)
            picture = previews.side_by_side(slide, truth, predicted.reshape(-1, columns))
            dice = self.record.take([place]).headline() or 0
            facts = {"Dice": f"{dice:.3f}"}
            pictures.append(report.Picture(self.cohort.rows[at].slide, picture, facts))
        return pictures


HEADER = csv_line(["slide", "patient", "split", "class", "dice", "annotated", "predicted", "both"])


def compare(
    run: SegmentationRun,
    cohort: AnnotatedCohort,
    splits: Mapping[str, Sequence[int]],
    hardware: dict[str, Any],
    world: World,
) -> list[Comparison]:
    """Segments the slides of each split that has any, with the run's best weights."""
    model, comparisons = run.best_model(), []
    precision, spill_dir = run.settings.precision, hardware.get("spill_dir")

    def of_slide(at: int) -> tuple[NDArray[np.int64], bytes]:
        with segmented(model, cohort.slide(at), precision, spill_dir) as image:
            counts = confusion(cohort.truth(at, run.classes), image, len(run.classes))
            small = image.read(image.whole, previews.step_for(image.size))
        return counts, zlib.compress(small.tobytes())

    with Runner(model, **hardware):
        for split, members in splits.items():
            if members:
                found = list(map_over_ranks(world, "segmenting", of_slide, members))
                patients = [patient_of(cohort.rows[at]) for at in members]
                record = metrics.Segmentation(patients, [it for it, _ in found], run.classes)
                thumbnails = [it for _, it in found]
                comparisons.append(Comparison(run, cohort, split, members, record, thumbnails))
    return comparisons


def confusion(truth: Truth, predicted: LabelImage, classes: int) -> NDArray[np.int64]:
    """Counts pixels by true and predicted class. What the mask left out counts as background."""
    pairs = (
        truth.read(it).astype(np.uint16) * classes + predicted.read(it)
        for it in pieces(predicted.whole)
    )
    counts: Any = sum(histogram(it, (IGNORED + 1) * classes) for it in pairs)
    return counts.reshape(-1, classes)[:classes]  # type: ignore[no-any-return]


def as_json(results: Sequence[report.Result]) -> dict[str, Any]:
    """Returns the figures of one split. At the top is the Dice over all pixels."""
    dice = results[0].scores.figures["dice"]
    found: dict[str, Any] = {"dice": dice.value, "dice_95": [dice.low, dice.high]}
    for unit, result in ("slides", results[0]), ("patients", results[-1]):
        more = {"by": result.by, "comparison": result.comparison}
        found[unit] = metrics.as_json(result.scores)
        found[unit] |= {name: metrics.as_json(it) for name, it in more.items() if it}
    return found


def members(
    cohort: AnnotatedCohort, splits: Sequence[str], by: Mapping[str, Sequence[str]] = {}
) -> list[report.Member]:
    found = []
    for at, (row, split) in enumerate(zip(cohort.rows, splits, strict=True)):
        values: dict[str, Any] = {
            "annotated": " + ".join(sorted({*cohort.classes_in(at)})) or "nothing"
        }
        found.append(
            report.Member(split, patient_of(row), values | {k: v[at] for k, v in by.items()})
        )
    return found


def methods(run: SegmentationRun) -> dict[str, Any]:
    """Returns the settings that a methods section needs."""
    settings = run.settings
    is_whole, is_random = settings.region == "whole", settings.weights == "none"
    found = {
        "Task": "segmentation",
        "Classes": ", ".join(run.classes),
        "Renamed": ", ".join(settings.rename),
        "Unannotated areas": settings.unannotated,
        "Encoder": f"{settings.model}, up to a stride of {settings.stride}, with frozen BatchNorm",
        "Encoder's weights": "random" if is_random else settings.weights or "pretrained",
        "Frozen": ", ".join(settings.freeze),
        "Decoder": "a feature pyramid network with local pyramid pooling, down to a stride of 4",
        "Trained on": "whole slides"
        if is_whole
        else f"regions of up to {settings.region} pixels a side",
        "Microns per pixel": run.mpp or "not stated",
        "Channels": ", ".join(run.channels),
        "Mask": settings.mask,
        "Augmentation": ", ".join(settings.augment) or "none",
        "Loss": "cross-entropy, weighted by the inverse square root of each class's area",
        "Optimiser": f"Adam, with a warm-up to {settings.lr:g} and a cosine decay"
        + "; a thirtieth of that for the encoder" * (not is_random),
        "Regions in a step": settings.accumulate,
        "Epochs": settings.epochs,
        "Patience": settings.patience,
        "Precision": settings.precision,
        "Seed": str(settings.seed),
    }
    return {name: value for name, value in found.items() if value}

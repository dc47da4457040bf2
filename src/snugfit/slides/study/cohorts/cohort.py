"""A sheet's slides with their labels, and all that is wrong with them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.checking import check_slides
from snugfit.slides.study.cohorts.digests import duplicates
from snugfit.slides.study.cohorts.leaks import Record, record_of
from snugfit.slides.study.cohorts.opening import Trained
from snugfit.slides.study.cohorts.with_features import check_features
from snugfit.slides.study.features.files import FeatureFile, FeatureKind
from snugfit.slides.study.models.patches import PatchFeatures
from snugfit.slides.study.settings import Reading
from snugfit.slides.study.sheets.rows import Row, folded, patient_of
from snugfit.slides.study.tasks.target import Array
from snugfit.units import MiB

_FEW_FEATURES = 64 * MiB

Bag = list[int]  # the rows that pool into one prediction


@dataclass(frozen=True)
class Cohort:
    """What a model is given for each row of a sheet: a slide, or its cached features."""

    sheet: Path
    rows: list[Row]
    slides: list[Slide | None]  # beside features, they are at level 0, and may be missing
    features: list[FeatureFile | None]
    digests: list[list[str]]
    mpp: float | None  # None if no file has a scale
    channels: tuple[str, ...]
    kind: FeatureKind | None
    problems: list[str]

    def source(self, at: int) -> Slide | PatchFeatures:
        if file := self.features[at]:
            return file.kept if self._has_few_features else file.read()
        slide = self.slides[at]
        assert slide
        return slide.closed()

    @cached_property
    def records(self) -> list[Record]:
        return list(map(record_of, self.rows, self.slides, self.digests))

    @cached_property
    def _has_few_features(self) -> bool:
        """Whether they stay in memory. To open a small file takes as long as a step on it."""
        return sum(4 * it.patches * it.kind.width for it in self.features if it) <= _FEW_FEATURES

    def bags(self, members: Iterable[int], by_patient: bool) -> list[Bag]:
        found: dict[object, Bag] = defaultdict(list)
        for at in members:
            found[patient_of(self.rows[at]) if by_patient else at].append(at)
        return list(found.values())


def in_order(rows: Iterable[Row]) -> list[Row]:
    """Returns the rows that name a slide, sorted so that the order of a sheet changes nothing."""
    return sorted(
        (row for row in rows if row.slide), key=lambda it: (folded(it.slide), it.scene or 0)
    )


def open_cohort(
    sheet: Path,
    rows: list[Row],
    reading: Reading,
    trained: Trained | None = None,
    features: Path | None = None,
    kind: FeatureKind | None = None,
    *,
    channels: Sequence[str] | None = None,
    is_migrated: bool = False,
) -> Cohort:
    """Checks the slides, or with `features` those, which have to be of `kind` if that is given."""
    if features and trained:  # the slides are only looked at, so their scale need not suit the run
        usual, trained = trained.reading, None
        reading = reading._replace(
            bits=reading.bits or usual.bits, channels=reading.channels or usual.channels
        )
    checked = check_slides(
        sheet,
        rows,
        reading,
        trained,
        channels=channels,
        is_migrated=is_migrated,
        are_read=not features,
    )
    slides, digests, mpp, channels, problems = checked
    if not features:
        return Cohort(
            sheet, rows, slides, [None] * len(rows), digests, mpp, channels, None, problems
        )
    files, kind, problems = check_features(features, rows, checked, kind)
    for own, file in zip(digests, files, strict=True):
        own += [it for it in (*file.slide_digests, file.digest) if it not in own] if file else []
    problems += duplicates(rows, digests)
    return Cohort(sheet, rows, slides, files, digests, kind and kind.mpp, channels, kind, problems)


def shared_truth(truth: Array, bags: Sequence[Bag]) -> Array:
    """Returns the truth of each bag. It is NaN where no slide has it, or where two differ."""
    found = np.full((len(bags), truth.shape[1]), np.nan)
    for row, bag in zip(found, bags, strict=True):
        low, high = np.fmin.reduce(truth[bag]), np.fmax.reduce(truth[bag])
        np.copyto(row, low, where=low == high)
    return found


def disagreements(
    rows: Sequence[Row], truth: Array, bags: Sequence[Bag], columns: Sequence[str]
) -> Iterator[str]:
    """Yields a message for each patient whose slides have different labels."""
    for bag, shared in zip(bags, shared_truth(truth, bags), strict=True):
        for at in np.flatnonzero(np.isnan(shared) & ~np.isnan(truth[bag]).all(0)).tolist():
            numbers = ", ".join(str(number) for number in sorted(rows[n].number for n in bag))
            patient = rows[bag[0]].patient
            yield f"patient {patient!r} has more than one {columns[at]}, in rows {numbers}"


def mixed_patients(cohort: Cohort, truth: Array, columns: Sequence[str]) -> list[str]:
    """Returns a remark on the patients whose slides have different labels, if there are any."""
    patients = cohort.bags(range(len(cohort.rows)), True)
    if not (mixed := list(disagreements(cohort.rows, truth, patients, columns))):
        return []
    more = f", as have {len(mixed) - 1} more" * (len(mixed) > 1)
    return [f"{mixed[0]}{more}. Those count only in the figures for slides."]

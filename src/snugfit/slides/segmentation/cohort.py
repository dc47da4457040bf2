"""A sheet's slides with their annotations, and all that is wrong with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from snugfit.errors import InputError
from snugfit.slides.formats.stored import content_digest
from snugfit.slides.segmentation.annotations import Annotation, all_background, read_annotation
from snugfit.slides.segmentation.classes import MOST_CLASSES, UNCLASSIFIED, ClassRules
from snugfit.slides.segmentation.label_image import pieces
from snugfit.slides.segmentation.regions import Tissue, Truth
from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.checking import Checked, check_slides, threads_for
from snugfit.slides.study.cohorts.leaks import Record, record_of
from snugfit.slides.study.cohorts.opening import Trained
from snugfit.slides.study.mapping import map_in_threads
from snugfit.slides.study.settings import Reading
from snugfit.slides.study.sheets.rows import Row, folded, is_blank, with_one_spelling
from snugfit.slides.study.sheets.sheet import located

COLUMN = "annotation"

_LEAST_ON_MASK = 0.1  # of what is annotated; a rough outline round a biopsy has much glass


@dataclass(frozen=True)
class AnnotatedCohort:
    sheet: Path
    rows: list[Row]
    checked: Checked
    annotations: list[Annotation | None]  # None where there is a problem
    rules: ClassRules

    def slide(self, at: int) -> Slide:
        slide = self.checked.slides[at]
        assert slide
        return slide.closed()

    def classes_in(self, at: int) -> list[str]:
        """Returns the classes of a row, in one spelling and apart from the background."""
        annotation = self.annotations[at]
        return [
            self._spellings[it] for it in self.rules.classes(annotation.names if annotation else ())
        ]

    def truth(self, at: int, classes: Sequence[str]) -> Truth:
        annotation = self.annotations[at]
        assert annotation
        return Truth(annotation.image, self.rules.lookup(annotation.names, classes))

    @cached_property
    def records(self) -> list[Record]:
        found = map(record_of, self.rows, self.checked.slides, self.checked.digests)
        return [it | {COLUMN: row.others[COLUMN]} for it, row in zip(found, self.rows, strict=True)]

    def annotation_digest(self, at: int) -> str | None:
        path = annotation_path(self.sheet, self.rows[at])
        return content_digest(path) if path else None

    @cached_property
    def _spellings(self) -> dict[str, str]:
        found = [name for it in self.annotations if it for name in self.rules.classes(it.names)]
        pairs = zip(found, with_one_spelling(found), strict=True)
        return {name: usual or name for name, usual in pairs}


def annotation_path(sheet: Path, row: Row) -> Path | None:
    """Returns a row's annotation, or None for a slide that is all background."""
    cell = row.others[COLUMN]
    if is_blank(cell):
        raise InputError(f"{row.slide!r} has no {COLUMN}. If it is all background, write `none`.")
    return None if folded(cell) == "none" else located(sheet, cell.replace("\\", "/"))


def open_cohort(
    sheet: Path,
    rows: list[Row],
    reading: Reading,
    rules: ClassRules,
    problems: list[str],
    trained: Trained | None = None,
) -> AnnotatedCohort:
    """Opens the slides and reads their annotations. What is wrong is added to `problems`."""
    checked = check_slides(sheet, rows, reading, trained)

    def attempt(at: int) -> Annotation | str | None:
        try:
            path, slide = annotation_path(sheet, rows[at]), checked.slides[at]
            if path and not path.exists():
                raise InputError(f"{path}: there is no such file")
            if not (path and slide):
                return all_background(slide) if slide else None
            annotation = read_annotation(path, slide, rules)
            _check_on_mask(path, annotation, slide, rules)
            return annotation
        except InputError as error:
            return f"row {rows[at].number}: {error}"

    found = map_in_threads("annotations", attempt, range(len(rows)), threads_for(checked.slides))
    problems += checked.problems + [it for it in found if isinstance(it, str)]
    annotations = [None if isinstance(it, str) else it for it in found]
    return AnnotatedCohort(sheet, rows, checked, annotations, rules)


def _check_on_mask(path: Path, annotation: Annotation, slide: Slide, rules: ClassRules) -> None:
    if not (slide.mask and rules.classes(annotation.names)):
        return
    is_class = np.array([False, *(bool(rules.classes([name])) for name in annotation.names[1:])])
    everywhere, on_mask, tissue = 0, 0, Tissue(slide)
    for piece in pieces(annotation.image.whole):
        if (indices := annotation.image.read(piece)).any():
            everywhere += int(is_class[indices].sum())
            on_mask += int(is_class[tissue.clear_outside(indices, piece, 0)].sum())
    if on_mask < _LEAST_ON_MASK * everywhere:
        raise InputError(
            f"{path}: only {on_mask / everywhere:.0%} of what it marks is on its slide's mask. Is "
            "it of another slide or scale? If it is right, give --mask none."
        )


def doubts(cohort: AnnotatedCohort) -> Iterator[str]:
    """Yields a problem for each name that a new run might take for another class than is meant."""
    rules, members = cohort.rules, range(len(cohort.rows))
    own = [{*map(folded, it.names)} if it else set() for it in cohort.annotations]
    classes = {name for at in members for name in cohort.classes_in(at)}
    if len(classes) >= MOST_CLASSES:
        yield f"the annotations have {len(classes)} classes, and the limit is {MOST_CLASSES - 1}"
    if len(classes) > 1 and UNCLASSIFIED not in rules.renamed:
        for at in (at for at in members if UNCLASSIFIED in own[at]):
            yield (
                f"row {cohort.rows[at].number}: its annotation has contours with no class. Say "
                f"what they are with --rename {UNCLASSIFIED}=CLASS, or =region, =ignore or =skip."
            )
    if classes == {"1", "255"} and all(len(cohort.classes_in(at)) < 2 for at in members):
        yield (
            "some pictures mark with 1 and others with 255. Name both, as in --rename 1=tumour "
            "--rename 255=tumour."
        )
    if all(cohort.annotations):
        known = set().union(*own) - {""}
        for name in sorted(rules.renamed.keys() - known - {"0"}):
            listed = ", ".join(map(repr, sorted(known)))
            yield f"--rename: no annotation has {name!r}. Their names are {listed}."

"""Opens the slides of a sheet, and lists all that is wrong with them before any training."""

import hashlib
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.slides.formats import read_header, verify
from snugfit.slides.formats.scenes import LARGEST
from snugfit.slides.slide import Slide, from_header
from snugfit.slides.study.mapping import counted
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.sheets.rows import Row, folded
from snugfit.slides.study.sheets.sheet import Sheet, read_sheet
from snugfit.slides.study.sheets.splits import Split, divide, split_problems

_USUAL_MPP = 1.0  # a 10x objective: nuclei show, at a sixteenth of the pixels of 40x


class Cohort(NamedTuple):
    rows: list[Row]
    slides: list[Slide]
    classes: list[str]
    splits: list[Split]
    mpp: float | None  # None if no file has a scale
    notes: list[str]  # how the sheet was understood
    files: list[Path]  # the sheet, and all that it names


def prepared(slide: Slide, mpp: float | None, mask: str | Path) -> Slide:
    """Returns the slide as the model sees it."""
    verify(slide.header)
    if mpp:
        slide = slide.at(mpp)
    return slide if mask == "none" else slide.masked(mask)


def examine(sheet: Path, settings: RunSettings, earlier: StudyRun | None = None) -> Cohort:
    """Reads a sheet, and opens and checks its slides. `earlier` is the run that is being
    resumed."""
    rows, problems, notes = read_sheet(sheet, settings.patient_column, settings.folds)
    # Sorted, so that the order of the sheet does not change the run.
    rows = sorted(
        (row for row in rows if row.slide), key=lambda it: (folded(it.slide), it.scene or 0)
    )
    migrated = earlier if earlier and earlier.is_migrated else None
    if migrated:
        rows, problems, notes = _as_recorded(rows, migrated)
    opened = {}
    for row in rows:
        path = _located(sheet, row.slide).expanduser().absolute()
        try:
            header = read_header(path, row.scene, 16 if migrated else settings.bits)
            opened[row] = from_header(header, settings.slide_mpp, row.mpp or settings.override_mpp)
        except InputError as error:
            problems.append(f"row {row.number}: {error}")
    problems += _duplicates(opened)
    scales = [slide.mpp for slide in opened.values() if slide.mpp]
    mpp = settings.mpp or (max(_USUAL_MPP, statistics.median(scales)) if scales else None)
    masks = {row: _located(sheet, row.mask) for row in opened if row.mask}
    for row in counted(opened, "checking"):
        mask = "none" if settings.mask == "none" else masks.get(row, settings.mask)
        is_at_level_0 = migrated and not opened[row].mpp
        try:
            opened[row] = prepared(opened[row], None if is_at_level_0 else mpp, mask)
        except InputError as error:
            problems.append(f"row {row.number}: {error}")
    labelled = [row for row in rows if row.label]
    splits = divide(labelled, settings.folds, settings.seed)
    if problems := problems + split_problems(labelled, splits):
        listed = "".join(f"\n  {problem}" for problem in problems)
        understood = f" ({'; '.join(notes)})" * any(row.patient for row in rows)
        raise InputError(f"{sheet} cannot be trained on yet{understood}:{listed}")
    classes = sorted({row.label for row in rows}, key=folded)
    files = [sheet, *masks.values(), *(slide.header.path for slide in opened.values())]
    return Cohort(rows, list(opened.values()), classes, splits, mpp, notes, files)


def _as_recorded(rows: list[Row], run: StudyRun) -> Sheet:
    """Returns the rows as a migrated run read them, since its splits must stay as they were."""
    records, kept = {record["slide"]: record for record in run.slides}, []
    for row in rows:
        record = records.get(row.slide, row._asdict())
        before = {name: record[name] for name in ("split", "patient")}
        kept.append(row._replace(**before, mpp=None, scene=LARGEST))
    if [row._replace(scene=LARGEST) for row in rows] != kept:
        warnings.warn(
            f"{run.folder} goes on with the patients, splits and scales that it was begun with, "
            "but the sheet now gives others. If a patient is in two splits, train again.",
            stacklevel=1,
        )
    return Sheet(kept, [], ["patients: as recorded in run.json"])


def _located(sheet: Path, name: str) -> Path:
    """Returns the path that a sheet names. A sheet from Windows or macOS may spell a name with
    other capitals or other accent marks."""
    path = sheet.parent
    for part in Path(name).parts:
        try:
            if not (path / part).exists():
                alike = [other for other in path.iterdir() if folded(other.name) == folded(part)]
                part = alike[0].name if len(alike) == 1 else part
        except (OSError, ValueError):  # opening it will say why
            return sheet.parent / name
        path /= part
    return path


def _duplicates(opened: dict[Row, Slide]) -> Iterator[str]:
    """Yields a message for each slide with the content of another. Only files of the same length
    are read."""
    by_length = defaultdict(list)
    for row, slide in opened.items():
        by_length[slide.header.path.stat().st_size].append(row)
    for rows in (rows for rows in by_length.values() if len(rows) > 1):
        seen: dict[tuple[bytes, int], Row] = {}
        for row in sorted(rows, key=lambda row: row.number):
            header = opened[row].header
            with header.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            first = seen.setdefault((digest, header.sources[0]), row)
            if first is not row:
                yield (
                    f"row {row.number}: {row.slide!r} is a duplicate of {first.slide!r} in row "
                    f"{first.number}"
                )

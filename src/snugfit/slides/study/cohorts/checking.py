"""Opens and checks all the slides of a sheet, on several threads."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from snugfit.errors import InputError
from snugfit.slides.cells import THREADS
from snugfit.slides.channels import commonest, matched
from snugfit.slides.formats import read_header
from snugfit.slides.masks import preview
from snugfit.slides.slide import Slide, from_header
from snugfit.slides.study.cohorts.digests import digests_of, duplicates
from snugfit.slides.study.cohorts.opening import Trained, prepared
from snugfit.slides.study.mapping import map_in_threads
from snugfit.slides.study.settings import Reading
from snugfit.slides.study.sheets.rows import Row
from snugfit.slides.study.sheets.sheet import located
from snugfit.slides.study.writing import one_of_many
from snugfit.units import MiB

_USUAL_MPP = 1.0  # a 10x objective: nuclei show, at a sixteenth of the pixels of 40x
_MOST_HELD = 1024 * MiB  # by the threads together, of pictures that are decoded whole


class Checked(NamedTuple):
    slides: list[Slide | None]  # for each row; None where there is a problem
    digests: list[list[str]]
    mpp: float | None  # None if no file has a scale
    channels: tuple[str, ...]
    problems: list[str]


def check_slides(
    sheet: Path,
    rows: Sequence[Row],
    reading: Reading,
    trained: Trained | None = None,
    *,
    channels: Sequence[str] | None = None,
    is_migrated: bool = False,
    are_read: bool = True,
) -> Checked:
    """Returns the slides at one scale, with their masks, and all that is wrong with them.

    Args:
        trained: the run that they are new to. `reading` then has only what the user gave.
        channels: those that they must have; by default, those that most have.
        is_migrated: whether to allow what the first release did: a slide with no scale among
            others, and duplicates in other files.
        are_read: whether a model will read them. If not, they stay at level 0 with no mask.
    """
    slides: list[Any] = [None] * len(rows)
    digests: list[list[str]] = [[] for _ in rows]
    problems: list[str] = []

    def for_each(doing: str, work: Callable[[int], Slide], members: Sequence[int]) -> None:
        def attempt(at: int) -> str | None:
            try:
                slides[at] = work(at)
            except InputError as error:
                slides[at] = None
                return f"row {rows[at].number}: {error}"
            return None

        threads = threads_for([slides[at] for at in members])
        problems.extend(filter(None, map_in_threads(doing, attempt, members, threads)))

    def opened(at: int) -> Slide:
        row, path = rows[at], located(sheet, rows[at].slide)
        own = reading._replace(
            override_mpp=row.mpp or reading.override_mpp, channels=row.channels or reading.channels
        )
        if trained:
            return trained.at_level_0(path, own, row.scene)
        header = read_header(path, row.scene, own.bits, own.channels)
        return from_header(header, own.slide_mpp, own.override_mpp)

    def checked(at: int) -> Slide:
        slide, row = slides[at], rows[at]
        if not (trained or is_migrated):
            header = matched(slide.header, labels, by_name=not row.channels)
            slide = from_header(header, None, None)
        if are_read:
            own = located(sheet, row.mask) if row.mask and mask != "none" else mask
            slide = prepared(slide, None if is_migrated and not slide.mpp else mpp, own)
        digests[at] = digests_of(slide.header)
        return slide  # type: ignore[no-any-return]

    for_each("opening", opened, range(len(rows)))
    present = [at for at, slide in enumerate(slides) if slide]
    labels = commonest(slides[at].header for at in present) if channels is None else (*channels,)
    scales = [slides[at].mpp for at in present if slides[at].mpp]
    mpp = reading.mpp or (max(_USUAL_MPP, statistics.median(scales)) if scales else None)
    mpp = trained.reading.mpp if trained else mpp
    mask = reading.mask or (trained.reading.mask if trained else "tissue")
    for_each("checking", checked, present)
    problems += [] if is_migrated else duplicates(rows, digests)
    return Checked(slides, digests, mpp, labels, problems)


def threads_for(slides: Sequence[Slide | None]) -> int:
    held = max((slide.header.held for slide in slides if slide), default=0)
    return max(1, min(THREADS, _MOST_HELD // max(1, held)))


def refuse(what: str, problems: Sequence[str]) -> None:
    """Raises one error that lists all the problems, if there are any."""
    if problems:
        raise InputError(what + ":" + "".join(f"\n  {it}" for it in dict.fromkeys(problems)))


def save_previews(slides: Sequence[Slide], paths: Sequence[Path]) -> None:
    """Writes the previews of the masks that are not there yet."""

    def draw(at: int) -> Image | None:
        return preview(slides[at].header, mask) if (mask := slides[at].mask) else None

    save_missing_previews(paths, draw, threads_for(slides))


def save_missing_previews(
    paths: Sequence[Path], draw: Callable[[int], Image | None], threads: int
) -> None:
    """Writes what `draw` returns, if anything, for the index of each path that has no file."""

    def save(at: int) -> None:
        if (picture := draw(at)) is not None:
            with one_of_many(paths[at], is_durable=False) as partial:
                picture.save(partial, "PNG", compress_level=1)

    missing = [at for at, path in enumerate(paths) if not path.exists()]
    map_in_threads("previews", save, missing, threads)

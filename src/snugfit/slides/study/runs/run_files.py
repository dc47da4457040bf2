"""Tells the files that a run writes from the user's own, which may be in the same folder."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from snugfit.errors import InputError
from snugfit.slides.study.features.folder import ENCODER
from snugfit.slides.study.runs.run import VERSION, StudyRun, is_run, open_run
from snugfit.slides.study.sheets.rows import folded
from snugfit.slides.study.writing import is_empty

_WEIGHTS = "best.safetensors", "last.safetensors"
_NEWER = "patients.csv", "report.html"  # that runs of earlier versions did not write


def check_free(folder: Path, overwrite: bool) -> StudyRun | None:
    """Raises unless a new run may go there. Returns the run that it would replace."""
    earlier = open_run(folder) if is_run(folder) else None
    check_vacant(folder, bool(earlier), overwrite)
    return earlier


def check_vacant(folder: Path, has_run: bool, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --output names a folder")
    if has_run and not overwrite:
        raise InputError(
            f"{folder} holds a run already. Go on with --resume, replace it with --overwrite, or "
            "choose another --output."
        )
    if not (has_run or is_empty(folder)):
        raise InputError(
            f"{folder} exists, and is neither empty nor a run. Choose another --output."
        )


def check_resumable(run: StudyRun) -> None:
    """Raises if an older run would now write over a file of the user's."""
    for path in (run.folder / name for name in _NEWER if not _has_newer_files(run)):
        if os.path.lexists(path):
            raise InputError(f"the run would replace {path}, which it did not write. Move it.")


def _has_newer_files(run: StudyRun) -> bool:
    return run.first_version == VERSION or run.thresholds is not None


def preview_path(folder: Path, slide: Path, number: int) -> Path:
    return folder / "masks" / f"{slide.stem[:60]}-{number}.png"


def replace_run(old: StudyRun, new: StudyRun, inputs: Iterable[Path]) -> None:
    replace_files(old.folder, _files_of(old), _files_of(new), inputs)


def replace_files(root: Path, doomed: set[Path], wanted: set[Path], inputs: Iterable[Path]) -> None:
    """Removes an old run's files, or raises and removes none if anything else would be lost.
    `wanted` are the existing files that the new run would write."""
    real = {os.path.realpath(path) for path in doomed}
    if needed := next((path for path in inputs if os.path.realpath(path) in real), None):
        raise InputError(
            f"--overwrite would delete {needed}, which the new run reads. Copy it elsewhere, or "
            "choose another --output."
        )
    if foreign := sorted(wanted - doomed):
        raise InputError(
            f"the new run would replace {foreign[0]}, which the old one did not write. Move it, or "
            "choose another --output."
        )
    for path in doomed:
        path.unlink()
    folders = {folder for path in doomed for folder in path.parents if root in folder.parents}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # it still holds files of the user's
            folder.rmdir()


def runner_files(folder: Path) -> list[Path]:
    names = "metrics.csv", *(f"checkpoints/{name}" for name in (*_WEIGHTS, ".lock"))
    return [*(folder / name for name in names), *folder.glob("tensorboard/events.out.tfevents.*")]


def _files_of(run: StudyRun) -> set[Path]:
    """Returns the files in the run's folder that have a name which this run writes."""
    named = [run.folder / name for name in ("predictions.csv", "results.json")]
    named += [run.folder / name for name in _NEWER if _has_newer_files(run)]
    if run.features:
        named += [run.folder / ENCODER] * bool(run.architecture)
    else:
        named += [run.folder / f"features/{at}.npy" for at in range(len(run.slides))]
    for folder in run.model_folders:
        named += [*runner_files(folder), *(folder / name for name in _WEIGHTS)]
    if run.settings.mask != "none" and not run.features:
        # A sheet may spell a slide's name with other capitals than its file has.
        previews = {
            folded(preview_path(run.folder, Path(row["slide"]), number).name)
            for number, row in enumerate(run.slides, 1)
        }
        named += [path for path in run.folder.glob("masks/*") if folded(path.name) in previews]
    return set(filter(os.path.lexists, named))

"""Finds and checks the cached features of a sheet's slides."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

from snugfit.errors import InputError
from snugfit.slides.slide import Slide, is_same_scale
from snugfit.slides.study.cohorts.cache import remembered
from snugfit.slides.study.cohorts.checking import Checked
from snugfit.slides.study.features.files import FeatureFile, FeatureKind, described, examine_file
from snugfit.slides.study.features.folder import candidates
from snugfit.slides.study.mapping import map_in_threads
from snugfit.slides.study.sheets.rows import Row
from snugfit.slides.study.sheets.sheet import located


def feature_file(path: Path, slide: Slide | None = None) -> FeatureFile:
    found = remembered([path], "features", lambda: examine_file(path))
    return described(path, found, slide.header.mpp[0] if slide and slide.header.mpp else None)


def find_features(folder: Path, row: Row) -> Path:
    names = candidates(row)
    # `located` finds a name under other capitals, which takes longer.
    for find in (lambda name: folder / name), (lambda name: located(folder / "_", name)):
        if path := next(filter(Path.is_file, map(find, names)), None):
            return path
    raise InputError(f"{folder} has no features of {row.slide!r}, as {Path(names[-1]).name}")


def check_features(
    folder: Path, rows: Sequence[Row], checked: Checked, kind: FeatureKind | None
) -> tuple[list[FeatureFile | None], FeatureKind | None, list[str]]:
    """Returns each row's features, their kind, and all that is wrong with them.

    They have to be of `kind`, or else of the kind that most are. The slides need not be there.
    """
    if not folder.is_dir():
        raise InputError(f"--features {folder}: there is no such folder")

    def examined(at: int) -> FeatureFile | str:
        try:
            return feature_file(find_features(folder, rows[at]), checked.slides[at])
        except InputError as error:
            return str(error)

    results = map_in_threads("features", examined, range(len(rows)))
    files = [None if isinstance(it, str) else it for it in results]
    kind, problems = kind or _commonest([file.kind for file in files if file]), []
    for at, found in enumerate(results):
        if not isinstance(found, str):
            assert kind
            found = mismatch(found, kind, checked.slides[at], checked.digests[at])
        problems += [f"row {rows[at].number}: {found}"] * bool(found)
    return files, kind, problems


def _commonest(kinds: Sequence[FeatureKind]) -> FeatureKind | None:
    if not kinds:
        return None
    usual = Counter(kind._replace(microns=None) for kind in kinds).most_common(1)[0][0]
    sides = [it.microns for it in kinds if it.microns and it._replace(microns=None) == usual]
    return usual._replace(microns=median_low(sides) if sides else None)


def mismatch(file: FeatureFile, kind: FeatureKind, slide: Slide | None, digests: list[str]) -> str:
    if difference := file.kind.difference(kind):
        return f"{file.path} is {difference}"
    if digests and file.slide_digests and {*digests}.isdisjoint(file.slide_digests):
        return f"{file.path} has the features of another slide than {slide and slide.header.path}"
    now = slide and slide.header.mpp and slide.header.mpp[0]
    is_corrected = slide and now != slide.header.stated_mpp
    if is_corrected and now and file.slide_mpp and not is_same_scale(now, file.slide_mpp):
        return (
            f"{file.path} is at another scale: its slide was taken to have {file.slide_mpp:g} "
            f"microns per pixel, not {now:g}"
        )
    return ""

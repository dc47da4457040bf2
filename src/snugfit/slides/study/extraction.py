"""Caches the features of a sheet's slides. A file that is there is complete, so it resumes."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from snugfit.checkpoint.writing import write_tensors
from snugfit.distributed.group.world import World
from snugfit.errors import InputError
from snugfit.runner import Runner
from snugfit.slides.slide import Slide
from snugfit.slides.study.cohorts.checking import Checked, check_slides, refuse, save_previews
from snugfit.slides.study.cohorts.cohort import in_order
from snugfit.slides.study.cohorts.opening import Trained
from snugfit.slides.study.features.encoding import encode
from snugfit.slides.study.features.files import FeatureKind, attributes_of, write_features
from snugfit.slides.study.features.folder import (
    ENCODER,
    RECORD,
    FeatureFolder,
    new_paths,
    open_features,
    preview_of,
)
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.slides.study.models.classifier import PatchEncoder
from snugfit.slides.study.models.encoders import build_encoder, create_encoder, digest_of
from snugfit.slides.study.models.sources import find_model
from snugfit.slides.study.settings import RunSettings, check_unchanged
from snugfit.slides.study.sheets.rows import Row
from snugfit.slides.study.sheets.sheet import read_sheet
from snugfit.slides.study.tensor_files import read_tensors
from snugfit.slides.study.writing import is_empty, shared_output

_PER_SHEET = "slide_mpp", "override_mpp", "bits", "channels"  # may differ for another cohort


def extract(
    sheet: Path,
    path: Path,
    given: dict[str, Any],
    hardware: dict[str, Any],
    say: Callable[[str], None],
    world: World,
) -> None:
    """Writes the files that `path` lacks. `given` has the `RunSettings` that the user named."""
    rows, problems, _ = read_sheet(sheet, "none", labels=(), uses_splits=False)
    rows, folder = in_order(rows), open_features(path)
    if folder:
        fixed = {name: value for name, value in given.items() if name not in _PER_SHEET}
        check_unchanged(folder.settings, fixed, path)
        settings = replace(folder.settings, **given)
        trained = Trained(settings.reading._replace(mpp=folder.kind.mpp), folder.channels, [])
        own = settings.reading._replace(channels=given.get("channels"))
        checked = check_slides(sheet, rows, own, trained)
    elif path.is_file() or not is_empty(path):
        raise InputError(
            f"{path} is neither empty nor a folder of features. Choose another --output."
        )
    else:
        settings = RunSettings(**given)
        mpp = settings.mpp or find_model(settings.model).mpp
        checked = check_slides(sheet, rows, settings.reading._replace(mpp=mpp))
    paths = new_paths(path, rows)
    missing = list(_missing(rows, checked, paths, problems))
    refuse(f"{sheet} cannot be read yet", problems + checked.problems)
    slides: list[Any] = checked.slides
    if folder and (path / ENCODER).exists():
        model = PatchEncoder(build_encoder(folder.architecture))
        model.load_state_dict(read_tensors(path / ENCODER))
    else:
        folder, model = _new_folder(path, settings, checked)
    missing = world.gather("the features to find", missing)[0]
    say(f"{_describe(folder.kind)}; {len(missing)} of {len(rows)} slides to do")
    own_slides = (slides[at] for at in missing[world.rank :: world.size])

    def begin() -> None:
        _begin(folder, model)
        save_previews(slides, list(map(preview_of, paths)))

    with (
        Runner(model, precision=settings.precision, **hardware) as runner,
        shared_output(path / RECORD, world, begin),
        closing(encode(runner, own_slides, folder.architecture.patch or ())) as found,
    ):

        def store(at: int) -> int:
            features, header = next(found), slides[at].header
            about = {
                "slide_sha256": " ".join(checked.digests[at]),
                "view_sha256": _view(slides[at]),
            }
            write_features(paths[at], features, folder.kind, header.mpp and header.mpp[0], **about)
            return len(features.coverage)

        patches = sum(map_over_ranks(world, "encoding", store, missing))
    say(f"{path} has the features of {len(rows)} slides; {patches:,} patches are new")


def _new_folder(
    path: Path, settings: RunSettings, checked: Checked
) -> tuple[FeatureFolder, PatchEncoder]:
    torch.manual_seed(0)  # for --weights none
    source, slides = find_model(settings.model), list(filter(None, checked.slides))
    encoder = create_encoder(source, settings.weights, settings.patch_size, slides, in_patches=True)
    about = encoder.architecture
    assert about.patch
    kind = FeatureKind(about.width, settings.model, digest_of(encoder), about.patch[1], checked.mpp)
    settings = replace(settings, mpp=checked.mpp)
    return FeatureFolder(path, settings, about, kind, [*checked.channels]), PatchEncoder(encoder)


def _begin(folder: FeatureFolder, model: PatchEncoder) -> None:
    if not (stored := open_features(folder.path)):
        folder.save()
    elif difference := stored.kind.difference(folder.kind):
        raise InputError(f"{folder.path} has features {difference}. Choose another --output.")
    if not (folder.path / ENCODER).exists():
        write_tensors(folder.path / ENCODER, model.state_dict(), {})


def _missing(
    rows: Sequence[Row], checked: Checked, paths: Sequence[Path], problems: list[str]
) -> Iterator[int]:
    """Yields the rows that have no features, or whose mask or scale has changed."""
    for at, (row, slide, path) in enumerate(zip(rows, checked.slides, paths, strict=True)):
        if not slide:
            continue
        try:
            stored = attributes_of(path) if path.exists() else {}
        except InputError as error:
            problems.append(f"row {row.number}: {error}. Delete it.")
            continue
        digests = {*stored.get("slide_sha256", "").split()}
        if path.exists() and digests.isdisjoint(checked.digests[at]):
            problems.append(
                f"row {row.number}: {path} has the features of another slide than {row.slide!r}. "
                "Delete it, or choose another --output."
            )
        elif not stored or stored["view_sha256"] != _view(slide):
            yield at


def _view(slide: Slide) -> str:
    """Returns a digest of what, beside its file, decides the pixels of a slide."""
    header, mask = slide.header, slide.mask.image().tobytes() if slide.mask else b""
    options = repr((slide.extent, header.bits, header.channels))
    return hashlib.sha256(options.encode() + mask).hexdigest()


def _describe(kind: FeatureKind) -> str:
    patches = f"{kind.width} numbers for each patch of {kind.patch} pixels"
    return f"{kind.encoder}: {patches}, at {kind.scale}"

"""The settings that a new run takes from its features, or from the run that it goes on from."""

from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.slides.study.features.folder import OPTIONS, open_features
from snugfit.slides.study.runs.loading import check_trained
from snugfit.slides.study.runs.run import StudyRun
from snugfit.slides.study.settings import option, typed

_FIXED = "task", "label", "time", "event", "order", "positive", "pool", "folds"
_OF_THE_ENCODER = "model", "weights", "patch_size"
_KEPT = (
    *("bag", "patient_column", "site_column", "seed", "precision", "norm"),
    *("slide_mpp", "override_mpp", "bits", "channels", "mask"),
)


def inherited(given: dict[str, Any], start: StudyRun | None) -> dict[str, Any]:
    """Returns defaults for the options that are not `given`, or raises if those contradict them."""
    found = _of_run(given, start) if start else {}
    if not given.get("features"):
        return found
    if start and not start.features:
        raise InputError(
            f"--from {start.folder}: that run trained its encoder, and reads no --features"
        )
    if not (folder := open_features(Path(given["features"]))):
        return {"model": ""} | found
    if given.get("mask", folder.settings.mask) != folder.settings.mask:
        raise InputError(f"the features were made with --mask {folder.settings.mask}")
    return found | {name: getattr(folder.settings, name) for name in OPTIONS}


def _of_run(given: dict[str, Any], start: StudyRun) -> dict[str, Any]:
    check_trained(start)
    has_encoder = start.architecture or not start.features
    if not (has_encoder or given.get("model") or given.get("features")):
        raise InputError(
            f"--from {start.folder}: it was trained on another program's features. Name their "
            "encoder with --model."
        )
    fixed = {name: getattr(start.settings, name) for name in _FIXED}
    if has_encoder:
        fixed |= {name: getattr(start.settings, name) for name in _OF_THE_ENCODER}
    for name in fixed.keys() & given.keys():
        if given[name] != fixed[name]:
            raise InputError(
                f"--from {start.folder} has {option(name)} {typed(fixed[name])}, and cannot go on "
                f"with {typed(given[name])}. Leave the option out."
            )
    return fixed | {name: getattr(start.settings, name) for name in _KEPT}

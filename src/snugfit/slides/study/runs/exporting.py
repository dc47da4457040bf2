"""Writes a run as one file, which holds no patient's ID, no slide's name and no path."""

from dataclasses import replace
from pathlib import Path

from snugfit.checkpoint.writing import write_tensors
from snugfit.errors import InputError
from snugfit.runner.tensor_files import TensorFile
from snugfit.slides.study.cohorts.leaks import anonymous
from snugfit.slides.study.runs.loading import (
    FROZEN,
    fold_prefix,
    fold_state,
    frozen_state,
    untrained_encoder,
)
from snugfit.slides.study.runs.run import EXPORT_KEY, StudyRun
from snugfit.slides.study.runs.thresholds import fixed_thresholds


def export(run: StudyRun, path: Path) -> None:
    if path.exists() and not TensorFile(path).metadata().get(EXPORT_KEY):
        raise InputError(f"{path} has other weights than an export's. Choose another --output.")
    tensors = {FROZEN + name: tensor for name, tensor in frozen_state(run).items()}
    for fold in range(run.settings.folds):
        tensors |= {fold_prefix(fold) + name: it for name, it in fold_state(run, fold).items()}
    architecture = run.architecture
    if not (architecture or run.features):
        architecture = untrained_encoder(run).architecture
    model = architecture.name if architecture else Path(run.settings.model).name
    paths = {"model": model, "weights": None, "features": None, "start": None}
    shared = replace(
        run,
        settings=replace(run.settings, **paths),  # type: ignore[arg-type]
        architecture=architecture,
        features=kind._replace(encoder=model) if (kind := run.features) and architecture else kind,
        slides=anonymous(run.slides),
        inherited=anonymous(run.inherited),
        thresholds=fixed_thresholds(run),
        limits={},
    )
    write_tensors(path, tensors, {EXPORT_KEY: shared.to_json()})

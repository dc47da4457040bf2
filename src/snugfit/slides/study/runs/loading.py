"""The trained models of a run, from its folder or from an export."""

import os
from pathlib import Path

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.runner.checkpoints import Checkpoint
from snugfit.slides.study.features.folder import ENCODER
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.encoders import Encoder, build_encoder, create_encoder
from snugfit.slides.study.models.lora import merged
from snugfit.slides.study.models.sources import find_model
from snugfit.slides.study.runs.run import RECORD, StudyRun, open_run
from snugfit.slides.study.tensor_files import read_tensors

State = dict[str, Tensor]
FROZEN = "frozen/"  # starts the names of an export's encoder, if all folds share it


def load(path: str | os.PathLike[str], fold: int = 1) -> Classifier:
    """Returns the best model of a run's folder or of an export, in evaluation mode.

    Call it as `model(**model.inputs(slide, ...))`, on slides that are opened at `model.mpp`.
    """
    run = open_run(Path(path).expanduser())
    if fold not in range(1, run.settings.folds + 1):
        raise InputError(f"fold={fold!r}: it must be from 1 to {run.settings.folds}")
    with torch.random.fork_rng(devices=[]):
        model = untrained_model(run, with_encoder=bool(run.architecture or not run.features))
    model.load_parts(frozen_state(run) | fold_state(run, fold - 1))
    return model.eval()


def untrained_encoder(run: StudyRun) -> Encoder:
    check_has_encoder(run)
    if run.architecture:
        return build_encoder(run.architecture)
    return create_encoder(find_model(run.settings.model), "none")  # the first release kept a name


def check_has_encoder(run: StudyRun) -> None:
    if run.features and not run.architecture:
        raise InputError(
            f"{run.folder} was trained on another program's features, so it has no encoder for "
            "slides. Give it features from the same encoder, with --features."
        )


def untrained_model(run: StudyRun, with_encoder: bool) -> Classifier:
    encoder = untrained_encoder(run) if with_encoder else None
    model = Classifier(encoder, run.task, run.settings, run.features.width if run.features else 0)
    model.mpp = run.mpp
    return model


def best_checkpoint(folder: Path) -> Path:
    """Returns the best checkpoint, or the last one if there was nothing to validate on."""
    for name in "best", "last":
        if (path := folder / f"checkpoints/{name}.safetensors").exists():
            return path
    raise InputError(f"{folder} has no checkpoint yet. Finish the run with --resume.")


def check_trained(run: StudyRun) -> None:
    for folder in [] if run.is_export else run.model_folders:
        best_checkpoint(folder)


def fold_state(run: StudyRun, fold: int) -> State:
    """Returns the weights that a fold, from 0, has trained. Adapters are merged into them."""
    if run.is_export:
        return read_tensors(run.folder, fold_prefix(fold))
    return merged(Checkpoint(best_checkpoint(run.model_folders[fold]))["model"])


def fold_prefix(fold: int) -> str:
    return f"fold-{fold + 1}/"


def frozen_state(run: StudyRun) -> State:
    """Returns the weights of the encoder whose features a run was trained on, if it has them."""
    if not (run.features and run.architecture):
        return {}
    return read_tensors(run.folder, FROZEN) if run.is_export else read_tensors(run.folder / ENCODER)


def files_read(run: StudyRun) -> list[Path]:
    """Returns the files that a run's predictions depend on."""
    checkpoints = (path for folder in run.model_folders for path in folder.glob("checkpoints/*"))
    return [run.folder, run.folder / RECORD, run.folder / ENCODER, *checkpoints]

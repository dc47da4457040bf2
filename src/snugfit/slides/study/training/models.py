"""The model that a fold starts with, and its optimizer."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snugfit.errors import InputError
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.encoders import Encoder, build_encoder, create_encoder, freeze
from snugfit.slides.study.models.linear_probe import penalty
from snugfit.slides.study.models.lora import add_adapters
from snugfit.slides.study.models.sources import find_model
from snugfit.slides.study.runs.loading import fold_state, frozen_state, untrained_encoder
from snugfit.slides.study.runs.run import StudyRun, open_run
from snugfit.slides.study.training.study import Study

_WARM_UP = 0.05  # of the steps; Adam's first ones move every weight by the whole rate


def new_model(run: StudyRun, study: Study, fold: int, is_begun: bool) -> Classifier:
    """Returns a fold's model. If it `is_begun`, a checkpoint has its weights."""
    settings = run.settings
    torch.manual_seed(settings.seed)
    start = open_run(Path(settings.start)) if settings.start and not is_begun else None
    if run.features:
        model = Classifier(None, run.task, settings, run.features.width)
    else:
        encoder = untrained_encoder(run) if is_begun else _encoder(run, study, start)
        freeze(encoder.module, settings.freeze)
        model = Classifier(encoder, run.task, settings)
    if start:
        model.load_parts(({} if run.features else frozen_state(start)) | fold_state(start, fold))
    if settings.lora:
        add_adapters(model.encoder, settings.lora)
    return model


def _encoder(run: StudyRun, study: Study, start: StudyRun | None) -> Encoder:
    if start and start.architecture:
        return build_encoder(start.architecture)
    settings, cohort = run.settings, study.cohort
    slides = [
        it for it, row in zip(cohort.slides, cohort.rows, strict=True) if it and row.split != "test"
    ]
    kind = start and start.features  # another program's, so the user has named their encoder
    weights = "none" if start and not kind else settings.weights
    encoder = create_encoder(
        find_model(settings.model), weights, settings.patch_size, slides, bool(kind)
    )
    if kind and kind.width != encoder.architecture.width:
        raise InputError(
            f"--model {settings.model} gives {encoder.architecture.width} numbers for each patch, "
            f"and the features of {settings.start} have {kind.width}"
        )
    return encoder


def new_optimizer(
    model: Classifier, lr: float, samples: int | None = None
) -> torch.optim.Optimizer:
    """Returns Adam. With `samples`, the head keeps the penalty that it was fitted with: at the
    rates for cached features, it would soon learn them by heart."""
    trained: list[nn.Parameter] = [p for p in model.parameters() if p.requires_grad]
    if not samples:
        return torch.optim.Adam(trained, lr)
    groups: list[dict[str, Any]] = [
        {"params": [model.head.weight], "weight_decay": 2 * penalty(model, samples)},
        {"params": [p for p in trained if p is not model.head.weight]},
    ]
    return torch.optim.Adam(groups, lr)


def rate(step: int, steps: int) -> float:
    """Returns the factor of the learning rate: a linear warm-up, and a cosine decay."""
    rising = min(1, (step + 1) / math.ceil(_WARM_UP * steps))
    return rising * (1 + math.cos(math.pi * step / steps)) / 2

"""Encoders of timm and of transformers, behind one set of functions."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.slides.intensities import channel_statistics
from snugfit.slides.slide import Slide
from snugfit.slides.study.models.architecture import Architecture
from snugfit.slides.study.models.sources import ModelSource, explained
from snugfit.slides.study.models.timm_encoders import makes_a_map


class Encoder(NamedTuple):
    module: nn.Module
    architecture: Architecture


def create_encoder(
    source: ModelSource,
    weights: str | None = None,
    patch_size: int | None = None,
    slides: Sequence[Slide] = (),
    in_patches: bool = False,
) -> Encoder:
    """Loads a model with no classifier. `weights` is a file, "none", or None for its own.

    If `slides` are of fluorescence, it takes their channels, and is normalised for them. One that
    can run on a whole slide does so, unless there is a `patch_size` or `in_patches` is true.
    """
    labels = slides[0].header.labels if slides else ()
    channels = len(labels) or 3
    module, found = _library(source.library).create(source, weights, channels, patch_size)
    if labels:
        mean, std = channel_statistics(slides)
        found = replace(found, mean=mean, std=std)
    if found.library == "timm" and not (in_patches or patch_size):
        with explained(source.name):
            found = replace(found, patch=None) if makes_a_map(module, channels) else found
    if found.patch:
        with explained(source.name), torch.no_grad():
            width = embed(module.eval(), found, torch.zeros(1, channels, *found.patch)).shape[1]
    else:
        width = getattr(module, "head_hidden_size", None) or module.num_features
    # As it is read back from a file, so that the two compare as equal.
    fields = json.loads(json.dumps(asdict(found) | {"width": width}))
    return Encoder(module, Architecture(**fields))


def build_encoder(architecture: Architecture) -> Encoder:
    """Returns an encoder with random weights. It needs no hub."""
    return Encoder(_library(architecture.library).build(architecture), architecture)


def embed(module: nn.Module, architecture: Architecture, patches: Tensor) -> Tensor:
    """Returns a vector for each normalised patch."""
    return _library(architecture.library).embed(module, patches)  # type: ignore[no-any-return]


def digest_of(encoder: Encoder) -> str:
    """Returns a digest of all that decides its features: weights, normalisation and patch size."""
    about = encoder.architecture
    digest = hashlib.sha256(repr((about.mean, about.std, about.patch)).encode())
    for tensor in encoder.module.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def freeze(encoder: nn.Module, patterns: Sequence[str]) -> None:
    """Stops training the parameters that match. A pattern names parameters, or a module that holds
    them."""
    for pattern in patterns:
        named = encoder.named_parameters()
        found = [p for n, p in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not found:
            parts = dict.fromkeys(name.partition(".")[0] for name, _ in encoder.named_parameters())
            raise InputError(
                f"--freeze {pattern} matches nothing. The parts are {', '.join(parts)}."
            )
        for parameter in found:
            parameter.requires_grad_(False)


def _library(name: str) -> Any:
    """Imports a library only for its own models, since transformers takes seconds."""
    return import_module(f"snugfit.slides.study.models.{name}_encoders")

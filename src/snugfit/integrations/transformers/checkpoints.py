"""Keeps a Trainer's checkpoints within the budget, where it would hold each one whole."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from snugfit.capture.weightless import meta_copy
from snugfit.checkpoint import load, save
from snugfit.checkpoint.layout import index_name, single_name
from snugfit.checkpoint.shards import find_tensors, listed
from snugfit.checkpoint.state import state_of, ties_in
from snugfit.checkpoint.streaming import has_pages
from snugfit.errors import InputError
from snugfit.integrations.steps import Function, Override
from snugfit.integrations.transformers.matching import fill_from_recipes, match

Fit = Callable[[nn.Module, Any], None]  # takes the model and its optimizer


def stream_checkpoints(trainer: Any, fit: Fit) -> None:
    """Makes a Trainer save and load a paged model piece by piece."""
    Override(trainer, "_load_from_checkpoint", partial(_load_weights, trainer))
    Override(trainer, "_load_best_model", partial(_load_best, trainer))
    Override(trainer, "_load_optimizer_and_scheduler", partial(_load_optimizer, trainer, fit))
    Override(trainer, "_save", partial(_save, trainer))


def _load_weights(trainer: Any, plain: Function, folder: str, *args: Any, **kwargs: Any) -> None:
    if not _restored(trainer.model, Path(folder)):
        plain(folder, *args, **kwargs)


def _load_best(trainer: Any, plain: Function) -> None:
    if not _restored(trainer.model, Path(trainer.state.best_model_checkpoint)):
        plain()


def _load_optimizer(trainer: Any, fit: Fit, plain: Function, folder: str | None) -> None:
    fit(trainer.model, trainer.optimizer)
    read = torch.load

    def mapped(file: Any, map_location: Any = None, **options: Any) -> Any:
        # With several processes, Trainer would read all of the state onto the device.
        return read(file, map_location and "cpu", **options | {"mmap": True})

    with mock.patch("torch.load", mapped):
        plain(folder)


def _save(trainer: Any, plain: Function, *args: Any, **kwargs: Any) -> None:
    if hasattr(model := trainer.model, "save_pretrained") or not has_pages(model):
        plain(*args, **kwargs)
        return
    with mock.patch("safetensors.torch.save_file", lambda _, file, **__: save(model, file)):
        plain(*args, **kwargs)


def _restored(model: nn.Module, folder: Path) -> bool:
    """Loads a paged model from a folder. Returns False if Trainer's own way will do: for an
    adapter, or a model that is in memory anyway."""
    has_weights = any((folder / name).exists() for name in (single_name(), index_name()))
    if not (has_weights and has_pages(model)):
        return False
    if not isinstance(model, PreTrainedModel):
        load(model, folder)
        return True
    twin = meta_copy(model)  # transformers replaces the parameters that it loads
    config = LoadStateDictConfig(
        pretrained_model_name_or_path=str(folder),
        weight_mapping=get_model_conversion_mapping(twin),  # type: ignore[arg-type]
    )
    recipes, _ = match(twin, find_tensors(folder.absolute()), config)
    known = {*recipes, *(model._keys_to_ignore_on_save or ())}
    if missing := [names[0] for names in ties_in(state_of(model)) if known.isdisjoint(names)]:
        raise InputError(f"{folder} is not a checkpoint of this model: it lacks {listed(missing)}")
    fill_from_recipes(model, recipes)
    return True

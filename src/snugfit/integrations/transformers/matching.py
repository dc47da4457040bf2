"""Finds, by transformers' own rules, how each tensor of a model comes from a checkpoint."""

import dataclasses
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from snugfit.checkpoint.buffers import put
from snugfit.checkpoint.reading import hold_the_same, read_header
from snugfit.checkpoint.shards import listed
from snugfit.checkpoint.streaming import Stored, fill
from snugfit.checkpoint.writing import write_tensors
from snugfit.errors import InputError, UnsupportedError
from snugfit.fitting.fitted import fitting_of
from snugfit.integrations.transformers.recipes import Evaluation, Recipe
from snugfit.runtime.spill_file import spill_folder

load_weights: Any = PreTrainedModel._load_pretrained_model


def match(model: Any, stored: Mapping[str, Stored], config: Any) -> tuple[dict[str, Recipe], Any]:
    """Returns the recipes by name, and what transformers finds missing, with `model` on meta."""
    state = {name: Recipe.of(place) for name, place in stored.items()}
    info, _ = load_weights(model, state, None, dataclasses.replace(config, device_map={"": "meta"}))
    where = config.pretrained_model_name_or_path
    if failed := info.conversion_errors:
        lines = [line for line in next(iter(failed.values())).splitlines() if "Error: " in line]
        raise UnsupportedError(f"{listed(failed)} cannot be made from {where}: {listed(lines, 1)}")
    if info.mismatched_keys and not config.ignore_mismatched_sizes:
        wrong = [f"{k} is {list(a)} and not {list(b)}" for k, a, b in sorted(info.mismatched_keys)]
        raise InputError(
            f"{where} does not fit this model: {listed(wrong)}. For a new head, pass "
            "ignore_mismatched_sizes=True."
        )
    tensors = model.state_dict(keep_vars=True)
    recipes = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Recipe)}
    for name, recipe in recipes.items():
        blank: Any = torch.empty(recipe.shape, dtype=recipe.dtype, device="meta")
        if isinstance(recipe, nn.Parameter):
            blank = nn.Parameter(blank, recipe.requires_grad)
        blank._is_hf_initialized = True
        put(model, name, blank)
    _settle_ties(model, recipes, info)
    return recipes, info


def fill_from_recipes(model: Any, recipes: Mapping[str, Recipe]) -> None:
    """Fills the fitted `model`. What had to be converted is read from a scratch file."""
    sources = {n: r.source for n, r in recipes.items() if isinstance(r.source, Stored)}
    with ExitStack() as stack:
        if converted := {name: recipe for name, recipe in recipes.items() if name not in sources}:
            fitting = fitting_of(model)
            disk = (fitting and fitting.options.spill_dir) or spill_folder(None)
            scratch = TemporaryDirectory(prefix="snugfit-", dir=disk, ignore_cleanup_errors=True)
            file = Path(stack.enter_context(scratch)) / "converted.safetensors"
            with torch.no_grad():
                write_tensors(file, converted, {}, Evaluation(converted.values()).pieces)
            sources |= read_header(file).tensors
        fill(model, {model.get_parameter_or_buffer(name): at for name, at in sources.items()})


def _settle_ties(model: Any, recipes: dict[str, Recipe], info: Any) -> None:
    """Decides which weights stay tied. Weights that are both in the file are tied only if equal,
    which meta tensors cannot tell."""
    for target, source in [*model.all_tied_weights_keys.items()]:
        if target not in recipes or source not in recipes:
            continue
        pair = recipes[target], recipes[source]
        one, other = (recipe.source for recipe in pair)
        if isinstance(one, Stored) and isinstance(other, Stored):
            is_same = hold_the_same(one, other)
        else:
            is_same = torch.equal(*Evaluation(pair).value(pair))
        if is_same:
            del recipes[target]
            info.missing_keys.add(target)
        else:
            del model.all_tied_weights_keys[target]
            warnings.warn(
                f"the config ties {target} to {source}, but the checkpoint has different values "
                "for them, so they are not tied",
                stacklevel=2,
            )

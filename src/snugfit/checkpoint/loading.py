"""`snugfit.load`: fills a model from safetensors, and pages its large weights."""

import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from snugfit.checkpoint.buffers import is_pretrained, put, rebuilt_buffers
from snugfit.checkpoint.reading import hold_the_same
from snugfit.checkpoint.shards import find_tensors, listed
from snugfit.checkpoint.state import state_of, ties_in
from snugfit.checkpoint.streaming import Stored, fill
from snugfit.engine.options import module_of
from snugfit.errors import InputError, UnsupportedError
from snugfit.fitting import active

Model = TypeVar("Model", bound=nn.Module)


@active.outside()
def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fills `model`, which may be on the meta device, from safetensors. Changes it, and returns it.

    Large weights are read from their files when they are needed, and keep the model's own dtype.
    A model that is not fitted yet is fitted with the budget "auto".

    Args:
        path: a .safetensors file, an index of shards, or a folder that has either.
    """
    module, source = module_of("model", model), Path(path).expanduser().absolute()
    load_tensors(module, find_tensors(source), source)
    return model


def load_tensors(module: nn.Module, stored: Mapping[str, Stored], source: object) -> None:
    """Fills a model from tensors that have been located in `source`, once they are seen to fit."""
    state = state_of(module)
    own = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    if made := [name for name, tensor in state.items() if id(tensor) not in own]:
        raise UnsupportedError(
            f"{listed(made)} in this model's state_dict are not its parameters or buffers, so "
            "snugfit cannot fill them. Use load_state_dict."
        )
    if problems := _mismatches(state, stored):
        if is_pretrained(module):
            problems.append(
                "snugfit.integrations.transformers.from_pretrained renames keys and makes new "
                "heads, as transformers does"
            )
        raise InputError("\n  ".join([f"{source} does not fit this model:", *problems]))
    sources = {state[name]: place for name, place in stored.items()}
    # Ordinary weights stay ordinary, so that they can be trained, whatever the caller's mode.
    with torch.inference_mode(any(tensor.is_inference() for tensor in sources)):
        for name, buffer in rebuilt_buffers(module, {id(tensor) for tensor in sources}).items():
            put(module, name, buffer)
        fill(module, sources)


def _mismatches(state: Mapping[str, Tensor], stored: Mapping[str, Stored]) -> list[str]:
    both = [(name, stored[name], tensor) for name, tensor in state.items() if name in stored]
    ties = [(names[0], [name for name in names if name in stored]) for names in ties_in(state)]
    found = {
        "missing": [first for first, present in ties if not present],
        "unexpected": [name for name in stored if name not in state],
        "wrong shape": [
            f"{name} is {list(place.shape)} and not {list(tensor.shape)}"
            for name, place, tensor in both
            if place.shape != tuple(tensor.shape)
        ],
        "wrong type": [
            f"{name} is {place.dtype} and not {tensor.dtype}"
            for name, place, tensor in both
            if _kind(place.dtype) != _kind(tensor.dtype)
        ],
        "tied in the model, but not the same in the file": [
            f"{present[0]} and {other}"
            for _, present in ties
            for other in present[1:]
            if not hold_the_same(stored[present[0]], stored[other])
        ],
    }
    return [f"{problem}: {listed(names)}" for problem, names in found.items() if names]


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    """Returns whether a type is real, and whether it is complex. Integers in place of real numbers
    are quantised weights, and converting gives nonsense."""
    return dtype.is_floating_point, dtype.is_complex

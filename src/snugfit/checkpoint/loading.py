"""`snugfit.load`: fills a model from safetensors, and pages its large weights."""

import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from snugfit.capture.quantised import is_packed, is_wrapper
from snugfit.checkpoint.buffers import is_pretrained, put, rebuilt_buffers
from snugfit.checkpoint.quantised import Quantised, replace_weights, shape_of, split
from snugfit.checkpoint.reading import hold_the_same
from snugfit.checkpoint.shards import find_tensors, listed
from snugfit.checkpoint.state import scales_in, state_of, ties_in
from snugfit.checkpoint.streaming import Stored, fill
from snugfit.engine.options import module_of
from snugfit.errors import InputError, UnsupportedError
from snugfit.fitting import active

Model = TypeVar("Model", bound=nn.Module)


@active.outside()
def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fills `model`, which may be on the meta device, from safetensors. Changes it, and returns it.

    Large weights are read from their files when they are needed, and keep the model's own dtype.
    A weight that bitsandbytes or torchao has quantised is replaced by the file's.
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
    scales = scales_in(state)
    state = {name: tensor for name, tensor in state.items() if name not in scales}
    stored, quantised = split(stored, plain=state)
    own = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    if made := [name for name, tensor in state.items() if id(tensor) not in own]:
        raise UnsupportedError(
            f"{listed(made)} in this model's state_dict are not its parameters or buffers, so "
            "snugfit cannot fill them. Use load_state_dict."
        )
    if problems := _mismatches(state, stored, quantised):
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
        replace_weights(module, quantised)


def _mismatches(
    state: Mapping[str, Tensor], stored: Mapping[str, Stored], quantised: Mapping[str, Quantised]
) -> list[str]:
    packed = [
        (name, quantised[name], tensor) for name, tensor in state.items() if name in quantised
    ]
    both = [(name, stored[name], tensor) for name, tensor in state.items() if name in stored]
    ties = [(names, [name for name in names if name in stored]) for names in ties_in(state)]
    found = {
        "missing": [
            names[0]
            for names, present in ties
            if not present and quantised.keys().isdisjoint(names)
        ],
        "unexpected": [name for name in (*stored, *quantised) if name not in state],
        "wrong shape": [
            f"{name} is {list(place.shape)} and not {list(shape_of(tensor))}"
            for name, tensor in state.items()
            if (place := stored.get(name) or quantised.get(name))
            and place.shape != shape_of(tensor)
        ],
        "quantised in the model, but not in the file": [
            name for name, _, tensor in both if _is_quantised(tensor)
        ],
        "quantised for another kind of layer": [
            f"{name} is in {weight.format.value}"
            for name, weight, tensor in packed
            if not weight.suits(tensor)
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


def _is_quantised(tensor: Tensor) -> bool:
    has_scales = vars(tensor).get("quant_state") or not tensor.is_floating_point()
    return is_wrapper(tensor) or bool(is_packed(type(tensor)) and has_scales)


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    """Returns whether a type is real, and whether it is complex. Integers in place of real numbers
    are quantised weights, and converting gives nonsense."""
    return dtype.is_floating_point, dtype.is_complex

"""Gives values to the tensors that no file holds, such as a rotary embedding's `inv_freq`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.capture.weightless import meta_copy
from snugfit.checkpoint.shards import listed
from snugfit.errors import InputError


def is_pretrained(module: nn.Module) -> bool:
    """Returns whether a module is a `PreTrainedModel`, without importing transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def rebuilt_buffers(model: nn.Module, stored: set[int]) -> dict[str, Tensor]:
    """Returns a value for each buffer on the meta device whose id is not in `stored`."""
    buffers = model.named_buffers(remove_duplicate=False)
    wanted = [name for name, buffer in buffers if buffer.is_meta and id(buffer) not in stored]
    found: dict[str, Tensor] = {}
    for prefix, part in _pretrained_parts(model, ""):
        if names := [name.removeprefix(prefix) for name in wanted if name.startswith(prefix)]:
            found |= {prefix + name: value for name, value in _initialised(part, names)}
    if left := [name for name in (*wanted, *_loose(model)) if name not in found]:
        raise InputError(
            f"no file holds {listed(left)}, which the model makes for itself and are on the meta "
            "device. Give them values before loading. accelerate's init_empty_weights() builds a "
            "model with only its parameters on meta."
        )
    return found


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, last = name.rpartition(".")
    setattr(model.get_submodule(owner), last, tensor)


def _pretrained_parts(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if is_pretrained(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _pretrained_parts(child, f"{prefix}{name}.")


def _initialised(model: nn.Module, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Runs transformers' own initialisation, on a copy in which only these buffers are real. Twice,
    from different values, since a buffer that it passes over would keep them."""
    twin: Any = meta_copy(model)
    results = []
    for filler in 0, 1:
        for name in names:
            put(twin, name, torch.full_like(model.get_buffer(name), filler, device="cpu"))
        for part in twin.modules():
            part._is_hf_initialized = False
        with torch.random.fork_rng(devices=[]):
            twin.initialize_weights()
        results.append([twin.get_buffer(name) for name in names])
    for name, first, second in zip(names, *results, strict=True):
        if not first.is_meta and torch.equal(first, second):
            yield name, first


def _loose(model: nn.Module) -> Iterator[str]:
    """Yields the plain attributes that are meta tensors. One that needs a gradient is made anew by
    a hook, like `weight_norm`'s."""
    for prefix, part in model.named_modules():
        for name, item in vars(part).items():
            if isinstance(item, Tensor) and item.is_meta and not item.requires_grad:
                yield f"{prefix}.{name}".lstrip(".")

"""Turns what a dataset or a caller gives into a model's arguments, and its results into data."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from snugfit.capture.sources import is_source
from snugfit.capture.stand_in import owner_of
from snugfit.capture.tensors import map_tensors
from snugfit.errors import InputError

_ENCODED = bytes, os.PathLike, str


def is_one_input(item: Any) -> bool:
    return isinstance(item, (Tensor, np.ndarray, Mapping, tuple, *_ENCODED)) or is_source(item)


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and the named arguments in `inputs`. A tuple or a list holds several
    arguments, and a dictionary named ones."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def moved(item: Any, device: torch.device) -> Any:
    if isinstance(item, Mapping):
        return {name: moved(member, device) for name, member in item.items()}
    if type(item) in (tuple, list):
        return type(item)(moved(member, device) for member in item)
    if isinstance(item, np.ndarray) and not is_source(item):
        item = torch.from_numpy(np.array(item, order="C"))  # it may be read-only, or flipped
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), item)


def decoded(item: Any) -> Any:
    """Decodes an encoded image, or the path of one, to 1 x 3 x height x width, from 0 to 1."""
    if not isinstance(item, _ENCODED):
        return item
    try:
        with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as image:
            upright = ImageOps.exif_transpose(image)
            assert upright
            if upright.mode.startswith("I;16"):  # `convert` would clip it to 255
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            pixels = np.array(upright.convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        name = f"{len(item)} bytes" if isinstance(item, bytes) else os.fspath(item)
        raise InputError(f"{name} cannot be read as an image: {error}") from None
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 255


def copied(result: Any) -> Any:
    """Copies a result for another thread, since the budget counts a model's own outputs while they
    live."""

    def copy(tensor: Tensor) -> Tensor:
        if not (owner := owner_of(tensor)):
            return tensor.detach().clone()
        whole = torch.empty(tensor.shape, dtype=_for_numpy(tensor.dtype), device="cpu")
        owner.write(tensor, whole.numpy())
        return whole

    return map_tensors(copy, result)


def on_host(result: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("cpu", _for_numpy(tensor.dtype)), result)


def _for_numpy(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.bfloat16 else dtype

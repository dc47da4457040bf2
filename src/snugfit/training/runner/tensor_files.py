"""safetensors files, written and read a tensor at a time so that the budget holds."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugfit.errors import InputError
from snugfit.files import replacing

_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64"},
}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """The library's own writer wants all tensors contiguous, unshared and on the CPU at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # keeps each aligned
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _TYPES or tensor.layout is not torch.strided:
            raise TypeError(f"{name} is {tensor.layout} {tensor.dtype}, which cannot be saved")
        place = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            flat = tensors[name].detach().cpu().contiguous().view(-1)
            file.write(flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy().data)


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def read_tensor(path: Path, name: str, order: list[int]) -> Tensor:
    """With its axes in memory in `order`. It is copied, so that the file's pages are let go."""
    with _opened(path) as file:
        stored = file.get_tensor(name)
        return torch.empty_permuted(stored.shape, order, dtype=stored.dtype).copy_(stored)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}") from None

"""Writes one safetensors file piece by piece, so that the budget holds."""

import errno
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from snugfit.checkpoint.layout import DTYPES, METADATA, PAIRED
from snugfit.checkpoint.streaming import chunks
from snugfit.files import replacing
from snugfit.units import MiB, format_bytes

Pieces = Callable[[Tensor], Iterable[Tensor]]
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MOST_CACHED = 32 * MiB  # the page cache counts against a container's limit


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    pieces: Pieces = chunks,
    like: Path | None = None,
) -> None:
    """Replaces the file or link at `path`. A new file gets the permissions of `like`.

    The library's own writer wants all tensors contiguous, unshared and on the CPU at once.
    """
    header: dict[str, Any] = {METADATA: {"format": "pt", **metadata}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # keeps each aligned
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _NAMES or tensor.layout is not torch.strided:
            raise TypeError(f"{name} is {tensor.layout} {tensor.dtype}, which cannot be saved")
        place = [end, end := end + tensor.nbytes]
        shape = [*tensor.shape]
        if tensor.dtype is PAIRED:
            shape[-1:] = [2 * math.prod(shape[-1:])]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with room_for(path, end), replacing(path, follow_links=False, like=like) as file:
        cached = file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in pieces(tensors[name]):
                cached += file.write(piece.numpy().data)
                if cached >= _MOST_CACHED:
                    _leave_cache(file)
                    cached = 0
        _leave_cache(file)


@contextmanager
def room_for(path: Path, nbytes: int) -> Iterator[None]:
    """Refuses a write that cannot fit the disk, and explains a disk that fills up during it."""
    folder = path if path.is_dir() else path.parent
    try:
        if nbytes > shutil.disk_usage(folder).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or type(error) is not OSError:
            raise
        free = format_bytes(shutil.disk_usage(folder).free)
        raise OSError(
            error.errno,
            f"the disk or your quota is too full to write {path}: that takes "
            f"{format_bytes(nbytes)} beside any earlier save, which is unchanged, and {free} is "
            "free. Make room, or save elsewhere.",
        ) from None


def _leave_cache(file: BinaryIO) -> None:
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.fdatasync(file.fileno())  # only clean pages can be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

"""Writes a folder in the hub's layout. One rename turns the earlier save into the new one."""

import json
import os
import re
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from snugfit.checkpoint.layout import SAVE_ID, SUFFIX, index_name, single_name, stem
from snugfit.checkpoint.shards import read_index
from snugfit.checkpoint.streaming import chunks
from snugfit.checkpoint.writing import Pieces, room_for, write_tensors
from snugfit.errors import InputError
from snugfit.files import LOCK, TEMPORARY, exclusive, replacing

SHARD_BYTES = 5 * 10**9
_OTHER = "-b"  # marks the shards of every second save, whose usual names are in use


def write_folder(
    folder: Path,
    tensors: Mapping[str, Tensor],
    describe: Callable[[Path], object],
    *,
    shard_bytes: int,
    variant: str | None = None,
    pieces: Pieces = chunks,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes tensors as a model folder.

    `describe` writes small files, such as config.json, in the folder that it is given.

    Links in the folder are replaced and not followed, since those of the hub's cache lead to files
    that other models share.
    """
    with TemporaryDirectory() as scratch:
        describe(Path(scratch))
        small = {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    folder.mkdir(parents=True, exist_ok=True)
    shards, metadata = _split(tensors, shard_bytes), metadata or {}
    with exclusive(folder / single_name(variant)):
        _sweep(folder, variant)
        like = _most_private(folder, variant)
        try:
            with room_for(folder, sum(tensor.nbytes for tensor in tensors.values())):
                # What the earlier save lacks goes first, so that no new one is without its config.
                for name in [name for name in small if not (folder / name).exists()]:
                    _write(folder / name, small.pop(name), like)
                if len(shards) == 1:
                    write_tensors(folder / single_name(variant), tensors, metadata, pieces, like)
                else:
                    _write_shards(folder, shards, metadata, variant, pieces, like)
                for name, content in small.items():
                    _write(folder / name, content)
        finally:
            _sweep(folder, variant)


def _most_private(folder: Path, variant: str | None) -> Path | None:
    """Returns the earlier file of weights whose permissions those with new names are to have."""
    files = (folder / name for name in (single_name(variant), *_in_use(folder, variant)))
    return min(filter(Path.exists, files), key=lambda f: f.stat().st_mode & 0o077, default=None)


def _split(tensors: Mapping[str, Tensor], most: int) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor.nbytes > most:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    return shards


def _write_shards(
    folder: Path,
    shards: list[dict[str, Tensor]],
    metadata: Mapping[str, str],
    variant: str | None,
    pieces: Pieces,
    like: Path | None,
) -> None:
    ends = [f"-{at + 1:05}-of-{len(shards):05}{SUFFIX}" for at in range(len(shards))]
    is_taken = _in_use(folder, variant) & {stem(variant) + end for end in ends}
    files = [stem(variant) + (_OTHER if is_taken else "") + end for end in ends]
    mark = {**metadata, SAVE_ID: uuid.uuid4().hex}
    for file, shard in zip(files, shards, strict=True):
        write_tensors(folder / file, shard, mark, pieces, like)
    index = {
        "metadata": {"total_size": sum(t.nbytes for shard in shards for t in shard.values())},
        "weight_map": {n: file for file, shard in zip(files, shards, strict=True) for n in shard},
    }
    _sync(folder)
    _write(folder / index_name(variant), f"{json.dumps(index, indent=2)}\n".encode(), like)
    _sync(folder)
    (folder / single_name(variant)).unlink(missing_ok=True)


def _in_use(folder: Path, variant: str | None) -> set[str]:
    """Returns the shards of the save that a reader would find now."""
    with suppress(InputError):
        return {shard.name for shard in read_index(folder / index_name(variant)).values()}
    return set()


def _sweep(folder: Path, variant: str | None) -> None:
    """Removes what no reader would find: a replaced save, or one that was cut short."""
    _sync(folder)
    if (folder / single_name(variant)).exists():
        (folder / index_name(variant)).unlink(missing_ok=True)
    shard = rf"{re.escape(stem(variant))}({_OTHER})?-\d{{5}}-of-\d{{5}}{SUFFIX}"
    single, index = re.escape(single_name(variant)), re.escape(index_name(variant))
    ours = re.compile(rf"{shard}|({shard}|{index})({TEMPORARY}|{LOCK})|{single}{TEMPORARY}")
    kept = _in_use(folder, variant)
    for file in [*folder.iterdir()]:
        if ours.fullmatch(file.name) and file.name not in kept:
            file.unlink()


def _write(path: Path, content: bytes, like: Path | None = None) -> None:
    if not (path.is_file() and path.read_bytes() == content):
        with replacing(path, follow_links=False, like=like) as file:
            file.write(content)


def _sync(folder: Path) -> None:
    """Keeps renames in their order through a loss of power. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

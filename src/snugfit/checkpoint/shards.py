"""Finds the files of a saved model, and checks that they belong together."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from snugfit.checkpoint.layout import SAVE_ID, SUFFIX, index_name, single_name
from snugfit.checkpoint.reading import PICKLE_REMEDY, Header, read_header, unreadable
from snugfit.checkpoint.streaming import Stored
from snugfit.errors import InputError

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def find_tensors(path: Path) -> dict[str, Stored]:
    """Locates the tensors of a safetensors file, an index of shards, or a folder with either."""
    file = _entry_of(path) if path.is_dir() else path
    if file.suffix.lower() != ".json":
        return read_header(file).tensors
    places = read_index(file)
    headers = _headers(sorted(set(places.values())))
    if absent := [name for name, shard in places.items() if name not in headers[shard].tensors]:
        lost = listed([f"{name} is not in {places[name].name}" for name in absent])
        raise InputError(f"{file} does not match its shards: {lost}")
    indexed = {name: headers[shard].tensors[name] for name, shard in places.items()}
    return _merged(headers) | indexed


def tensors_in(shards: Iterable[Path]) -> dict[str, Stored]:
    return _merged(_headers(shards))


def read_index(file: Path) -> dict[str, Path]:
    """Returns the shard of each tensor. Links are kept, since the hub's cache is made of them."""
    try:
        index = json.loads(text := file.read_bytes())
    except OSError as error:
        raise unreadable(file, error) from None
    except (ValueError, RecursionError) as error:
        if text.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a git-LFS pointer. Run `git lfs pull`.") from None
        raise InputError(f"{file} is not JSON: {error}") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(places, dict) and places):
        raise InputError(
            f"{file} is not an index of shards: it has no weight_map. Give its folder."
        )
    for name, shard in places.items():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise InputError(f"{file}: {name} is in {shard!r}, which is no file of that folder")
    return {name: file.parent / shard for name, shard in places.items()}


def listed(items: Collection[str], most: int = 6) -> str:
    more = f", and {len(items) - most} more" if len(items) > most else ""
    return ", ".join([*items][:most]) + more


def _entry_of(folder: Path) -> Path:
    # Hidden ones are such as the ._ files that macOS leaves beside each file.
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    for name in single_name(), index_name():
        if name in names:
            return folder / name
    indices = [name for name in names if f"{SUFFIX}.index." in name and name.endswith(".json")]
    found = indices or [name for name in names if name.endswith(SUFFIX)]
    if any("-of-" in name for name in found):
        raise InputError(f"{folder} has shards, but {index_name()} is missing")
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise InputError(f"{folder} has {listed(found)}. Give the one to load.")
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise InputError(f"{folder} has only {listed(pickles)}. {PICKLE_REMEDY}")
    raise InputError(f"{folder} has no {single_name()} and no {index_name()}")


def _headers(shards: Iterable[Path]) -> dict[Path, Header]:
    """Reads the headers, and names every bad shard at once, since each may mean a long download."""
    headers, problems = {}, []
    for shard in shards:
        try:
            headers[shard] = read_header(shard)
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    saves = {str(header.metadata.get(SAVE_ID)): shard for shard, header in headers.items()}
    if len(saves) > 1:
        raise InputError(f"{' and '.join(map(str, saves.values()))} are shards of different saves")
    return headers


def _merged(headers: dict[Path, Header]) -> dict[str, Stored]:
    return {name: stored for header in headers.values() for name, stored in header.tensors.items()}

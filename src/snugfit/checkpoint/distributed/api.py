"""Checkpoints of a job, which load at any other number of ranks.

A folder has a small file that names the subfolder of its last whole save, and the version.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from snugfit.checkpoint.distributed import archive, contents
from snugfit.distributed.group.process_group import join
from snugfit.distributed.group.world import World
from snugfit.distributed.parallel.state import parallel_state_of
from snugfit.engine.options import module_of
from snugfit.errors import InputError
from snugfit.files import copy_permissions, exclusive, replacing

VERSION = 1
_INDEX = "checkpoint.json"
_MARK = ".snugfit"  # in each subfolder that a save has made, with the name that it gave it
_SAVE = re.compile(r"save-(\d+)")


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Replaces the checkpoint in `folder`. If that fails, or is killed, the last one stays whole.

    All ranks have to call it, with a folder that they all see. It waits for another job that is
    saving there, and keeps the permissions of the last checkpoint.

    Args:
        extra: small state of your own, such as a step's number: rank 0's is saved. It may hold
            tensors, numbers, text, and lists, tuples and dicts of these.
    """
    _check_optimizer(optimizer)
    save_like([], Path(folder).expanduser(), module_of("model", model), optimizer, extra)


def save_like(
    others: Sequence[Path], root: Path, model: nn.Module, optimizer: Optimizer | None, extra: Any
) -> None:
    """Saves files that are as private as those that they replace, and as the files `others`."""
    world, name = World(join()), ""
    with ExitStack() as stack:
        with world.sharing_errors("a checkpoint's name"):
            if world.is_main_rank:
                root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(exclusive(root / _INDEX))
                name = _make_room(root, is_private=bool(others) or exists(root))
        name = world.gather("a checkpoint's name", name)[0]
        with world.sharing_errors("a checkpoint"):
            if not (root / name).is_dir():
                raise FileNotFoundError(
                    f"all ranks have to see the same folder, and {root} is another"
                )
            entries = contents.entries_of(model, optimizer, extra, first=world.is_main_rank)
            own = archive.write_entries(root / name, entries, world.rank)
        written = world.gather("a checkpoint", own)
        with world.sharing_errors("the end of a save"):
            if world.is_main_rank:
                archive.write_index(root / name, written)
                _commit(root, name, others)


def load(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Restores `model` and `optimizer`, and returns the `extra` that was saved.

    All ranks of a parallelized model have to call it. A folder with no checkpoint raises
    `FileNotFoundError`, and one that does not fit raises `InputError` before anything changes.
    """
    module, root = module_of("model", model), Path(folder).expanduser()
    _check_optimizer(optimizer)
    world = World(parallel.ranks if (parallel := parallel_state_of(module)) else None)
    with ExitStack() as stack:
        with world.sharing_errors("a checkpoint"):
            name, files = _open(root, stack)
            saved = contents.SavedState(files)
            if problems := saved.mismatches(module, optimizer):
                heading = f"the checkpoint in {root} does not fit:"
                raise InputError("\n  ".join([heading, *problems]))
        if len(names := set(world.gather("a checkpoint's name", name))) > 1:
            raise InputError(
                f"the ranks have found different saves in {root}: {', '.join(sorted(names))}. "
                "Their copies of it differ, or another job has just saved there."
            )
        with world.sharing_errors("the end of a load"):
            return saved.restore(module, optimizer)


def exists(folder: Path) -> bool:
    return (folder / _INDEX).exists()


def files_of(root: Path) -> list[Path]:
    """Returns the files of the checkpoint in a folder, if it has one."""
    if not exists(root):
        return []
    return [root / _INDEX, *(it for it in (root / _current(root)).glob("*") if it.is_file())]


def _open(root: Path, stack: ExitStack) -> tuple[str, archive.Archive]:
    while True:
        name = _current(root)
        try:
            return name, archive.Archive(root / name, stack)
        except InputError:
            if name == _current(root):  # or else another job has just replaced it
                raise


def _current(root: Path) -> str:
    if not exists(root):
        raise FileNotFoundError(f"there is no checkpoint in {root}")
    try:
        index = json.loads((root / _INDEX).read_bytes())
        version, name = int(index["version"]), index.get("save")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{root / _INDEX} is damaged, or is not snugfit's: {error!r}") from None
    if version > VERSION:
        raise InputError(
            f"{root} has a checkpoint of version {version}, and this snugfit reads up to "
            f"{VERSION}. Upgrade snugfit."
        )
    if not (isinstance(name, str) and _SAVE.fullmatch(name)):
        raise InputError(f"{root / _INDEX} is damaged: it names no save")
    return name


def _make_room(root: Path, is_private: bool) -> str:
    """Clears away what killed saves have left, and makes a subfolder for the next."""
    current = _current(root) if exists(root) else "save-0"
    _clear(root, but=current)
    names = (f"save-{number}" for number in count(int(current.removeprefix("save-")) + 1))
    name = next(name for name in names if not os.path.lexists(root / name))
    (root / name).mkdir(0o700 if is_private else 0o777)  # until its files have their permissions
    (root / name / _MARK).write_text(name, "ascii")
    return name


def _commit(root: Path, name: str, others: Sequence[Path]) -> None:
    earlier = root / _current(root) if exists(root) else None
    earlier = earlier if earlier and earlier.is_dir() else None
    like = min([*files_of(root), *others], key=lambda it: it.stat().st_mode & 0o044, default=None)
    if like:
        for path in (root / name).iterdir():
            copy_permissions(like, path)
        copy_permissions(earlier or root, root / name)
    with replacing(root / _INDEX, like=like) as file:
        file.write(json.dumps({"version": VERSION, "save": name}).encode())
    if earlier:
        _remove(earlier)
    _clear(root, but=name)


def _clear(root: Path, but: str) -> None:
    """Removes earlier saves, and leaves the user's folders and copies that are named like them."""
    for path in root.iterdir():
        if _SAVE.fullmatch(path.name) and path.name != but:
            with suppress(OSError):
                if (path / _MARK).read_bytes() == path.name.encode():
                    _remove(path)


def _remove(save: Path) -> None:
    """Removes the files of one save. A file that is still open elsewhere, as on NFS, must not fail
    a save that is whole."""
    for path in (*save.glob("__*.distcp"), *save.glob(f"{archive.INDEX}*"), save / _MARK):
        with suppress(OSError):
            path.unlink()
    with suppress(OSError):
        save.rmdir()


def _check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {kind}")

"""Folders that a command fills with files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from snugfit.distributed.group.world import World
from snugfit.errors import InputError
from snugfit.files import PARTIAL, locked


def is_empty(folder: Path) -> bool:
    """Returns whether a folder is missing, or has only what a killed command may have left."""
    return all(path.name == ".lock" or path.suffix == PARTIAL for path in folder.glob("*"))


@contextmanager
def shared_output(record: Path, world: World, begin: Callable[[], None]) -> Iterator[None]:
    """Locks the folder of `record` against other commands, for all ranks to work in.

    Rank 0 first calls `begin`, which writes the record.
    """
    with locked(record.parent) if world.is_main_rank else nullcontext():
        if world.is_main_rank:
            begin()
        world.barrier("the output folder")
        if not record.is_file():
            raise InputError(
                f"rank 0's {record.parent} is not here. All machines have to share it."
            )
        yield


@contextmanager
def one_of_many(path: Path, writer: str = "", is_durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` at the end.

    `snugfit.files.replacing` lists the folder for each file, which for a file of each slide takes
    quadratic time. Here the next attempt overwrites what a killed one has left. Those that may
    write the same file at once need names of their own, as `writer`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}{writer}{PARTIAL}")
    try:
        yield partial
        if is_durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Keeps `emit` from replacing a file that it did not write."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from snugfit.errors import InputError

# What the first lines of each kind of file contain.
_MARKS = {
    **dict.fromkeys([".c", ".h", ".ino"], b"/* Written by snugfit "),
    **dict.fromkeys(["", ".txt", ".yml", ".conf", ".properties"], b"# Written by snugfit "),
    ".dot": b"digraph snugfit {",
    ".json": b'{"format": "snugfit',
}
_OWNER = re.compile(rb"# Written by snugfit \S+ for (\w+)")  # the model of a package's file


def check_replaceable(files: Mapping[Path, bytes], inputs: Iterable[Path]) -> None:
    """Raises if writing these contents would lose an input, or a file of the user's."""
    read = {path.resolve() for path in inputs}
    for path, content in files.items():
        if not path.is_file() or path.read_bytes() in (b"", content):
            continue
        if path.resolve() in read:
            raise InputError(f"{path} is one of the inputs, and would be replaced. Move it.")
        if not _is_emitted(path):
            raise InputError(
                f"{path} was not written by snugfit, and would be replaced. Move it, or choose "
                "another name or folder."
            )
        old, new = _OWNER.match(path.read_bytes()), _OWNER.match(content)
        if old and new and old[1] != new[1]:
            raise InputError(
                f"{path} builds the model {old[1].decode()}, and would be replaced. Give each "
                "package a folder of its own."
            )


def _is_emitted(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    if path.suffix == ".idx":  # it has no room for a mark, so NAME.h vouches for NAME_idx/
        header = f"{path.parent.name.removesuffix('_idx')}.h"
        headers = path.parent.with_name(header), path.parent.with_name("src") / header
        return start.startswith(b"\0\0") and any(map(_is_emitted, headers))
    return path.suffix in _MARKS and _MARKS[path.suffix] in start

"""Writes hot spots beside a heat map, and never over contours that somebody drew or edited."""

import hashlib
import json
import os
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path
from typing import Any

from snugfit.files import write_text

_SIGNATURE = "snugfit_sha256"


def write_hot_spots(spots: dict[str, Any], picture: Path, inputs: Iterable[Path]) -> Path:
    """Returns where they went: to the picture's name with .geojson, unless that is taken."""
    read = {os.path.realpath(path) for path in inputs}
    suffixes = chain(["", ".hot-spots"], (f".hot-spots-{number}" for number in count(2)))
    paths = (picture.with_name(f"{picture.stem}{suffix}.geojson") for suffix in suffixes)
    path = next(it for it in paths if os.path.realpath(it) not in read and _is_free(it))
    write_text(path, json.dumps(spots | {_SIGNATURE: _digest(spots)}))
    return path


def _is_free(path: Path) -> bool:
    """Returns whether there is no such file, or only one that is still as it was written here."""
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    try:
        document = json.loads(path.read_bytes())
        return bool(document.pop(_SIGNATURE) == _digest(document))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document).encode()).hexdigest()

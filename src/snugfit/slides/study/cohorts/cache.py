"""Remembers what was found in a file, for as long as that file does not change."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from snugfit.slides.formats.stored import last_change, stored_bytes
from snugfit.slides.study.writing import one_of_many
from snugfit.system import cache_folder

VERSION = 1


def remembered(files: Sequence[Path], question: object, answer: Callable[[], Any]) -> Any:
    """Returns `answer()`, as JSON has it, from the cache if it is there. An error is not kept."""
    try:
        key = repr((_versions(), question, *map(_state, files)))
    except OSError:  # `answer` will say why
        return answer()
    path = cache_folder() / "slides" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    text, writer = json.dumps(answer()), f".{os.getpid()}-{threading.get_ident()}"
    with suppress(OSError), one_of_many(path, writer, is_durable=False) as partial:
        partial.write_text(text)
    return json.loads(text)


@cache
def _versions() -> tuple[int, str]:
    return VERSION, version("snugfit")


def _state(path: Path) -> tuple[object, ...]:
    # A copy that keeps the time of the last write still changes `st_ctime`.
    return os.path.realpath(path), stored_bytes(path), last_change(path), path.stat().st_ctime_ns

"""Keeps what was measured on this hardware, with this software."""

import hashlib
import json
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from snugfit import system
from snugfit.backends import backend_for
from snugfit.files import write_text

_FORMAT = 2  # raised when a way of measuring changes


def path_of(kind: str, device: torch.device, *more: object) -> Path:
    software = torch.__version__, torch.version.cuda, platform.python_version(), _own_version()
    cpu = system.processor(), system.processor_features(), torch.get_num_threads()
    digest = digest_of(_FORMAT, software, cpu, backend_for(device).name(), more)
    return system.cache_folder() / f"{kind}-{digest}.json"


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def load(path: Path) -> Any:
    """Returns a file's figures, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(path.read_bytes())
        if stored["digest"] == digest_of(stored["content"]):
            return stored["content"]
    return None


def save(path: Path, content: Any) -> None:
    """Writes figures if it can. With a read-only home, each process measures for itself."""
    content = json.loads(json.dumps(content))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps({"digest": digest_of(content), "content": content}))


def _own_version() -> str | None:
    try:
        return version("snugfit")
    except PackageNotFoundError:  # it is run from a clone
        return None

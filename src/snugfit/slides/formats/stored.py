"""What a slide takes on disk. It is a file, or a folder if it is an OME-Zarr."""

import hashlib
from pathlib import Path


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in _files_of(path))


def last_change(path: Path) -> int:
    """Returns the time of the last write, in nanoseconds."""
    return max((file.stat().st_mtime_ns for file in _files_of(path)), default=0)


def content_digest(path: Path) -> str:
    """Returns a SHA-256 that a copy under another name shares."""
    digests = []
    for each in _files_of(path):
        with each.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256("".join(digests).encode()).hexdigest() if path.is_dir() else digests[0]


def _files_of(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]

"""Compiles a back end's C++ against the installed torch, on first use, and caches the library."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from snugfit import system
from snugfit.files import exclusive

Loaded = TypeVar("Loaded")
_TORCH = Path(torch.__file__).parent


def cached_path(source: Path, flags: Sequence[str] = ()) -> Path:
    """Returns where the library of a source file lies once it has been built."""
    built_for = torch.__version__, torch.__file__, platform.machine(), platform.libc_ver(), *flags
    headers = sorted({*Path(__file__).parent.rglob("*.h"), *source.parent.glob("*.h")})
    inputs = b"".join(path.read_bytes() for path in (source, *headers)) + repr(built_for).encode()
    return system.cache_folder() / f"{source.stem}-{hashlib.sha256(inputs).hexdigest()[:16]}.so"


def load_library(source: Path, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Returns the library of one source file. Raises `OSError` if it cannot be built."""
    return load_built(source, flags, ctypes.CDLL)


def load_built(source: Path, flags: Sequence[str], load: Callable[[str], Loaded]) -> Loaded:
    """Builds a source file unless that has been done, and calls `load` with the library's path."""
    target = cached_path(source, flags)
    folder = target.parent
    if target.exists():
        return load(str(target))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError:  # a read-only home: build it for this process alone
        scratch = tempfile.TemporaryDirectory()
        target = Path(scratch.name, target.name)
    with scratch, exclusive(target):  # ranks that start together compile it once
        if not target.exists():
            _compile(source, built := Path(scratch.name, "building.so"), flags)
            built.replace(target)
        return load(str(target))


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _compile(source: Path, output: Path, flags: Sequence[str]) -> None:
    command = [
        *compiler(),
        *("-std=c++20", "-O2", "-shared", "-fPIC", f"-I{_TORCH / 'include'}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(str(source), "-o", str(output), f"-L{_TORCH / 'lib'}", "-lc10", "-pthread", *flags),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(done.stderr.strip()[-300:] or f"{command[0]} failed")

"""Installs arena.cpp as torch's CPU allocator."""

import ctypes
import warnings
from functools import cache
from pathlib import Path

from snugfit.backends.build import load_library
from snugfit.errors import SlowAllocatorWarning


@cache
def load() -> ctypes.CDLL | None:
    """Returns the arena's library; None, with one warning, if it is unavailable."""
    try:
        library = load_library(Path(__file__).with_suffix(".cpp"))
        library.arena_install.restype = ctypes.c_bool
        if not library.arena_install():
            raise OSError("address space is limited, or another allocator is installed")
    except OSError as error:
        warnings.warn(
            f"snugfit cannot use its own allocator ({error}). Budgets and results hold, but "
            "steps are slower. It needs a C++ compiler: install g++, or name one in CXX.",
            SlowAllocatorWarning,
            stacklevel=1,
        )
        return None
    library.arena_live.restype = library.arena_take_peak.restype = ctypes.c_size_t
    library.arena_resident.restype = ctypes.c_size_t
    library.arena_set_ceiling.argtypes = [ctypes.c_size_t]
    return library

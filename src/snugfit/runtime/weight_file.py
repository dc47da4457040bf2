"""A file of the user's own, which is only read, and never brought into the page cache."""

import ctypes
import errno
import mmap
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from snugfit import system
from snugfit.errors import SourceError
from snugfit.runtime.direct_io import bypass_cache, without_forks


class WeightFile:
    """A file of weights. It stays open, so replacing it under the same name changes nothing."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._seeking, self._stamp = threading.Lock(), self._now()
        self._cache = _Cache.of(self._file.fileno())
        self._direct = bypass_cache(self._file.fileno())

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def read_if_cached(self, data: memoryview, place: int) -> bool:
        """Reads any range if the page cache has all of it, and returns whether it did."""
        if not (self._cache and self._cache.share(place, len(data)) == 1):
            return False
        self._read(self._cache.descriptor, data, place)
        return True

    def is_partly_cached(self, place: int, nbytes: int) -> bool:
        return self._cache is not None and 0 < self._cache.share(place, nbytes) < 1

    def read(self, data: memoryview, place: int) -> None:
        """Reads whole blocks, or up to the end of the file, past the page cache."""
        self._read(self._file.fileno(), data, place)
        if system.LINUX and not self._direct:
            os.posix_fadvise(self._file.fileno(), place, len(data), os.POSIX_FADV_DONTNEED)

    def _read(self, descriptor: int, data: memoryview, place: int) -> None:
        try:
            if system.LINUX:
                with without_forks():
                    count = os.preadv(descriptor, [data], place)
            else:
                with self._seeking:
                    self._file.seek(place)
                    count = self._file.readinto(data)
            if self._now() != self._stamp or count < min(len(data), self._stamp[0] - place):
                raise OSError(errno.EIO, "it has changed since it was loaded; load the model again")
        except OSError as error:
            raise SourceError(f"cannot read weights from {self._path}: {error.strerror}") from error


class _Cache:
    """Asks Linux which pages of a file it has, through a mapping that is never touched."""

    def __init__(self, name: str) -> None:
        self.descriptor = os.open(name, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        self._mapped = np.frombuffer(mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ), np.uint8)
        self._ask = ctypes.CDLL(None).mincore
        self._ask.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p

    @staticmethod
    def of(descriptor: int) -> "_Cache | None":
        """Returns a view of a file's cached pages, or None if Linux would not tell the truth.

        Of a file that this user may not write, Linux says that it has all.
        """
        name = f"/proc/self/fd/{descriptor}"
        if system.LINUX and (
            os.fstat(descriptor).st_uid == os.geteuid() or os.access(name, os.W_OK)
        ):
            with suppress(OSError, ValueError):  # address space may be limited
                return _Cache(name)
        return None

    def share(self, place: int, nbytes: int) -> float:
        """Returns how much of a range is cached, from 0 to 1."""
        skew = place % mmap.PAGESIZE
        answers = ctypes.create_string_buffer(-(-(skew + nbytes) // mmap.PAGESIZE))
        failed = self._ask(self._mapped.ctypes.data + place - skew, skew + nbytes, answers)
        return 0 if failed else 1 - answers.raw.count(0) / max(1, len(answers))

"""The bytes of a storage that a tensor covers: how to copy them, and to tell that they changed."""

import ctypes
import math
import weakref
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import is_copy_on_write, key_of, lazy_clone, storage_of
from snugfit.capture.tensors import Layout
from snugfit.units import KiB, MiB

_ALIGNMENT = 64  # a copy keeps it, since kernels choose their vector code by it
_WORD = 8
_HASHED = 32 * KiB  # up to this size, hashing is quicker than starting kernels
_SCATTERED = MiB  # up to this size, a view with gaps is gathered
_GATHERED = 16 * KiB  # at a time, which the margin of a budget has room for
Fingerprint = int | Tensor


class Region(NamedTuple):
    start: int
    stop: int
    scattered: Layout | None = None  # a small view that leaves most of those bytes out

    @property
    def nbytes(self) -> int:
        """The size of a copy."""
        return self.scattered.nbytes if self.scattered else self.stop - self._origin

    @property
    def _origin(self) -> int:
        return self.start - self.start % _ALIGNMENT

    def within(self, storage: UntypedStorage) -> UntypedStorage:
        """Returns its bytes where they are, as a copy holds them. It must not be scattered."""
        return storage[self._origin : self.stop]  # type: ignore[no-any-return]

    def gathered(self, storage: UntypedStorage) -> Iterator[Tensor]:
        """Yields the bytes of a scattered region's copy in small parts, as memory may be full."""
        assert self.scattered
        stride = self.in_copy(self.scattered).stride
        order = sorted(range(len(stride)), key=lambda axis: -stride[axis])
        return _in_parts(self.scattered.on(storage).permute(order))

    def copy(self, storage: UntypedStorage) -> UntypedStorage:
        if self.scattered:
            return storage_of(self.scattered.on(storage).clone())
        return storage_of(_bytes(storage, self._origin, self.stop).clone())

    def in_copy(self, layout: Layout) -> Layout:
        """Returns where a tensor of this region lies in a copy."""
        if self.scattered:
            like = torch.empty_strided(layout.shape, layout.stride, device="meta")
            return layout._replace(stride=torch.empty_like(like).stride(), offset=0)
        return layout._replace(offset=layout.offset - self._origin // layout.dtype.itemsize)

    def fingerprint(self, storage: UntypedStorage) -> Fingerprint:
        """Returns a checksum, without waiting for the device."""
        start, stop = self.start, self.stop
        if self.scattered and storage.device.type == "cpu":
            return hash(tuple(_hashed(storage_of(it), 0, len(it)) for it in self.gathered(storage)))
        if self.scattered:
            storage, start, stop = self.copy(storage), 0, self.nbytes
        if stop - start <= _HASHED:
            if storage.device.type == "cpu":
                return _hashed(storage, start, stop)
            return _bytes(storage, start, stop).clone()
        # Sums along both axes of a matrix of words see moved values as well as changed ones.
        first = start + -start % _WORD
        words = _bytes(storage, first, stop - stop % _WORD).view(torch.int64)
        width = math.isqrt(len(words)) | 1
        matrix = words[: len(words) // width * width].view(-1, width)
        sums = (matrix.sum(axis).view(torch.uint8) for axis in (0, 1))
        ends = _bytes(storage, start, first), _bytes(storage, first + matrix.nbytes, stop)
        return torch.cat([*sums, *ends])


@lru_cache(4096)
def region_of(layout: Layout) -> Region:
    start, stop = layout.offset * layout.dtype.itemsize, layout.span
    if not stop:
        return Region(0, 0)
    is_scattered = layout.nbytes < stop - start and layout.nbytes <= _SCATTERED
    plain = layout._replace(conjugate=False, negative=False)
    return Region(start, stop, plain if is_scattered else None)


def are_equal(one: Fingerprint, other: Fingerprint) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one.cpu(), other.cpu())
    return one == other  # type: ignore[return-value]


def _in_parts(view: Tensor) -> Iterator[Tensor]:
    if view.nbytes <= _GATHERED:
        yield view.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return
    rows = _GATHERED // (view.nbytes // len(view))
    for part in view.split(rows) if rows else view.unbind():
        yield from _in_parts(part)


def _hashed(storage: UntypedStorage, start: int, stop: int) -> int:
    return hash(ctypes.string_at(storage.data_ptr() + start, stop - start))


def _bytes(storage: UntypedStorage, start: int, stop: int) -> Tensor:
    return Layout(torch.uint8, (stop - start,), (1,), start, storage.device).on(storage)


_flags: "weakref.WeakValueDictionary[int, WriteFlag]" = weakref.WeakValueDictionary()


class WriteFlag:
    """Tells, with no work on the device, whether anything may have written to a storage.

    The storage is marked as copy-on-write, with nobody to share it with. Whoever first asks for
    its address in order to write clears that mark, and nothing is copied or moved.
    """

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage, self._is_overtaken = storage, False
        self._tensor = _bytes(storage, 0, 0)

    @classmethod
    def on(cls, storage: UntypedStorage) -> "WriteFlag | None":
        """Returns a lowered flag on a storage; None unless torch's allocator is its sole owner."""
        if earlier := _flags.get(key_of(storage)):
            if not earlier.is_raised:
                return earlier
            earlier._is_overtaken = True
        tensor = _bytes(storage, 0, 0)
        if is_copy_on_write(tensor) or not storage.resizable():
            return None
        try:
            lazy_clone(tensor)
        except RuntimeError:
            return None
        flag = _flags[key_of(storage)] = cls(storage)
        return flag

    @property
    def is_raised(self) -> bool:
        return self._is_overtaken or not is_copy_on_write(self._tensor)

    def __del__(self) -> None:
        if not self._is_overtaken:
            self._storage.data_ptr()  # takes the mark away


def flag_of(tensor: Tensor) -> WriteFlag | None:
    """Returns a lowered flag on a tensor's storage, for a warm step's C++ on older torch."""
    with no_torch_function():
        return WriteFlag.on(storage_of(tensor))

"""The tier that is only read: files of weights, which stay the user's own."""

from ctypes import memmove
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import UntypedStorage

from snugfit.backends.streams import Event, Streams
from snugfit.cost import Tier
from snugfit.runtime.extents import BLOCK, Copy, Piece, cut, whole_blocks
from snugfit.runtime.staging import Pending, Staging, Workers
from snugfit.runtime.transfers import Pairs, as_bytes, memory_at
from snugfit.runtime.weight_file import WeightFile
from snugfit.units import GiB, MiB

FILES = "files"
# A tensor starts anywhere in its file, so it has to be shifted once it is read. One thread does
# that while the other waits for the disk.
_THREADS, _PIECE, _STAGING = 2, 16 * MiB, 2 * MiB
_RATE, _LATENCY, _DRAG_ON_CPU = 3 * GiB, 3e-4, 0.15 / GiB


class Readable(Protocol):
    def read(self, data: memoryview, place: int) -> None: ...


class Origin(NamedTuple):
    """The file that a copy's places refer to. They count bytes as they are after any conversion."""

    file: Readable
    offset: int = 0
    types: tuple[torch.dtype, torch.dtype] | None = None  # in the file, and in memory
    keeps: object = None


def span_of(
    file: WeightFile, offset: int, count: int, stored: torch.dtype, wanted: torch.dtype
) -> Copy:
    origin = Origin(file, offset, None if stored == wanted else (stored, wanted))
    return Copy(FILES, [Piece(0, 0, count * wanted.itemsize)], origin=origin)


Job = list[tuple[UntypedStorage, Origin, Piece]]


class Files:
    def __init__(self, streams: Streams | None = None) -> None:
        self._streams = streams
        # For a device, the buffer's second half takes weights that were converted.
        self._workers = Workers("from files", streams, _STAGING * (2 if streams else 1), _THREADS)

    def describe(self) -> Tier:
        return Tier(FILES, 0, _RATE, _RATE, _LATENCY, 0.0 if self._streams else _DRAG_ON_CPU)

    def reserve(self, nbytes: int) -> Copy:
        raise PermissionError("files of weights are only read")

    def store(self, pairs: Pairs) -> Pending:
        raise PermissionError("files of weights are only read")

    def load(self, pairs: Pairs) -> Pending:
        after, job = self._streams.mark() if self._streams else None, Job()
        for storage, copy in pairs:
            job += [(storage, copy.origin, piece) for piece in cut(copy.pieces, _PIECE)]
        job.reverse()
        return self._workers.start(partial(_work, job, after), threads=len(job))

    def close(self, joins: bool = True) -> None:
        self._workers.close(joins)


def _work(job: Job, after: Event | None, staging: Staging) -> None:
    """Reads pieces until the job is empty. `after` is given if the memory is a device's."""
    while True:
        try:
            storage, origin, piece = job.pop()
        except IndexError:
            return
        left = [piece] if origin.types or after else _read_straight(storage, origin, piece)
        stored, wanted = _sizes(origin)
        count = (_STAGING - 2 * BLOCK) // (max(stored, wanted) if after else stored)
        for short in cut(left, count * wanted):
            _read_staged(storage, origin, short, after, staging)


def _read_staged(
    storage: UntypedStorage, origin: Origin, piece: Piece, after: Event | None, staging: Staging
) -> None:
    stored, wanted = _sizes(origin)
    # Whole blocks may be asked for, which can reach past the end of the tensor.
    place = origin.offset + piece.place // wanted * stored
    skew, nbytes = place % BLOCK, piece.nbytes // wanted * stored
    if not _read_if_cached(origin.file, staging.memory[skew : skew + nbytes], place):
        origin.file.read(staging.memory[: whole_blocks(skew + nbytes)], place - skew)
    if not (origin.types or after):  # torch's own copy would start a pool of threads
        memmove(storage.data_ptr() + piece.start, staging.address + skew, nbytes)
        return
    source = staging.tensor[skew : skew + nbytes]
    target = as_bytes(storage)[piece.start : piece.start + piece.nbytes]
    if origin.types:
        memmove(staging.address, staging.address + skew, nbytes)  # aligns it
        # A copy to a device that converts as well would allocate memory there.
        source = staging.tensor[_STAGING : _STAGING + piece.nbytes] if after else target
        source.view(origin.types[1]).copy_(staging.tensor[:nbytes].view(origin.types[0]))
    if after:
        staging.transfer(target, source, after)


def _read_straight(storage: UntypedStorage, origin: Origin, piece: Piece) -> list[Piece]:
    """Reads into the tensor's own huge pages, twice as fast as staging. Returns what is left."""
    file, target, place = origin.file, storage.data_ptr() + piece.start, origin.offset + piece.place
    if _read_if_cached(file, memory_at(target, piece.nbytes), place):
        return []
    can_split = isinstance(file, WeightFile) and piece.nbytes > _STAGING
    if can_split and file.is_partly_cached(place, piece.nbytes):  # type: ignore[attr-defined]
        parts = cut([piece], _STAGING)  # or one missing page would send all of it to the disk
        return [left for part in parts for left in _read_straight(storage, origin, part)]
    aligned, skew = whole_blocks(target), place % BLOCK
    room, done = (target + piece.nbytes - aligned) // BLOCK * BLOCK, 0
    if room > skew:
        file.read(memory_at(aligned, room), place - skew)
        memmove(target, aligned + skew, done := room - skew)
    return [Piece(piece.start + done, piece.place + done, piece.nbytes - done)]


def _read_if_cached(file: Readable, data: memoryview, place: int) -> bool:
    return isinstance(file, WeightFile) and file.read_if_cached(data, place)


def _sizes(origin: Origin) -> tuple[int, int]:
    return (origin.types[0].itemsize, origin.types[1].itemsize) if origin.types else (1, 1)

"""The disk tier: one spill file, and a thread each way."""

import errno
import os
import shutil
from ctypes import PYFUNCTYPE, c_size_t, c_void_p, cast, memmove
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import UntypedStorage

from snugfit.backends.log import Log, Move
from snugfit.backends.streams import Event, Streams
from snugfit.cost import Tier
from snugfit.cost.timeline import queue_of
from snugfit.errors import SpillError
from snugfit.runtime.extents import BLOCK, Copy, Extents, Piece, cut, whole_blocks
from snugfit.runtime.files import FILES, Origin
from snugfit.runtime.ranks import ranks_on_this_machine
from snugfit.runtime.spill_file import SpillFile
from snugfit.runtime.staging import Pending, Staging, Throughput, Workers
from snugfit.runtime.transfers import LONGEST_CALL, Pairs, as_bytes, memory_at
from snugfit.units import GiB, KiB, MiB, format_bytes

_LATENCY = 3e-4
_DRAG_ON_CPU = 0.15 / GiB  # measured on a virtual machine, where I/O takes from the same cores
_WEAR = 0.02 / GiB  # so that recomputing wins when the times are close
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SMALL = 256 * KiB  # a piece that is quicker to copy than to read with a call of its own

Job = list[tuple[UntypedStorage, Piece]]

# To let go of the GIL and take it back would hold the main thread up for longer.
_memmove_holding_gil = PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)(
    cast(memmove, c_void_p).value or 0
)


def typical_disk() -> Tier:
    return Tier("disk", 0, GiB, GiB, _LATENCY, _DRAG_ON_CPU, _WEAR)


class _Direction(NamedTuple):
    """Moves bytes in one direction between memory and the spill file."""

    file: SpillFile
    writing: bool
    after: Event | None  # if the memory is a device's

    def move(self, storage: UntypedStorage, piece: Piece, staging: Staging) -> None:
        address, direct = storage.data_ptr() + piece.start, 0
        skew = piece.place % BLOCK  # a read of a tile may start anywhere
        if not (self.after or skew or address % BLOCK) and piece.nbytes >= BLOCK:
            direct = piece.nbytes // BLOCK * BLOCK
            memory = memory_at(address, direct)
            (self.file.write if self.writing else self.file.read)(memory, piece.place)
        at_once = len(staging.memory) - BLOCK
        for done in range(direct, piece.nbytes, at_once):
            nbytes = min(piece.nbytes - done, at_once)
            blocks = staging.memory[: whole_blocks(skew + nbytes)]
            if not self.writing:
                self.file.read(blocks, piece.place + done - skew)
            self._stage(storage, Piece(piece.start + done, skew, nbytes), staging)
            if self.writing:
                self.file.write(blocks, piece.place + done)

    def read_together(self, run: Job, staging: Staging) -> None:
        first = run[0][1].place // BLOCK * BLOCK
        end = max(piece.place + piece.nbytes for _, piece in run)
        self.file.read(staging.memory[: whole_blocks(end - first)], first)
        for storage, (start, place, nbytes) in run:
            self._stage(storage, Piece(start, place - first, nbytes), staging)

    def _stage(self, storage: UntypedStorage, piece: Piece, staging: Staging) -> None:
        """Copies between a part of `storage` and its place in the staging buffer."""
        start, place, nbytes = piece
        if self.after:
            staged = staging.tensor[place : place + nbytes]
            part = as_bytes(storage)[start : start + nbytes]
            staging.transfer(*((staged, part) if self.writing else (part, staged)), self.after)
        else:
            ours, theirs = staging.address + place, storage.data_ptr() + start
            copy = _memmove_holding_gil if nbytes <= _SMALL else memmove
            # torch's own copy would start a second pool of threads.
            copy(*((ours, theirs) if self.writing else (theirs, ours)), nbytes)


def _take_run(job: Job, room: int) -> Job:
    """Pops the first piece, and its small neighbours in the file as far as they fit in `room`."""
    run = [job.pop()]
    first, end = run[0][1].place // BLOCK * BLOCK, run[0][1].place + run[0][1].nbytes
    while job and max(run[0][1].nbytes, (piece := job[-1][1]).nbytes) <= _SMALL:
        if piece.place >= whole_blocks(end) + BLOCK or piece.place + piece.nbytes > first + room:
            break
        end = max(end, piece.place + piece.nbytes)
        run.append(job.pop())
    return run


class Disk:
    def __init__(
        self,
        folder: Path,
        budget: int | None,
        streams: Streams | None = None,
        write_price: float | None = None,
    ) -> None:
        """Opens no file until the first transfer. `write_price` is in seconds for each GiB."""
        self._wear = _WEAR if write_price is None else write_price / GiB
        self._folder, self._budget, self._streams = folder, budget, streams
        self._extents = Extents("disk")
        self._file: SpillFile | None = None
        staging, ways = 16 * MiB if streams else MiB, (True, False)
        self._workers = {way: Workers(queue_of("disk", way), streams, staging) for way in ways}
        self._moved = {way: Throughput(GiB) for way in ways}
        self._process = os.getpid()
        self._written = 0  # the end of the file
        self._secured = 0
        self.full_at: int | None = None  # where a write last ran out of space
        self.log: Log | None = None

    def describe(self) -> Tier:
        try:
            sharers = 1 if self._budget else ranks_on_this_machine()
            room = (shutil.disk_usage(self._folder).free // sharers + self._taken()) * 9 // 10
        except OSError:  # the folder is gone, but an open file is not
            room = self._written
        room &= -1 << max(0, room.bit_length() - 3)  # rounded, so that plans stay valid
        room = max(room, self._secured)
        capacity = min(limit for limit in (room, self._budget, self.full_at) if limit is not None)
        write_rate, read_rate = (way.rate for way in self._moved.values())
        drag = 0.0 if self._streams else _DRAG_ON_CPU
        return Tier("disk", capacity, write_rate, read_rate, _LATENCY, drag, self._wear)

    def reserve(self, nbytes: int) -> Copy:
        return self._extents.take(nbytes)

    def _taken(self) -> int:
        """Returns how much of the file the file system has really given blocks to."""
        is_open = self._file and self._process == os.getpid()
        return min(self._written, self._opened().allocated_bytes()) if is_open else 0

    def secure(self, nbytes: int) -> None:
        """Reserves the first `nbytes` of the file, so that they cannot run out of space.

        ZFS reserves nothing. There, each call checks that the space is still free.
        """
        nbytes = whole_blocks(nbytes) if self._budget is None else min(nbytes, self._budget)
        try:
            if nbytes > (written := whole_blocks(self._written)):
                self._opened().grow(written, nbytes)
                self._written = nbytes
            lacking = nbytes - self._taken()
            if lacking > BLOCK and lacking > shutil.disk_usage(self._folder).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise SpillError(
                error.errno,
                f"paged weights, gradients and optimizer state need {format_bytes(nbytes)} of "
                f"disk in {str(self._folder)!r}, which cannot be reserved: {error.strerror}. "
                "Nothing has been changed. Free some space, or choose another spill_dir.",
            ) from error
        self._secured = max(self._secured, nbytes)

    def lent(self, copy: Copy) -> Copy:
        """Returns a copy's bytes in a form that another `Machine` reads as one of its files."""
        return Copy(FILES, copy.pieces, origin=Origin(self._opened(), keeps=copy))

    def store(self, pairs: Pairs) -> Pending:
        return self._start(pairs, writing=True)

    def load(self, pairs: Pairs) -> Pending:
        return self._start(pairs, writing=False)

    def _opened(self) -> SpillFile:
        if self._process != os.getpid():  # a forked child has closed its parent's file
            self._process, self._file = os.getpid(), None
        self._file = self._file or SpillFile(self._folder)
        return self._file

    def _start(self, pairs: Pairs, writing: bool) -> Pending:
        direction = _Direction(
            self._opened(), writing, self._streams.mark() if self._streams else None
        )
        job = [(storage, piece) for storage, copy in pairs for piece in copy.pieces]
        return self._workers[writing].start(partial(self._move, direction, job))

    def _move(self, direction: _Direction, job: Job, staging: Staging) -> None:
        log, began, nbytes = self.log, staging.clock(), sum(piece.nbytes for _, piece in job)
        job.sort(key=lambda pair: -pair[1].place)
        start = log and log.now()
        try:
            while job:  # emptied as it goes, since the thread holds on to its last arguments
                run = _take_run(job, 0 if direction.writing else len(staging.memory))
                if len(run) > 1:
                    direction.read_together(run, staging)
                    continue
                for piece in cut([run[0][1]], LONGEST_CALL):
                    direction.move(run[0][0], piece, staging)
                    if direction.writing:
                        self._written = max(self._written, piece.place + piece.nbytes)
        except OSError as error:
            raise self._explained(error) from error
        self._moved[direction.writing].add(nbytes, staging.clock() - began - _LATENCY)
        if log and start:
            log.moves.append(Move(queue_of("disk", direction.writing), start, log.now(), nbytes))

    def _explained(self, error: OSError) -> SpillError:
        where = f"the spill file in {str(self._folder)!r}"
        if error.errno not in _OUT_OF_SPACE:
            return SpillError(error.errno, f"{where} failed: {error}. Try another spill_dir.")
        self.full_at = self._written
        return SpillError(
            error.errno,
            f"the disk is full: {where} stopped at {format_bytes(self._written)} "
            f"({error.strerror}). The next step will be planned to need no more than that. "
            "To keep the speed, free some space or choose another spill_dir.",
        )

    def close(self, joins: bool = True) -> None:
        for workers in self._workers.values():
            workers.close(joins)
        if self._file and self._extents.unused:
            self._file.close()
            self._file, self._written, self._secured = None, 0, 0

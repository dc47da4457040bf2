"""The host tier of an accelerator: a slab that grows in chunks, which are pinned if they can be.

Pinned memory may run out long before RAM does. A copy to or from the pageable rest would hold up
Python until the device had caught up, so a worker thread makes it.
"""

import weakref
from collections.abc import Callable
from ctypes import memmove
from functools import partial
from typing import NamedTuple

from torch import Tensor

from snugfit.backends.log import Move
from snugfit.backends.streams import Event, Streams, Transfer
from snugfit.cost import Tier
from snugfit.cost.timeline import queue_of
from snugfit.runtime.extents import Copy, Extents, cut, whole_blocks
from snugfit.runtime.staging import HostBuffer, Staging, Throughput, Workers
from snugfit.runtime.transfers import Pairs, as_bytes
from snugfit.units import GiB, MiB

_LATENCY = 2e-5
_STAGING = 4 * MiB
_MEMMOVE_RATE = 8 * GiB  # a first guess


class _Span(NamedTuple):
    chunk: HostBuffer
    start: int
    device: Tensor

    @property
    def host(self) -> Tensor:
        return self.chunk.tensor[self.start : self.start + self.device.nbytes]


class _Transfers(NamedTuple):
    parts: list[Transfer]

    def wait(self) -> None:
        for part in self.parts:
            part.wait()


class _Slab:
    """The tier's memory. After `close`, it lasts as long as one of its copies does."""

    def __init__(self) -> None:
        self.extents, self.chunks = Extents("host"), list[HostBuffer]()


class PinnedHost:
    def __init__(self, streams: Streams, capacity: int, rate: float, chunk: int = 64 * MiB):
        self._streams, self._capacity, self._rate = streams, capacity, rate
        # Chunks are of one size, and together hardly larger than the capacity.
        self._chunk = whole_blocks(capacity // max(1, -(-capacity // chunk))) or chunk
        self._open: _Slab | None = None
        self._slab: Callable[[], _Slab | None] = lambda: None
        self._pinned = 0  # chunks, from the first
        self._is_refused = False
        ways = {True: "to pageable", False: "from pageable"}
        self._workers = {way: Workers(queue, streams, _STAGING) for way, queue in ways.items()}
        self._pageable = {way: Throughput(1 / (1 / rate + 1 / _MEMMOVE_RATE)) for way in ways}

    @property
    def _chunks(self) -> list[HostBuffer]:
        return slab.chunks if (slab := self._slab()) else []

    def describe(self) -> Tier:
        """Returns the tier. After a refused pin, its rates mix pinned and pageable memory."""
        rates = [self._rate, self._rate]
        if self._is_refused:
            pinned = self._pinned / max(len(self._chunks), self._pinned + 1)
            slower = (min(self._rate, way.rate) for way in self._pageable.values())
            rates = [1 / (pinned / self._rate + (1 - pinned) / rate) for rate in slower]
        return Tier("host", self._capacity, rates[0], rates[1], _LATENCY)

    def reserve(self, nbytes: int) -> Copy:
        slab = self._open = self._slab() or _Slab()
        copy, self._slab = slab.extents.take(nbytes), weakref.ref(slab)
        copy.origin = slab
        while len(slab.chunks) * self._chunk < slab.extents.end:
            slab.chunks.append(HostBuffer(self._chunk))
        while self._pinned < len(slab.chunks) and not self._is_refused:
            if slab.chunks[self._pinned].pin(self._streams):
                self._pinned += 1
            else:
                # Staging buffers, a DataLoader and even `Tensor.item` need pinned memory too.
                self._is_refused = True
                self._keep_pinned(self._pinned * 3 // 4)
        return copy

    def _keep_pinned(self, count: int) -> None:
        self._pinned = count
        for chunk in self._chunks[count:]:
            chunk.unpin()

    def store(self, pairs: Pairs) -> Transfer:
        return self._start(pairs, writing=True)

    def load(self, pairs: Pairs) -> Transfer:
        return self._start(pairs, writing=False)

    def _start(self, pairs: Pairs, writing: bool) -> Transfer:
        # A load waits for compute too, whose queued kernels may use the memory just allocated.
        after, direct, staged = self._streams.mark(), [], []
        chunks = self._chunks
        for storage, copy in pairs:
            device = as_bytes(storage)
            for start, place, nbytes in cut(copy.pieces, self._chunk):
                number, within = divmod(place, self._chunk)
                part = device if nbytes == device.nbytes else device[start : start + nbytes]
                if number < self._pinned or not self._open:  # a closed tier starts no thread
                    host = chunks[number].tensor[within : within + nbytes]
                    direct.append((host, part) if writing else (part, host))
                else:
                    staged.append(_Span(chunks[number], within, part))
        parts: list[Transfer] = []
        if staged:
            parts.append(self._workers[writing].start(partial(self._move, staged, writing, after)))
        if direct:
            parts.insert(0, self._streams.copy(queue_of("host", writing), after, direct))
        return _Transfers(parts)

    def _move(self, spans: list[_Span], writing: bool, after: Event, staging: Staging) -> None:
        log, began = self._streams.log, staging.clock()
        start, nbytes = log and log.now(), sum(len(span.device) for span in spans)
        while spans:  # emptied as it goes, since the thread holds on to its last arguments
            _move_pageable(spans.pop(), writing, after, staging)
        self._pageable[writing].add(nbytes, staging.clock() - began)
        if log and start:
            log.moves.append(Move(queue_of("host", writing), start, log.now(), nbytes))

    def close(self, joins: bool = True) -> None:
        """Unpins everything. Copies that are still needed stay, in pageable memory."""
        for workers in self._workers.values():
            workers.close(joins)
        self._keep_pinned(0)
        self._is_refused, self._open = False, None


def _move_pageable(span: _Span, writing: bool, after: Event, staging: Staging) -> None:
    if not staging.is_pinned:  # the driver stages it
        ends = (span.host, span.device) if writing else (span.device, span.host)
        staging.transfer(*ends, after)
        return
    for done in range(0, len(span.device), _STAGING):
        device = span.device[done : done + _STAGING]
        host, staged = span.chunk.address + span.start + done, staging.tensor[: len(device)]
        if writing:
            staging.transfer(staged, device, after)
            memmove(host, staging.address, len(device))
        else:
            memmove(staging.address, host, len(device))
            staging.transfer(device, staged, after)

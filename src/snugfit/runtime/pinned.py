"""The host tier of an accelerator: a slab of pinned memory that grows in chunks."""

import mmap

import torch
from torch import Tensor

from snugfit.cost import Tier
from snugfit.runtime.extents import Copy, Extents, cut, whole_blocks
from snugfit.runtime.transfers import Event, Pairs, Streams, as_bytes
from snugfit.units import MiB

_LATENCY = 2e-5


class PinnedHost:
    def __init__(self, streams: Streams, capacity: int, rate: float, chunk: int = 256 * MiB):
        self._streams, self._capacity, self._rate = streams, capacity, rate
        self._chunk = chunk
        self._chunks: list[Tensor] = []
        self._extents = Extents("host")

    def describe(self) -> Tier:
        return Tier("host", self._capacity, self._rate, self._rate, _LATENCY)

    def reserve(self, nbytes: int) -> Copy:
        copy = self._extents.take(nbytes)
        while (held := len(self._chunks) * self._chunk) < self._extents.end:
            size = min(self._chunk, whole_blocks(max(self._capacity, self._extents.end)) - held)
            chunk = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
            self._streams.pin(chunk)
            self._chunks.append(chunk)
        return copy

    def store(self, pairs: Pairs) -> Event:
        return self._streams.copy("to host", self._streams.mark(), self._host_and_device(pairs))

    def load(self, pairs: Pairs) -> Event:
        # It waits for compute too, whose queued kernels may still use the memory just allocated.
        ends = [(device, host) for host, device in self._host_and_device(pairs)]
        return self._streams.copy("from host", self._streams.mark(), ends)

    def _host_and_device(self, pairs: Pairs) -> list[tuple[Tensor, Tensor]]:
        ends = []
        for storage, copy in pairs:
            device = as_bytes(storage)
            for start, place, nbytes in cut(copy.pieces, self._chunk):
                number, within = divmod(place, self._chunk)
                host = self._chunks[number][within : within + nbytes]
                ends.append((host, device[start : start + nbytes]))
        return ends

    def close(self) -> None:
        if self._extents.unused:
            while self._chunks:
                self._streams.unpin(self._chunks.pop())
            self._extents = Extents("host")

"""CUDA's copy streams, events and pinned memory.

The events are `torch.cuda`'s. Destroying a `torch.Event` selects the thread's current device, and
so makes a context on a card that the program may never use.
"""

import mmap
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit._torch.kernels import current_stream_id, select_stream
from snugfit.backends.log import Log, Move
from snugfit.units import MiB

_PROBE_BYTES, _PROBE_COPIES = MiB, 32  # the most that torch takes from its pool of small blocks
_streams: dict[object, Any] = {}  # by id, since torch is slow to make the Python object


class _Event(NamedTuple):
    event: Any
    compute: Any  # the stream that started the transfer, and that its memory returns to when freed

    def wait(self) -> None:
        current = _current_stream(self.compute.device_index)
        for stream in (current,) if current is self.compute else (current, self.compute):
            self.event.wait(stream)

    def synchronize(self) -> None:
        self.event.synchronize()


def _current_stream(index: int) -> Any:
    if (key := current_stream_id(index)) not in _streams:
        _streams[key] = torch.cuda.current_stream(index)
    return _streams[key]


class CudaStreams:
    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index
        self._queues: dict[str, Any] = {}
        self.log: Log | None = None

    def mark(self) -> _Event:
        compute = _current_stream(self._index)
        return _Event(compute.record_event(), compute)

    def copy(self, queue: str, after: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> _Event:
        if queue not in self._queues:
            self._queues.setdefault(queue, torch.cuda.Stream(self._device))  # threads may race
        stream = self._queues[queue]
        if after:
            after.event.wait(stream)
        compute = after.compute if after else _current_stream(self._index)
        log = self.log if after else None  # a thread that has waited logs its own copies
        with torch.accelerator.device_index(self._index):
            try:
                select_stream(stream)  # `torch.cuda.stream` would select a second device
                start = log and log.reached()
                for target, source in pairs:
                    target.copy_(source, non_blocking=True)
                if log and start:
                    nbytes = sum(source.nbytes for _, source in pairs)
                    log.moves.append(Move(queue, start, log.reached(), nbytes))
            finally:
                select_stream(compute)
        return _Event(stream.record_event(), compute)

    def make_current(self) -> None:
        torch.accelerator.set_device_index(self._device)

    def pin(self, memory: Tensor) -> bool:
        # torch's pinned allocator rounds up to a power of two, and never gives memory back.
        runtime = torch.cuda.cudart()
        # A refusal stays behind as the thread's last error, and would fail its next kernel. torch
        # has no binding that clears it, so the call is made on a thread that then ends.
        with ThreadPoolExecutor(1, "snugfit-pin", self.make_current) as thread:
            asked = thread.submit(runtime.cudaHostRegister, memory.data_ptr(), memory.nbytes, 0)
            return bool(asked.result() == runtime.cudaError.success)

    def unpin(self, memory: Tensor) -> None:
        with torch.accelerator.device_index(self._device.index):
            for stream in [*self._queues.values()]:
                stream.synchronize()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))

    def link_rate(self) -> float:
        device = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=self._device)
        host = torch.frombuffer(mmap.mmap(-1, _PROBE_BYTES), dtype=torch.uint8)
        is_pinned = self.pin(host)
        try:
            for count in 1, _PROBE_COPIES:  # the first round drains the device's queue
                began = time.perf_counter()
                self.copy("to host", self.mark(), [(host, device)] * count).synchronize()
            return _PROBE_COPIES * _PROBE_BYTES / (time.perf_counter() - began)
        finally:
            if is_pinned:
                self.unpin(host)

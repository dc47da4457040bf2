"""Times kernels on a real device: a warm-up, then repeats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple

import torch

from snugfit._torch import settings
from snugfit.analysis import store
from snugfit.capture.prediction import Prediction
from snugfit.capture.synthetic_inputs import runnable
from snugfit.runtime.machine import Machine

_LONG_ENOUGH = 0.06  # seconds of repeats
_FEWEST, _MOST = 2, 9  # repeats
_BATCH_ON_GPU = 1e-3  # seconds of kernels between two looks at the clock, which wait for the card
_REMEMBERED = 50_000


class Timing(NamedTuple):
    seconds: float
    peak: int | None  # the most bytes that it had allocated, results included


class Stopwatch:
    def __init__(self, machine: Machine, known: dict[str, Any]) -> None:
        self._machine, self._known = machine, known
        self.allocator, self._room = machine.allocator, machine.backend.available_bytes()

    def of_kernel(self, prediction: Prediction) -> Timing | None:
        """Times a kernel. Returns None if it is too large for the device, or refuses the data."""
        if not prediction.call or prediction.part is not None:
            return None
        if 2 * prediction.traffic + prediction.workspace > self._room:
            return None
        return self.of(prediction.call, lambda: runnable(prediction))

    def of(self, what: object, prepare: Callable[[], Callable[[], Any]]) -> Timing | None:
        found = self.once(what, lambda: self._timing(prepare()))
        return found and Timing(*found)

    def once(self, what: object, measure: Callable[[], Any]) -> Any:
        """Returns the result of `measure`, which is kept as JSON, or None if it fails."""
        key, device = store.digest_of(what, settings.current()[1:]), self._machine.device
        if key not in self._known:
            self.allocator.open(self._room)
            try:
                cards = [] if self._machine.backend.shares_ram else [device]
                with settings.bare(), torch.no_grad(), torch.random.fork_rng(cards):
                    self._known[key] = measure()
            except (RuntimeError, ValueError, IndexError):
                return None
            finally:
                self.allocator.close()
        return self._known[key]

    def _timing(self, run: Callable[[], Any]) -> Timing:
        self.allocator.watch_op()
        run()
        peak = self.allocator.peak_of_op() if self.allocator.sees_workspace else None
        return Timing(self.seconds(run), peak)

    def seconds(self, run: Callable[[], Any]) -> float:
        """Times something that has run once already."""
        return seconds_of(self._machine, run, _FEWEST, _LONG_ENOUGH)


def seconds_of(machine: Machine, run: Callable[[], Any], fewest: int, long_enough: float) -> float:
    """Returns the median of `fewest` runs, or of more until they take `long_enough` seconds."""

    def each_of(batch: int) -> float:
        began = machine.clock()
        for _ in range(batch):
            run()
        return (machine.clock() - began) / batch

    batch = 1 if machine.backend.shares_ram else max(1, int(_BATCH_ON_GPU / each_of(1)))
    times: list[float] = []
    while len(times) < fewest or (len(times) < _MOST and sum(times) * batch < long_enough):
        times.append(each_of(batch))
    return median(times)


@contextmanager
def cached_stopwatch(machine: Machine) -> Iterator[Stopwatch]:
    path = store.path_of("kernels", machine.device)
    known = store.load(path) or {}
    before = len(known)
    try:
        yield Stopwatch(machine, known)
    finally:
        if len(known) > before:
            store.save(path, dict(list(known.items())[-_REMEMBERED:]))

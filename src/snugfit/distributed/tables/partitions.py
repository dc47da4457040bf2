"""Finds the number of partitions with which a step is fastest, from the times of real steps."""

from collections.abc import Mapping
from statistics import median
from time import perf_counter

import numpy as np
import torch

from snugfit.analysis import store
from snugfit.backends import backend_for
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.runtime.ranks import ranks_on_this_machine

COUNTS = 1, 2, 4, 8
WARM_UP, WINDOW = 3, 4  # steps: before the search, and for each count
_FORMAT = 1  # raised when the meaning of a partition changes
_LEAST_GAIN = 0.02  # below that, the times differ by chance


class PartitionTuner:
    """Times steps to choose the number of partitions, which is the same on all ranks."""

    def __init__(self, ranks: ProcessGroup, device: torch.device, tables: object) -> None:
        """Starts with one partition. `tables` describes the tables, as a key for the cache."""
        self._ranks, self._device, self._tables = ranks, device, tables
        self.count, self.is_over = COUNTS[0], False
        self._steps, self._last = 0, 0.0
        self._seconds: dict[int, list[float]] = {count: [] for count in COUNTS}

    def after_step(self, rows: int) -> None:
        """Times a step in which all ranks together have sent `rows`, and chooses the next count."""
        if self.is_over:
            return
        if not self._steps:
            self._recall(rows)
        elif self._steps > WARM_UP:
            self._seconds[self.count].append(self._now() - self._last)
        self._steps += 1
        if (timed := self._steps - WARM_UP - 1) == WINDOW * len(COUNTS):
            self._decide()
        elif timed >= 0:
            self.count = COUNTS[timed % len(COUNTS)]  # in turns, so that a drift favours none
        self._last = self._now()

    def _now(self) -> float:
        backend_for(self._device).synchronize()
        return perf_counter()

    def _recall(self, rows: int) -> None:
        """Takes the count from the cache, if it is there. Steps within a factor of four of each
        other's size share a result."""
        job = self._ranks.size, ranks_on_this_machine(), self._tables, rows.bit_length() // 2
        self._path = store.path_of("partitions", self._device, _FORMAT, job)
        found = self._ranks.gather("the number of partitions", store.load(self._path))[0]
        if type(found) is int and 1 <= found <= COUNTS[-1]:
            self.count, self.is_over = found, True

    def _decide(self) -> None:
        own = {count: median(seconds) for count, seconds in self._seconds.items()}
        everyones = self._ranks.gather("the times of their steps", own)
        slowest = {count: max(times[count] for times in everyones) for count in COUNTS}
        # Rank 0's, since another machine's arithmetic may round differently.
        self.count = self._ranks.barrier("the number of partitions", [best_count(slowest)])[0][0]
        self.is_over = True
        if self._ranks.rank == 0:
            store.save(self._path, self.count)


def best_count(seconds: Mapping[int, float]) -> int:
    """Returns the best count on a fitted curve a + b / count + c * count: more partitions overlap
    more, and each has a cost."""
    counts = np.arange(1, max(seconds) + 1)
    terms = np.stack([np.ones(len(counts)), 1 / counts, counts], axis=1)
    factors = np.linalg.lstsq(terms[np.array([*seconds]) - 1], [*seconds.values()])[0]
    curve = terms @ factors
    return int(counts[curve <= curve.min() + _LEAST_GAIN * abs(curve.min())][0])

"""Measures a step while snugfit has control, and adds up its report."""

import threading
import warnings
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from snugfit.backends import Allocator
from snugfit.engine.peaks import with_rounding
from snugfit.errors import BudgetWarning
from snugfit.graph.exactness import Exactness, least_exact
from snugfit.reports import Report
from snugfit.units import format_bytes


@dataclass
class StepStats:
    plain_peak: int = 0
    planned_peak: int = 0
    measured_peak: int = 0
    referenced_peak: int = 0  # of forward passes that keep all that their variables refer to
    bytes_offloaded: int = 0
    ops_recomputed: int = 0
    tiles: int = 1
    split_regions: int = 0
    input_seconds: float = 0.0
    counted_on_dropping: bool = False  # of its large outputs, by the user
    exactness: Exactness = "bitwise"

    def lower_exactness(self, level: Exactness) -> None:
        """Notes that some of the step's results match plain PyTorch's no better than this."""
        self.exactness = least_exact(self.exactness, level)

    def count(
        self, offloaded: int = 0, recomputed: int = 0, tiles: int = 1, split: int = 0
    ) -> None:
        self.split_regions += split
        self.bytes_offloaded += offloaded
        self.ops_recomputed += recomputed
        self.tiles = max(self.tiles, tiles)

    def note_peaks(self, measured: int = 0, referenced: int = 0) -> None:
        self.measured_peak = max(self.measured_peak, measured)
        self.referenced_peak = max(self.referenced_peak, referenced)

    def expect(self, plain_peak: int, planned_peak: int, drops_outputs: bool = False) -> None:
        self.counted_on_dropping |= drops_outputs
        self.plain_peak = max(self.plain_peak, plain_peak)
        self.planned_peak = max(self.planned_peak, planned_peak)

    def take_back(self, earlier: "StepStats") -> None:
        """Forgets what a plan has said of the step, since its work has been squashed."""
        self.plain_peak, self.tiles = earlier.plain_peak, earlier.tiles
        self.exactness, self.counted_on_dropping = earlier.exactness, earlier.counted_on_dropping

    def report(self, budget: int) -> Report:
        return Report(
            budget=budget,
            plain_peak=with_rounding(self.plain_peak),
            planned_peak=with_rounding(self.planned_peak, budget),
            measured_peak=self.measured_peak,
            bytes_offloaded=self.bytes_offloaded,
            ops_recomputed=self.ops_recomputed,
            tiles=self.tiles,
            split_regions=self.split_regions,
            input_seconds=self.input_seconds,
            exactness=self.exactness,
        )

    def added_to(self, earlier: Report | None, budget: int) -> Report:
        return combined(earlier, self.report(budget))

    @property
    def needed_no_plan(self) -> bool:
        moved = self.bytes_offloaded or self.ops_recomputed or self.tiles > 1
        return not (moved or self.counted_on_dropping)


def combined(earlier: Report | None, later: Report) -> Report:
    """Returns the report of two stretches of work, one after the other."""
    if not earlier:
        return later
    greater = "budget", "plain_peak", "planned_peak", "measured_peak", "tiles"
    summed = "bytes_offloaded", "ops_recomputed", "split_regions", "input_seconds"
    return Report(
        **{name: max(getattr(earlier, name), getattr(later, name)) for name in greater},
        **{name: getattr(earlier, name) + getattr(later, name) for name in summed},
        exactness=least_exact(earlier.exactness, later.exactness),
    )


class MemoryTracker:
    """Measures peaks, as the bytes counted when an interval began plus the allocator's growth. That
    leaves out what the user's own code holds, such as a loss."""

    # By thread, since two fitted models may take turns in a backward pass.
    _open: ClassVar[dict[int, "MemoryTracker"]] = {}
    _lock: ClassVar = threading.RLock()

    def __init__(self, allocator: Allocator, device: torch.device) -> None:
        self._allocator, self._device = allocator, device
        self._thread: int | None = None
        self.counted = 0
        self.intervals = 0  # how many it has opened
        self.stats = StepStats()

    @property
    def is_open(self) -> bool:
        return self._thread is not None

    def open(self, counted: int, budget: int, capped: bool = True) -> None:
        """Begins an interval. An allocator cannot tell two threads apart, so intervals that overlap
        have no cap, and are taken to keep to their plans."""
        with self._lock:
            self.close()
            if earlier := self._open.get(thread := threading.get_ident()):
                earlier.close()
            others = [it for it in self._open.values() if it._device == self._device]
            for other in others:
                other._allocator.set_contended(True)
                other._allocator.expect(other.stats.planned_peak, capped=False)
            self._open[thread], self._thread = self, thread
            self.counted, self.intervals = counted, self.intervals + 1
            self._allocator.set_contended(bool(others))
            self._allocator.open(budget, counted, capped and not others)

    def limit_idle_memory(self, allowance: int) -> None:
        """Limits idle memory for unmeasured work. An allocator keeps its last interval's limit."""
        with self._lock:
            if not self._open:
                self._allocator.open(allowance, capped=False)
                self._allocator.close()

    def close(self) -> None:
        with self._lock:
            if self._thread is not None:
                del self._open[self._thread]
                self._thread, peak = None, self._allocator.close()
                is_unknown = self._allocator.is_contended
                self.stats.note_peaks(measured=self.stats.planned_peak if is_unknown else peak)

    def end_step(self, input_seconds: float) -> StepStats:
        self.close()
        stats, self.stats = self.stats, StepStats()
        return replace(stats, input_seconds=input_seconds)


def warn_of_excess(measured: int, budget: int) -> None:
    warnings.warn(
        f"A step took {format_bytes(measured)}, over its budget of {format_bytes(budget)}. An op "
        "that had not been measured yet, or code that snugfit cannot see into, needed more than "
        "expected. The next step is planned with what this one showed.",
        BudgetWarning,
        stacklevel=1,
    )

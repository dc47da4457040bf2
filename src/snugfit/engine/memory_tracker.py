"""Measures a step while snugfit has control, and adds up its report."""

import warnings
from dataclasses import dataclass, replace
from typing import ClassVar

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
    input_seconds: float = 0.0
    counted_on_dropping: bool = False  # of its large outputs, by the user
    exactness: Exactness = "bitwise"

    def lower_exactness(self, level: Exactness) -> None:
        """Notes that some of the step's results match plain PyTorch's no better than this."""
        self.exactness = least_exact(self.exactness, level)

    def count(self, offloaded: int = 0, recomputed: int = 0, tiles: int = 1) -> None:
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
            input_seconds=self.input_seconds,
            exactness=self.exactness,
        )

    def added_to(self, earlier: Report, budget: int) -> Report:
        later = self.report(budget)
        greater = "budget", "plain_peak", "planned_peak", "measured_peak", "tiles"
        return replace(
            earlier,
            **{name: max(getattr(earlier, name), getattr(later, name)) for name in greater},
            bytes_offloaded=earlier.bytes_offloaded + later.bytes_offloaded,
            exactness=least_exact(earlier.exactness, later.exactness),
        )

    @property
    def needed_no_plan(self) -> bool:
        moved = self.bytes_offloaded or self.ops_recomputed or self.tiles > 1
        return not (moved or self.counted_on_dropping)


class MemoryTracker:
    """Measures peaks, as the bytes counted when an interval began plus the allocator's growth. That
    leaves out what the user's own code holds, such as a loss."""

    # Two fitted models may take turns in a backward pass.
    _open: ClassVar["MemoryTracker | None"] = None

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.counted = 0
        self.stats = StepStats()

    @property
    def is_open(self) -> bool:
        return MemoryTracker._open is self

    def open(self, counted: int, budget: int, capped: bool = True) -> None:
        if MemoryTracker._open:
            MemoryTracker._open.close()
        MemoryTracker._open, self.counted = self, counted
        self._allocator.open(budget, counted, capped)

    def limit_idle_memory(self, allowance: int) -> None:
        """Limits idle memory for unmeasured work. An allocator keeps its last interval's limit."""
        if not MemoryTracker._open:
            self._allocator.open(allowance, capped=False)
            self._allocator.close()

    def close(self) -> None:
        if self.is_open:
            MemoryTracker._open = None
            self.stats.note_peaks(measured=self._allocator.close())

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

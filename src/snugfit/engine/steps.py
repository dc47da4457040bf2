"""Where one training step ends and the next begins, and what is learnt from each."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.engine.driver import Driver
from snugfit.engine.memory_tracker import StepStats, combined, warn_of_excess
from snugfit.engine.profiler import Profiler
from snugfit.engine.step_cache import Recorded, StepCache
from snugfit.engine.warm.cache import TraceCache
from snugfit.reports import Report


class Steps:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.cache, self.traces = StepCache(), TraceCache(driver)
        self.calls: list[Recorded] = []  # of this step
        self.for_sources = 0  # bytes for the caches and mapped pages of this step's sources
        self.report: Report | None = None  # of the last training step
        self.inference: Report | None = None  # of the last call that had no backward pass
        self.total: Report | None = None  # of all steps
        self._is_new_inference = True
        self.profiler: Profiler | None = None
        self.is_ending = False  # saved tensors that go meanwhile do not end the step again
        self.is_released = False
        self._refusals, self._lacked_workspace = 0, False  # the count is from before this step

    def profile(self, profiler: Profiler | None) -> None:
        self.profiler = profiler

    def carry_over(self, report: Report | None) -> None:
        """Takes the last report from the device that the model was on."""
        self.report = report

    def begin_inference(self) -> None:
        """Has the steps with no backward pass from here on make one report."""
        self._is_new_inference = True

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Has `total` be of the steps in this context alone, until it ends."""
        earlier, self.total = self.total, None
        try:
            yield
        finally:
            self.total = combined(earlier, self.total) if self.total else earlier

    def release(self) -> None:
        """Drops the traces, and has the machine closed whenever a step ends from now on."""
        self.is_released = True
        self._driver.plan_cache.clear()
        self.traces.clear()

    def reserve_for_sources(self, nbytes: int) -> None:
        self.for_sources = max(self.for_sources, nbytes)

    @property
    def awaits_backward(self) -> bool:
        return any(call.node for call in self.calls)

    def follow_graph(self, node: object) -> None:
        """Takes the last call's graph to be alive for as long as `node` is."""
        self.calls[-1:] = [call._replace(node=weakref.ref(node)) for call in self.calls[-1:]]

    def forget_dropped_calls(self) -> None:
        if self.calls:
            count = len(self.calls)
            self.calls = [call for call in self.calls if not call.node or call.node()]
            if len(self.calls) < count and self._driver.tape.archive:
                self._driver.restore_calls()
            if not self.awaits_backward:
                self.discard()

    def end(self, trained: bool = False) -> None:
        planning, calls = self._driver.planning, self.calls
        self._driver.learn_from_excess()
        self._driver.count_step()
        self._note_other_algorithms()
        log = self._driver.log
        budget, stats = self._close()
        if trained:
            self.report = stats.report(budget)
            if self.profiler:
                self.profiler.end_step(log, self.report)
        elif stats.planned_peak:
            earlier = None if self._is_new_inference else self.inference
            self.inference, self._is_new_inference = stats.added_to(earlier, budget), False
        if stats.measured_peak > budget:
            self.cache.forget()
            self.traces.clear()
            self._driver.plan_cache.clear()
            self._warn_of_excess(stats, budget)
            return
        # The next steps leave room for tensor code that had none, and so have only one call.
        is_alone = all(call.is_tensor_code for call in calls[1:])
        if is_alone and calls and calls[0].signature and calls[0].recording:
            self.traces.add(calls[0].signature, calls[0].recording)
        if stats.needed_no_plan and not self._driver.tape.is_paging:
            peak = max(stats.plain_peak, stats.planned_peak, stats.measured_peak)
            self.cache.learn(calls, max(peak, stats.referenced_peak), planning.capacity)

    def _note_other_algorithms(self) -> None:
        """Lowers the exactness once a kernel lacked workspace: it keeps its slower algorithm."""
        driver = self._driver
        self._lacked_workspace |= driver.machine.allocator.refusals() > self._refusals
        if self._lacked_workspace or driver.workspaces.may_differ:
            driver.tracker.stats.lower_exactness("reordered")

    def end_update(self) -> None:
        """Adds an optimizer's step to the report of the backward pass before it."""
        self._driver.learn_from_excess()
        budget, stats = self._close()
        if self.report and stats.planned_peak:
            self.report = stats.added_to(self.report, budget)
        if stats.planned_peak and stats.measured_peak > budget:
            self._warn_of_excess(stats, budget)

    def _warn_of_excess(self, stats: StepStats, budget: int) -> None:
        if not self.is_released:  # or else a part of the step has run outside of any budget
            warn_of_excess(stats.measured_peak, budget)

    def _close(self) -> tuple[int, StepStats]:
        """Ends the step, and returns its budget and its statistics."""
        budget, stats = self._driver.planning.budget, self.discard()
        return self._budget_of(stats, budget), stats

    def _budget_of(self, stats: StepStats, budget: int) -> int:
        return budget if self._driver.planning.limit else max(budget, stats.measured_peak)

    def discard(self) -> StepStats:
        driver, tape = self._driver, self._driver.tape
        self.is_ending = True
        try:
            driver.stop()
            tape.end_step()
        finally:
            self.is_ending = False
        self.calls, self.for_sources = [], 0
        budget, stats = driver.planning.budget, driver.end_step()
        if stats.planned_peak or stats.bytes_offloaded:
            self.total = stats.added_to(self.total, self._budget_of(stats, budget))
        self._refusals = driver.machine.allocator.refusals()
        if self.is_released:
            for wrapper in () if tape.saves else list(driver.wrappers):
                wrapper.close()
            driver.machine.close()
        return stats

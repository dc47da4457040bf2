"""Where one training step ends and the next begins, and what is learnt from each."""

import weakref

from snugfit.engine.driver import Driver
from snugfit.engine.memory_tracker import StepStats, warn_of_excess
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
        self.report: Report | None = None
        self.profiler: Profiler | None = None
        self.is_ending = False  # saved tensors that go meanwhile do not end the step again
        self.is_released = False
        self._refusals, self._lacked_workspace = 0, False  # the count is from before this step

    def profile(self, profiler: Profiler | None) -> None:
        self.profiler = profiler

    def carry_over(self, report: Report | None) -> None:
        """Takes the last report from the device that the model was on."""
        self.report = report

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
        if stats.measured_peak > budget:
            self.cache.forget()
            self.traces.clear()
            self._driver.plan_cache.clear()
            warn_of_excess(stats.measured_peak, budget)
            return
        if len(calls) == 1 and calls[0].signature and calls[0].recording:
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
            warn_of_excess(stats.measured_peak, budget)

    def _close(self) -> tuple[int, StepStats]:
        """Ends the step, and returns its budget and its statistics."""
        planning = self._driver.planning
        budget, stats = planning.budget, self.discard()
        return planning.limit or max(budget, stats.measured_peak), stats

    def discard(self) -> StepStats:
        driver, tape = self._driver, self._driver.tape
        self.is_ending = True
        try:
            driver.stop()
            tape.end_step()
        finally:
            self.is_ending = False
        self.calls, self.for_sources = [], 0
        stats = driver.end_step()
        self._refusals = driver.machine.allocator.refusals()
        if self.is_released:
            for wrapper in () if tape.saves else list(driver.wrappers):
                wrapper.close()
            driver.machine.close()
        return stats

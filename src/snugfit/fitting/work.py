"""The contexts in which snugfit has control of a session: to move pages, to call, to update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from snugfit import system
from snugfit._torch import settings
from snugfit.capture import interrupts
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.engine.live_eviction import kept_by_the_program
from snugfit.engine.options import refuse_meta
from snugfit.engine.phases import StepPhase
from snugfit.engine.planned_call import PlannedCall, Request, Scope
from snugfit.errors import BudgetError
from snugfit.fitting import active
from snugfit.graph import Phase
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pager import Pager

_INPUTS_AT_ONCE = 4  # larger inputs may leave an update too little room
# Seconds to record a product and the ops around it. A call with an update in it does not speculate,
# so that much passes before its first kernel starts.
_RECORDING = 1e-3


class Work:
    def __init__(
        self,
        scope: Scope,
        pager: Pager,
        policy: OffloadPolicy,
        on_planned: Callable[[Request], None],
    ) -> None:
        """`on_planned` is called when a call has run, before the program has control again."""
        self._scope, self._pager, self._policy, self._on_planned = scope, pager, policy, on_planned
        self._driver, self._phases = scope.driver, scope.phases
        self._lock, self._steps = scope.phases.lock, scope.phases.steps
        self._is_worth_waiting = False  # whether the last call would hide an update

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, pages can be moved by hand."""
        pages = self._pager.pages
        with active.suspended(), self._lock:
            self._finish_update()
            with self._phases.working(), pages.unmarked(), settings.bare():
                yield

    def may_defer(self) -> bool:
        """Returns whether an update is to wait for the next call, which it cannot in tiles."""
        steps, driver = self._steps, self._driver
        is_untiled = bool(steps.report and steps.report.tiles == 1 and driver.planning.limit)
        is_between_steps = self._phases.is_between_steps and not self._phases.backward.active
        return self._is_worth_waiting and is_untiled and is_between_steps and not steps.profiler

    def _finish_update(self) -> None:
        """Runs a deferred update. If it is interrupted or lacks room, it goes on the next time."""
        driver = self._driver
        if driver.tape.update and self._phases.phase is StepPhase.WORKING:
            with settings.bare():
                driver.finish_update()
        if not driver.tape.update:
            return
        with self._lock, interrupts.held(), settings.bare():
            with driver.alone(), self._measured():
                driver.open_tracker()
                try:
                    driver.finish_update()
                except Exception as error:
                    if not isinstance(error, OSError | MemoryError | torch.OutOfMemoryError):
                        driver.tape.abandon_update()
                        error.add_note("The last update has changed only some of the parameters.")
                    raise
            self.end_update()

    @contextmanager
    def measured(self, then: StepPhase | None = None) -> Iterator[None]:
        """Wraps work that is measured, and that ends the step if it is its first and fails."""
        self._finish_update()
        with self._measured(then):
            yield

    @contextmanager
    def _measured(self, then: StepPhase | None = None) -> Iterator[None]:
        if not self._driver.has_fitted:
            self._driver.progress.start()
        try:
            with self._phases.working(then), self._pager.pages.unmarked():
                try:
                    yield
                finally:
                    self._driver.tracker.close()
        except BaseException:
            if not self._steps.calls:
                self._steps.discard()
            raise
        finally:
            self._driver.progress.erase()

    @contextmanager
    def updating(self, is_of_step: bool) -> Iterator[None]:
        with self._lock, interrupts.held():
            self._phases.clear_up()
            self._driver.planning.resume_step()
            with self._driver.alone(), self.measured():
                yield
            self.end_update(is_of_step)

    def end_update(self, is_of_step: bool = True) -> None:
        if not (self._steps.calls or self._phases.backward.active):
            self._steps.end_update() if is_of_step else self._steps.discard()

    @contextmanager
    def planned(self, request: Request, inputs: Sequence[Any] = ()) -> Iterator[PlannedCall]:
        call, signature = PlannedCall(self._scope, request), request.signature
        is_one_op = request.must_run and not request.is_tensor_code
        then = None if is_one_op or request.differentiates else StepPhase.AWAITING_BACKWARD
        # A model that follows its trace leaves no tensors in cycles for the collector to free.
        is_warm = signature and self._steps.traces.was_followed
        with (
            interrupts.held(),
            system.fewer_collections() if is_warm else nullcontext(),
            (self._measured if self._overlaps(request, inputs) else self.measured)(then),
            self._paging(request),
        ):
            with call.opened(inputs):
                yield call
            self._on_planned(request)
            if request.signature and torch.is_grad_enabled() and self._driver.tape.is_paging:
                self._is_worth_waiting = self._seconds_per_product() > _RECORDING
        self._phases.end_if_inferring()

    def _seconds_per_product(self) -> float:
        """Returns the mean time, by the roofline, of the last plan's ops that do arithmetic."""
        program, device = self._driver.program, self._driver.costs.device(0)
        ops = [op for op in program.graph.ops if op.flops] if program else []
        ops = [op for op in ops if op.phase is Phase.FORWARD]
        return sum(device.roofline(op.flops, 0, op.precision) for op in ops) / max(1, len(ops))

    def _overlaps(self, request: Request, inputs: Sequence[Any]) -> bool:
        """Returns whether a deferred update is to run within this call, and not before it."""
        driver = self._driver
        if not (driver.tape.update and request.signature) or driver.tape.update.is_on_tape:
            return False
        nbytes = sum(tensor.nbytes for tensor in tensors_in(inputs) if is_ordinary(tensor))
        is_modest = nbytes * _INPUTS_AT_ONCE <= driver.planning.capacity - driver.off_tape()
        return is_modest and torch.is_grad_enabled() and not request.is_sharded

    @contextmanager
    def _paging(self, request: Request) -> Iterator[None]:
        """A call that is refused says what could not be paged, and takes back what it has paged."""
        trains, signature = torch.is_grad_enabled(), request.signature
        if request.model.roots and not request.must_run:
            refuse_meta(request.model.parameters)
            self._pager.before_call(trains, signature and signature.kind)
        was_on = self._pager.is_on
        try:
            yield
        except BudgetError as error:
            error.args = (
                f"{error}{self._policy.obstacles(trains)}{kept_by_the_program(self._driver)}",
            )
            if not was_on:
                self._pager.stop()
            raise
        finally:
            self._pager.on_adoption(lambda: None)

"""The contexts in which snugfit has control of a session: to move pages, to call, to update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from snugfit._torch import settings
from snugfit.capture import interrupts
from snugfit.engine.live_eviction import kept_by_the_program
from snugfit.engine.options import refuse_meta
from snugfit.engine.phases import StepPhase
from snugfit.engine.planned_call import PlannedCall, Request, Scope
from snugfit.errors import BudgetError
from snugfit.fitting import active
from snugfit.fitting.deferral import DeferralPolicy
from snugfit.garbage_collector import fewer_collections
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pager import Pager


class Work:
    def __init__(
        self,
        scope: Scope,
        pager: Pager,
        policy: OffloadPolicy,
        deferral: DeferralPolicy,
        on_planned: Callable[[Request], None],
    ) -> None:
        """`on_planned` is called when a call has run, before the program has control again."""
        self._scope, self._pager, self._policy, self._on_planned = scope, pager, policy, on_planned
        self._driver, self._phases = scope.driver, scope.phases
        self._lock, self._steps = scope.phases.lock, scope.phases.steps
        self._deferral = deferral

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, pages can be moved by hand."""
        pages = self._pager.pages
        with active.suspended(), self._lock:
            self._finish_update()
            with self._phases.working(), pages.unmarked(), settings.bare():
                yield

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
            fewer_collections() if is_warm else nullcontext(),
            (self._measured if self._deferral.overlaps(request, inputs) else self.measured)(then),
            self._paging(request),
        ):
            with call.opened(inputs):
                yield call
            self._on_planned(request)
            self._deferral.note_call(request)
        self._phases.end_if_inferring()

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

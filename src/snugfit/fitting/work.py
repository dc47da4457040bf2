"""The contexts in which snugfit has control of a session: to move pages, to call, to update."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from snugfit import system
from snugfit._torch import settings
from snugfit.capture import interrupts
from snugfit.engine.live_eviction import kept_by_the_program
from snugfit.engine.options import refuse_meta
from snugfit.engine.phases import StepPhase
from snugfit.engine.planned_call import PlannedCall, Request, Scope
from snugfit.errors import BudgetError
from snugfit.fitting import active
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pager import Pager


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

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, pages can be moved by hand."""
        pages = self._pager.pages
        with (
            active.suspended(),
            self._lock,
            self._phases.working(),
            pages.unmarked(),
            settings.bare(),
        ):
            yield

    @contextmanager
    def measured(self, then: StepPhase | None = None) -> Iterator[None]:
        """Wraps work that is measured, and that ends the step if it is its first and fails."""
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
            self.measured(then),
            self._paging(request),
        ):
            with call.opened(inputs):
                yield call
            self._on_planned(request)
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

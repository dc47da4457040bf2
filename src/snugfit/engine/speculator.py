"""Starts a cached plan for each stretch of a call, and confirms or squashes it."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from snugfit._torch import profiling, settings
from snugfit.capture.program import PlanRequest
from snugfit.capture.values import Ref
from snugfit.engine.driver import Driver
from snugfit.engine.memory_tracker import StepStats
from snugfit.engine.plan_cache import CachedPlan, CallKey
from snugfit.engine.speculation import Speculation
from snugfit.garbage_collector import usual_collections
from snugfit.units import KiB

_BYTES_FOR_AN_OP = 256 * KiB  # that a disk moves in the time that it takes to plan one op
_REARRANGED = 8  # one part of the capacity in so many is always worth moving

_log = logging.getLogger("snugfit")


class Speculator:
    def __init__(self, driver: Driver, call: CallKey | None) -> None:
        """With no `call`, it never speculates."""
        self._driver, self._call = driver, call
        self._running: Speculation | None = None
        self._expect()

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def _expect(self) -> None:
        self._is_due = bool(self._call and self._driver.planning.limit)
        self._driver.expect(self._call)

    def pass_sync_point(self) -> None:
        if self._call:
            self._call = self._call._replace(sync_points=self._call.sync_points + 1)
        self._expect()

    def run_ahead(self) -> None:
        """Runs the cached plan as far as the kernels on the tape have matched it."""
        driver = self._driver
        if self._is_due and self._call:
            self._is_due = False
            with settings.bare():
                self._start(self._call)
        if not ((speculation := self._running) and (executor := driver.executor)):
            return
        if not speculation.match():
            self.squash("it calls other ops")
        elif speculation.may_run(executor.cursor):
            try:
                # A loop may read a source for hours, and that is the user's code.
                collections = usual_collections if speculation.reads_a_source else nullcontext
                with (
                    settings.bare(),
                    profiling.shown(),
                    driver.learning_from_refusals(),
                    collections(),
                ):
                    while speculation.may_run(executor.cursor):
                        if speculation.reads_changed_memory(executor.cursor):
                            self.squash("shared memory has changed")
                            break
                        executor.execute(executor.cursor)
            except BaseException:
                driver.stop()
                raise

    def reserve_copies(self, refs: list[Ref]) -> None:
        """Leaves room for the copies that guards may make of these operands."""
        if self._running and not self._running.has_room_for(refs):
            self.squash("copies of shared memory need the room")

    def confirm(self, request: PlanRequest) -> bool:
        """Makes the running plan an ordinary one, if there is one and it serves this request."""
        driver, speculation = self._driver, self._running
        if not (speculation and speculation.confirm(driver.current_inputs(request))):
            return False
        self._running = None
        driver.plan_cache.refresh(speculation.plan)
        driver.commit(speculation.choice)
        return True

    def squash(self, why: str) -> None:
        if self._running:
            _log.info("A call leaves its cached plan, since %s.", why)
            self._driver.stop()

    def _start(self, call: CallKey) -> None:
        driver = self._driver
        # An update overwrites the weights, so it could not be squashed.
        if driver.tape.update or not (plans := driver.plan_cache.predictions(call)):
            return None
        driver.stop()
        inputs = driver.current_inputs(PlanRequest(), recounts=False)
        for plan in plans:
            if not (driver.may_cache(is_tiled=bool(plan.lowerer)) and plan.is_ready(inputs, call)):
                continue
            self._arrange_pages(plan)
            if (speculation := Speculation(plan, inputs)).match():
                self._running = speculation
                undo = partial(self._undo, speculation, replace(driver.tracker.stats))
                return driver.begin(speculation.choice, list(plan.traits.values()), undo)
            speculation.squash(has_run=False)
        return None

    def _arrange_pages(self, plan: CachedPlan) -> None:
        driver, tape = self._driver, self._driver.tape
        if plan.lowerer:
            driver.evict_for_tiles()
        elif plan.places and len(tape.pending()) == len(tape.kernels):
            most = max(driver.planning.capacity // _REARRANGED, _BYTES_FOR_AN_OP * len(plan.marks))
            driver.tracker.stats.count(offloaded=driver.page_store.arrange(plan.places, most))

    def _undo(self, speculation: Speculation, before: StepStats, has_run: bool) -> None:
        self._running = None
        speculation.squash(has_run)
        self._driver.tracker.stats.take_back(before)

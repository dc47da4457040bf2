"""The phases of a step, as one state machine.

    IDLE ──call──> WORKING ──return──> AWAITING_BACKWARD ──first node──> BACKWARD ──> IDLE
                      ^                        │
                      └────── another call ────┘

Outside `WORKING` the user's code has control, and may change any tensor. So what replays will read
is guarded whenever that phase is left, and checked whenever it or `BACKWARD` begins.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from torch import Tensor

from snugfit.capture import interrupts
from snugfit.capture.backward_inference import Node
from snugfit.capture.recorder import Recorder
from snugfit.capture.saving import Saver
from snugfit.capture.values import Value
from snugfit.engine.backward_hooks import BackwardHooks
from snugfit.engine.copies import CopySpace
from snugfit.engine.driver import Driver
from snugfit.engine.eager import EagerCalls
from snugfit.engine.steps import Steps
from snugfit.engine.warm.deoptimization import restore, restore_with_backward
from snugfit.engine.warm.step import WarmStep
from snugfit.engine.warm.trace import Trace

_log = logging.getLogger("snugfit")


class StepPhase(Enum):
    IDLE = auto()  # the last backward pass has ended
    WORKING = auto()  # snugfit records, follows a trace, plans or moves pages
    AWAITING_BACKWARD = auto()  # a call has returned
    BACKWARD = auto()  # autograd runs its own nodes, and the plan follows it


class Phases:
    def __init__(self, driver: Driver, fetch: Callable[[Value], None]) -> None:
        """`fetch` brings in a saved tensor that is read where the plan did not expect it."""
        self._driver, self._tape = driver, driver.tape
        self.lock = threading.RLock()
        self.phase = StepPhase.IDLE
        self._after_work = StepPhase.IDLE  # the phase that `WORKING` gives way to
        self.steps = Steps(driver)
        self.saver = Saver(self._tape, fetch, self._discard_if_idle)
        self.backward = BackwardHooks(driver, self.saver, self._before_node, self.end_backward)
        self.eager = EagerCalls(driver, self.saver, self.end_backward)
        self._copies = CopySpace(driver, lambda: self.warm)
        self._tape.guards.keep_copies_in(self._copies)
        self.warm: WarmStep | None = None
        self._standing_by: Recorder | None = None  # during a warm call

    @contextmanager
    def working(self, then: StepPhase | None = None) -> Iterator[None]:
        """Within this, no earlier plan is under way. It may be nested.

        `then` is the phase that follows, if not the one that came before.
        """
        self.leave_trace("the model is used again before its backward pass")
        self._resume()
        outer, self.phase = self.phase, StepPhase.WORKING
        self._after_work = then or (self._after_work if outer is StepPhase.WORKING else outer)
        try:
            self._driver.stop()
            if then is not StepPhase.AWAITING_BACKWARD:  # only a call leaves earlier ones alone
                self._tape.restore()
            yield
        finally:
            if outer is not StepPhase.WORKING:
                self._rest(self._after_work)

    def _rest(self, phase: StepPhase) -> None:
        """Gives control to the user."""
        self.phase, awaits = phase, phase is not StepPhase.IDLE
        if self.warm:
            self.warm.pause(self._copies.room)
        else:  # stand-ins that outlive a backward pass would have the weights copied in every step
            self._tape.pause(with_stand_ins=awaits)
        if awaits and not self.steps.is_released:
            self._copies.watch_optimizers()
        else:
            self._copies.stop_watching()

    def _resume(self, is_in_backward: bool = False) -> None:
        if self._tape.resume(self.backward.replays if is_in_backward else None):
            self._driver.stop()

    def _before_node(self) -> None:
        if self.phase is not StepPhase.WORKING:
            self.phase = StepPhase.BACKWARD
            if self._tape.archive:
                self._driver.restore_calls()
        self._resume(is_in_backward=True)

    @property
    def is_between_steps(self) -> bool:
        """Whether no call awaits its backward pass."""
        return not (self.steps.calls or len(self.eager))

    def clear_up(self) -> None:
        """Ends a step whose backward pass has failed, or whose graph has been dropped."""
        self.leave_trace("the model is used again before its backward pass has ended")
        if self.backward.interrupted:
            self.backward.abandon()
            self.steps.discard()
        self.steps.forget_dropped_calls()

    def end_if_inferring(self) -> None:
        if not self.backward.active and not self.steps.awaits_backward:
            self.steps.end()

    def end_backward(self) -> None:
        if self.backward.active:  # it has a callback of its own
            return
        self._driver.note_fitted()
        self._driver.tracker.close()
        if self._driver.tracker.stats.planned_peak:
            self.steps.end(trained=True)
        self._after_work = StepPhase.IDLE
        if self.phase is not StepPhase.WORKING:
            self._rest(StepPhase.IDLE)

    def _discard_if_idle(self) -> None:
        """Nothing is saved any more, so memory and disk space go back at once, as in plain."""
        is_busy = self.phase is StepPhase.WORKING or self.steps.is_ending or self.backward.active
        if not is_busy and self.lock.acquire(blocking=False):
            try:
                self.steps.discard()
            finally:
                self.lock.release()

    # Warm steps

    def follow(
        self, trace: Trace, weights: list[Tensor], recorder: Callable[[WarmStep], Recorder]
    ) -> Recorder:
        """Begins a warm call. `recorder` makes the one that stands by."""
        self.warm = WarmStep(trace, weights, self._driver, self.saver, self)
        self._standing_by = recorder(self.warm)
        return self._standing_by

    def end_warm_call(self) -> None:
        self._standing_by = None
        if self.warm and not self.warm.trace.recording.nodes:
            self._close_warm()

    def end_warm_step(self, trained: bool) -> None:
        if not trained and self.phase is StepPhase.WORKING:
            return
        if self.warm and self.warm.native.saves:
            self.leave_trace("some of its saved tensors outlive the backward pass")
            self.backward.abandon()
        self._close_warm()
        self.end_backward() if trained else self._discard_if_idle()

    def _close_warm(self) -> None:
        if warm := self.warm:
            self.warm = None
            self.steps.traces.note(warm.trace, was_followed=True)
            warm.stop()
            warm.close()

    def leave_trace(self, why: str, node: Node = None, gradients: Sequence[Any] = ()) -> None:
        """Makes an ordinary step of a warm one. `node` is about to run, if in a backward pass."""
        if not self.warm:
            return
        with self.lock, interrupts.held():
            if not (warm := self.warm):
                return
            recorder, self.warm, self._standing_by = self._standing_by, None, None
            where = warm.native.logged, len(warm.trace.recording.ops)
            _log.info("A step leaves its trace after %d of %d ops, since %s.", *where, why)
            self.steps.traces.note(warm.trace, was_followed=False)
            if recorder:
                with recorder.taking_over() as watched:
                    restored = restore(warm, self.saver)
                    watched += restored.watched
                recorder.origins.sites.update(restored.origins)
                recorder.origins.foreign.update(restored.foreign)
                return
            phase, self.phase = self.phase, StepPhase.WORKING
            try:
                nodes = restore_with_backward(warm, self.saver, is_between_nodes=bool(node))
                self.backward.attach(nodes, running=node)
                if nodes:
                    self.steps.follow_graph(nodes[-1][1])
                self._tape.end_call()
            finally:
                self._rest(phase)
        if node:
            self.backward.join(nodes, node, gradients)

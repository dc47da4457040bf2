"""The backward passes that are recorded, and not followed node by node."""

from functools import partial
from typing import Any

from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.engine_proxy import Pass, Reach
from snugfit._torch.modes import is_recording
from snugfit.capture import interrupts
from snugfit.capture.backward_capture import BackwardCapture
from snugfit.capture.model_state import ModelState
from snugfit.capture.tape import SyncPoint
from snugfit.capture.values import Value
from snugfit.distributed.parallel.coordinator import RankCoordinator
from snugfit.engine.phases import StepPhase
from snugfit.engine.planned_call import Request, Scope
from snugfit.engine.recorded_backward import recorded_pass
from snugfit.fitting.work import Work


class Passes:
    def __init__(
        self, scope: Scope, work: Work, coordinator: RankCoordinator, covers_all: bool
    ) -> None:
        """If it `covers_all`, no node of a pass is outside the budget."""
        self._scope, self._work, self._coordinator = scope, work, coordinator
        self._driver, self._phases, self._tape = scope.driver, scope.phases, scope.driver.tape
        self._lock, self._steps, self._covers_all = (
            scope.phases.lock,
            scope.phases.steps,
            covers_all,
        )

    def capture_if_needed(self, request: Request) -> None:
        """Has the backward pass recorded if the step is tiled or paged, if it has tensor code that
        had no room, or if the pass runs the user's own code."""
        derivatives = self._tape.derivatives()
        capture = next((it.backward_capture for it in derivatives if it.backward_capture), None)
        is_moved = self._driver.is_tiling or self._tape.is_paging or request.is_tensor_code
        if capture or any(is_moved or node.runs_python for node in derivatives):
            capture = capture or BackwardCapture(self._backward)
            for node in derivatives:
                node.backward_capture = capture

    def record(self, run: Pass, reach: Reach) -> Any:
        """Records, plans and runs a pass that no plan has expected."""
        if is_recording():  # for another of the wrappers that this pass has reached
            return run()
        if reach.creates_graph:
            return self._differentiate(run, reach)
        return self._backward(run, reach.leaves)

    def _differentiate(self, run: Pass, reach: Reach) -> Any:
        """Plans a backward pass that builds a graph like any other call."""
        with self._lock, settings.bare():
            gradients = [(leaf, leaf.grad) for leaf in reach.leaves]
        request = Request(ModelState([]), differentiates=True)
        try:
            with self._lock, self._work.planned(request) as call:
                return call.run(partial(_with_gradients, run, reach.leaves))[0]
        except BaseException:
            for leaf, gradient in gradients:  # such a pass adds to none in place
                leaf.grad = gradient
            raise

    def _backward(self, run: Pass, leaves: list[Tensor]) -> Any:
        with self._lock:
            try:
                with (
                    interrupts.held(),
                    self._work.measured(StepPhase.IDLE),
                    self._coordinator.recording_backward(),
                ):
                    result = recorded_pass(run, leaves, self._scope, self._covers_all)
            except BaseException:
                self._steps.discard()
                raise
            self._phases.backward.abandon()
            self._phases.end_backward()
        return result

    def fetch(self, value: Value) -> None:
        """Brings in a saved tensor that is read where the plan did not expect it."""
        sync_point = SyncPoint("a saved tensor", value.site, reads=(value,))
        backward = self._phases.backward
        if backward.active and not backward.interrupted:
            backward.replan(sync_point)
            self._driver.run_to(sync_point)
        else:
            self._driver.reserve(self._phases.eager.held + self._steps.for_sources)
            with self._work.measured():
                self._scope.flush(sync_point, must_run=True)


def _with_gradients(run: Pass, leaves: list[Tensor]) -> tuple[Any, list[Tensor | None]]:
    """Returns a pass's result beside the leaves' gradients, from which later passes may start."""
    return run(), [leaf.grad for leaf in leaves]

"""One budget on one device: joins the engine to paging and to the other ranks."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit import system
from snugfit._torch import autograd, settings
from snugfit._torch.engine_proxy import Pass, Reach
from snugfit._torch.modes import is_recording
from snugfit._torch.tensors import storage_key
from snugfit.capture import barriers, interrupts, stand_in, tracked
from snugfit.capture.backward_capture import BackwardCapture
from snugfit.capture.model_state import ModelState
from snugfit.capture.program import PlanRequest
from snugfit.capture.signature import CallGuards
from snugfit.capture.sources import is_source, read_lazily, write_lazily
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import tensors_in
from snugfit.capture.values import Value
from snugfit.distributed.parallel.coordinator import RankCoordinator
from snugfit.engine.driver import Driver, PlanMode
from snugfit.engine.footprint import Footprint
from snugfit.engine.live_eviction import evict_live_tensors, kept_by_the_program
from snugfit.engine.options import Options, refuse_meta
from snugfit.engine.phases import Phases, StepPhase
from snugfit.engine.planned_call import PlannedCall, Request, Scope
from snugfit.engine.planning import planning_for
from snugfit.engine.recorded_backward import recorded_pass
from snugfit.engine.step_cache import Fit
from snugfit.errors import BudgetError
from snugfit.fitting import active
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.fitting.tensor_code import TensorCode
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pager import Pager
from snugfit.paging.updates import Updates


class Callee(NamedTuple):
    module: nn.Module
    function: Function  # one of its methods
    model: nn.Module | None = None  # if all of that model's ranks make this call
    unseen: str | None = None  # why more of the step may follow


class Session:
    def __init__(
        self,
        roots: Sequence[nn.Module],
        optimizers: Iterable[Optimizer],
        device: torch.device,
        options: Options,
        covers_all: bool = False,
    ) -> None:
        """If it `covers_all`, no node of a backward pass is outside the budget."""
        self.device, self._covers_all = device, covers_all
        machine = options.open_machine(device)
        weakref.finalize(self, machine.close, joins=False).atexit = False
        footprint = self.footprint = Footprint(roots, optimizers, device, "tile" in options.methods)
        self.planning = planning_for(options, machine, footprint.persistent().present)
        driver = self.driver = Driver(machine, self.planning, footprint.persistent)
        phases = self._phases = Phases(driver, self._fetch)
        self._tape, self._lock, self.steps = driver.tape, phases.lock, phases.steps
        self.policy = OffloadPolicy(
            footprint, self._tape, machine, self.planning, options.disk_budget
        )
        self.pager = Pager(driver, footprint, self.policy, self._on_pages, self.idle)
        self.updates = Updates(driver, phases.saver, self.pager, self._updating)
        driver.free_memory_with(self._free_memory)
        driver.record_passes_with(self._record_pass)
        self._call_guards, self._coordinator = CallGuards(), RankCoordinator(footprint, driver)
        self._scope = Scope(driver, footprint, phases, self.pager, self, self._coordinator.agree)
        self.tensor_code = TensorCode(self._scope, self)
        self._on_result: Callable[[], Callable[[Any, list[Tensor]], None] | None] = lambda: None

    def report_results_to(self, method: Callable[[Any, list[Tensor]], None]) -> None:
        """Has a method called with the result and the operands of each op on stand-ins or pages."""
        self._on_result = weakref.WeakMethod(method)

    @property
    def recording(self) -> bool:
        return self._phases.saver.recording

    @property
    def is_calling(self) -> bool:
        """Whether code that runs now is a part of a call that has a budget already."""
        return is_recording() or self._phases.eager.running_on == threading.get_ident()

    @property
    def is_in_backward(self) -> bool:
        phases = self._phases
        return bool(phases.backward.active or phases.eager.is_in_backward or phases.warm)

    @property
    def is_between_steps(self) -> bool:
        """Whether no call awaits its backward pass."""
        return not (self.steps.calls or len(self._phases.eager))

    def begin_step_if_idle(self) -> bool:
        with self._lock:
            self._phases.clear_up()
            if is_idle := self.is_between_steps:
                self.tensor_code.room.before_step()
        return is_idle

    def evict_for(self, nbytes: int) -> None:
        """Moves activations out of the way of `nbytes`, if a plan can. Call it within `idle`."""
        point = SyncPoint("an update", workspace=nbytes)
        mode = PlanMode.ANY if self._tape.is_tiled else PlanMode.WHOLE
        self._phases.eager.hand_over()
        if self._tape.saves and self.driver.start(PlanRequest(point), mode):
            self.driver.run_to(point)
            self.driver.stop()

    def end_tensor_code(self) -> None:
        """Makes a step of what was measured since the last one, unless a call awaits more."""
        with self._lock:
            if self.is_between_steps and self.driver.tracker.stats.planned_peak:
                self.steps.end()

    def call(self, callee: Callee, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        """Runs one call of a module. `inputs` are the tensors among its arguments."""
        with self._lock, tracked.unmarked(inputs):
            self._phases.clear_up()
            if autograd.is_transforming():
                return self._run_transformed(partial(callee.function, *args, **kwargs), inputs)
            given = *args, *kwargs.values()
            if callee.model is None:
                with self.driver.alone():
                    return self._call(callee, args, kwargs, inputs)
            with self._coordinator.calling(callee.model, callee.module, given):
                return self._call(callee, args, kwargs, inputs)

    def _call(self, callee: Callee, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        driver, model, signature = self.driver, ModelState(self.footprint.roots), None
        given, function = (*args, *kwargs.values()), partial(callee.function, *args, **kwargs)
        if self.steps.profiler and self.steps.profiler.begin_call():
            driver.start_log()
        if any(map(is_source, given)):
            function = partial(self._with_sources, callee.function, *args, **kwargs)
        elif not (driver.planning.limit is None or driver.sharing):
            signature = self._call_guards.sign(callee.module, model, args, kwargs, self.device.type)
            must_plan = self.steps.calls or driver.log or self.pager.is_on
            must_plan = must_plan or any(stand_in.owner_of(it) is self for it in inputs)
            fit = None if must_plan else self.steps.cache.expect(signature)
            if fit and self._phases.eager.admits(fit):
                driver.tracker.stats.expect(peak := self._phases.eager.peak(fit), peak)
                return self._run_eagerly(fit, function, inputs)
        with self._planned(Request(model, signature, callee.unseen), given) as call:
            return call.run(function)

    def _run_eagerly(self, fit: Fit, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Runs a call as plain PyTorch. That cannot be undone, so the ranks agree before it,
        unless it has collectives of its own."""
        if not self._coordinator.exchanges_in_forward:
            self._coordinator.agree()
        result = self._phases.eager.call(fit, function, inputs)
        self._coordinator.agree()
        if self.is_between_steps:
            self.steps.end()
        return result

    def _run_transformed(self, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        """Runs and measures a call inside a transform of `torch.func` that began outside any scope.
        Its tensors are wrapped, and so cannot be recorded."""
        with self.idle():
            self.pager.stop()
            self.driver.count_persistent()
        standing = self.driver.persistent.present
        self.driver.tracker.stats.expect(standing, max(1, standing))
        return self._run_eagerly(Fit(standing, 0, 1), function, inputs)

    @contextmanager
    def _planned(self, request: Request, inputs: Sequence[Any] = ()) -> Iterator[PlannedCall]:
        call, signature = PlannedCall(self._scope, request), request.signature
        is_one_op = request.must_run and not request.is_tensor_code
        then = None if is_one_op or request.differentiates else StepPhase.AWAITING_BACKWARD
        # A model that follows its trace leaves no tensors in cycles for the collector to free.
        is_warm = signature and self.steps.traces.was_followed
        with (
            interrupts.held(),
            system.fewer_collections() if is_warm else nullcontext(),
            self._working(then),
            self._paging(request),
        ):
            with call.opened(inputs):
                yield call
            self._capture_backward(request.is_tensor_code)
            self._call_guards.ignore_counters(call.counters)
        self._phases.end_if_inferring()

    @contextmanager
    def recording_tensor_code(self, must_run: bool) -> Iterator[PlannedCall]:
        request = Request(ModelState([]), must_run=must_run, is_tensor_code=True)
        with self._lock:
            self._phases.clear_up()
            with self._planned(request) as call:
                yield call
            self.driver.stop()  # its plan would keep operands alive that are about to be dropped

    def _record_pass(self, run: Pass, reach: Reach) -> Any:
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
            with self._lock, self._planned(request) as call:
                return call.run(partial(_with_gradients, run, reach.leaves))[0]
        except BaseException:
            for leaf, gradient in gradients:  # such a pass adds to none in place
                leaf.grad = gradient
            raise

    def _free_memory(self, only_if_heavy: bool) -> bool:
        """Tries the ways to make room that no plan has, the cheapest first."""
        driver = self.driver
        if self.tensor_code.room.give_up_headroom():
            return True
        if not evict_live_tensors(driver, self, only_if_heavy):
            return self.pager.start(only_if_heavy)
        if driver.tracker.is_open:  # its allocator may not have seen that memory go
            driver.open_tracker()
        return True

    def _with_sources(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def read(item: Any) -> Any:
            return read_lazily(self._tape, item) if is_source(item) else item

        return function(*map(read, args), **{name: read(item) for name, item in kwargs.items()})

    def write(self, tensor: Tensor, array: Any) -> None:
        self.apply(partial(write_lazily, self._tape), (tensor, array), {})

    def apply(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs one op on stand-ins or pages as a part of the step."""
        with active.suspended(), self._lock:
            self._phases.clear_up()
            request = Request(ModelState(self.footprint.roots), must_run=True)
            with self._planned(request, (*args, *kwargs.values())) as call:
                result = call.run(partial(function, *args, **kwargs))
            if on_result := self._on_result():
                on_result(result, list(tensors_in((args, kwargs))))
            return result

    def _on_pages(self, function: Callable[[], Any], builds_graph: bool, makes_pages: bool) -> Any:
        if builds_graph:
            with self._lock, self.driver.alone():
                return self.apply(function, (), {})
        return self.updates.run(function, makes_pages)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, pages can be moved by hand."""
        pages = self.pager.pages
        with (
            active.suspended(),
            self._lock,
            self._phases.working(),
            pages.unmarked(),
            settings.bare(),
        ):
            yield

    @contextmanager
    def _working(self, then: StepPhase | None = None) -> Iterator[None]:
        """Wraps work that is measured, and that ends the step if it is its first and fails."""
        if not self.driver.has_fitted:
            self.driver.progress.start()
        try:
            with self._phases.working(then), self.pager.pages.unmarked():
                try:
                    yield
                finally:
                    self.driver.tracker.close()
        except BaseException:
            if not self.steps.calls:
                self.steps.discard()
            raise
        finally:
            self.driver.progress.erase()

    @contextmanager
    def _updating(self, is_of_step: bool) -> Iterator[None]:
        with self._lock, interrupts.held():
            self._phases.clear_up()
            self.planning.resume_step()
            with self.driver.alone(), self._working():
                yield
            self.end_update(is_of_step)

    def end_update(self, is_of_step: bool = True) -> None:
        if not (self.steps.calls or self._phases.backward.active):
            self.steps.end_update() if is_of_step else self.steps.discard()

    @contextmanager
    def _paging(self, request: Request) -> Iterator[None]:
        """A call that is refused says what could not be paged, and takes back what it has paged."""
        trains, signature = torch.is_grad_enabled(), request.signature
        if request.model.roots and not request.must_run:
            refuse_meta(request.model.parameters)
            self.pager.before_call(trains, signature and signature.kind)
        was_on = self.pager.is_on
        try:
            yield
        except BudgetError as error:
            error.args = (
                f"{error}{self.policy.obstacles(trains)}{kept_by_the_program(self.driver)}",
            )
            if not was_on:
                self.pager.stop()
            raise
        finally:
            self.pager.on_adoption(lambda: None)

    def _capture_backward(self, is_tensor_code: bool) -> None:
        """Has the backward pass recorded if the step is tiled or paged, if it has tensor code that
        had no room, or if the pass runs the user's own code."""
        derivatives = self._tape.derivatives()
        capture = next((it.backward_capture for it in derivatives if it.backward_capture), None)
        is_moved = self.driver.is_tiling or self.pager.is_on or is_tensor_code
        if capture or any(is_moved or node.runs_python for node in derivatives):
            capture = capture or BackwardCapture(self._backward)
            for node in derivatives:
                node.backward_capture = capture

    def _backward(self, run: Pass, leaves: list[Tensor]) -> Any:
        with self._lock:
            try:
                with (
                    interrupts.held(),
                    self._working(StepPhase.IDLE),
                    self._coordinator.recording_backward(),
                ):
                    result = recorded_pass(run, leaves, self._scope, self._covers_all)
            except BaseException:
                self.steps.discard()
                raise
            self._phases.backward.abandon()
            self._phases.end_backward()
        return result

    def _fetch(self, value: Value) -> None:
        """Brings in a saved tensor that is read where the plan did not expect it."""
        sync_point = SyncPoint("a saved tensor", value.site, reads=(value,))
        backward = self._phases.backward
        if backward.active and not backward.interrupted:
            backward.replan(sync_point)
            self.driver.run_to(sync_point)
        else:
            self.driver.reserve(self._phases.eager.held + self.steps.for_sources)
            with self._working():
                self._scope.flush(sync_point, must_run=True)

    def make_real(self, tensor: Tensor) -> None:
        slot = self._tape.slots.get(storage_key(tensor))
        if slot and slot.deferred and not self.recording:
            with self._lock, interrupts.held(), settings.bare(), self._working():
                self.driver.open_tracker()
                self._scope.flush(SyncPoint("a stand-in", materialize=(slot,)), must_run=True)
                self.driver.stop()
            self._phases.end_if_inferring()
        elif slot:
            barriers.read(tensor)

    def materialize_stand_ins(self) -> None:
        """Gives all stand-ins their data, outside the budget, if the device has room for that."""
        slots = [slot for slot in self._tape.visible() if slot.deferred]
        nbytes = sum(slot.value.nbytes for slot in slots)
        if slots and nbytes <= self.driver.machine.backend.available_bytes():
            self.planning.grant(2 * nbytes)
            for tensor in [it for slot in slots for it in slot.placeholders()[:1]]:
                self.make_real(tensor)

    def release(self) -> None:
        """A graph that is still alive keeps its spilled tensors until it is used or dropped."""
        with self._lock:
            self.steps.release()
            self._tape.live.forget(self._tape.live.entries)
            self._phases.clear_up()
            with self.idle():
                self.driver.page_store.evict()  # another session may take what is left
            self.steps.discard()


def _with_gradients(run: Pass, leaves: list[Tensor]) -> tuple[Any, list[Tensor | None]]:
    """Returns a pass's result beside the leaves' gradients, from which later passes may start."""
    return run(), [leaf.grad for leaf in leaves]

"""One budget on one device: joins the engine to paging and to the other ranks."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit import system
from snugfit._torch import autograd, settings
from snugfit._torch.modes import is_recording
from snugfit._torch.tensors import storage_key
from snugfit.capture import barriers, interrupts
from snugfit.capture.backward_capture import BackwardCapture, Pass
from snugfit.capture.model_state import ModelState
from snugfit.capture.signature import CallGuards, Signature
from snugfit.capture.sources import is_source, read_lazily, write_lazily
from snugfit.capture.tape import SyncPoint
from snugfit.capture.values import Value
from snugfit.distributed.parallel.coordinator import RankCoordinator
from snugfit.engine.backward_hooks import refuse_second_order
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import Footprint
from snugfit.engine.options import Options, refuse_meta
from snugfit.engine.phases import Phases, StepPhase
from snugfit.engine.planned_call import PlannedCall, Scope
from snugfit.engine.planning import planning_for
from snugfit.engine.recorded_backward import recorded_pass
from snugfit.engine.step_cache import Fit
from snugfit.errors import BudgetError, UnsupportedError
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pager import Pager
from snugfit.paging.updates import Updates

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Session:
    def __init__(
        self,
        roots: Sequence[nn.Module],
        optimizer: Optimizer | None,
        device: torch.device,
        options: Options,
    ) -> None:
        self.device = device
        machine = options.open_machine(device)
        weakref.finalize(self, machine.close, joins=False).atexit = False
        footprint = self._footprint = Footprint(roots, optimizer, device, "tile" in options.methods)
        self.planning = planning_for(options, machine, footprint.persistent().present)
        driver = self._driver = Driver(machine, self.planning, footprint.persistent)
        phases = self._phases = Phases(driver, self._fetch)
        self._tape, self._lock, self.steps = driver.tape, phases.lock, phases.steps
        self._policy = OffloadPolicy(
            footprint, self._tape, machine, self.planning, options.disk_budget
        )
        self.pager = Pager(driver, footprint, self._policy, self._on_pages, self.idle)
        self.updates = Updates(driver, phases.saver, self.pager, self._updating)
        driver.page_with(self.pager.start)
        self._call_guards, self._coordinator = CallGuards(), RankCoordinator(footprint, driver)
        self._scope = Scope(driver, footprint, phases, self.pager, self, self._coordinator.agree)

    @property
    def recording(self) -> bool:
        return self._phases.saver.recording

    def call(self, root: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if is_recording() or autograd.is_exporting():  # the outer one has the budget
            return function(*args, **kwargs)
        if autograd.is_transforming():
            raise UnsupportedError(
                "snugfit cannot keep a budget inside torch.func.vmap, grad or their like. Call "
                "snugfit.release(model) first."
            )
        with self._lock:
            if self._phases.eager.running:  # this call is a part of that one
                return function(*args, **kwargs)
            self._phases.clear_up()
            with self._coordinator.calling(root, (*args, *kwargs.values())):
                return self._call(root, function, args, kwargs)

    def _call(self, root: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        driver, model, signature = self._driver, ModelState(self._footprint.roots), None
        if self.steps.profiler and self.steps.profiler.begin_call():
            driver.start_log()
        if any(map(is_source, (*args, *kwargs.values()))):
            function = partial(self._with_sources, function)
        elif not (driver.planning.limit is None or driver.sharing):
            signature = self._call_guards.sign(root, model, args, kwargs, self.device.type)
            must_plan = self.steps.calls or driver.log or self.pager.is_on
            fit = None if must_plan else self.steps.cache.expect(signature)
            if fit and (peak := self._phases.eager.peak(fit)) <= driver.planning.capacity:
                driver.tracker.stats.expect(peak, peak)
                return self._run_eagerly(fit, function, args, kwargs)
        unseen = None if root is model.roots[-1] else "the criterion has not run yet"
        return self._run_planned(function, args, kwargs, model, signature, unseen)

    def _run_eagerly(self, fit: Fit, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs a call as plain PyTorch. That cannot be undone, so the ranks agree before it,
        unless it has collectives of its own."""
        if not self._coordinator.exchanges_in_forward:
            self._coordinator.agree()
        result = self._phases.eager.call(fit, function, args, kwargs)
        self._coordinator.agree()
        if not len(self._phases.eager):
            self.steps.end()
        return result

    def _run_planned(
        self,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        model: ModelState,
        signature: Signature | None = None,
        unseen: str | None = None,
        must_run: bool = False,
    ) -> Any:
        call = PlannedCall(self._scope, model, signature, unseen, must_run)
        then = None if must_run else StepPhase.AWAITING_BACKWARD
        # A model that follows its trace leaves no tensors in cycles for the collector to free.
        is_warm = signature and self.steps.traces.was_followed
        with (
            interrupts.held(),
            system.fewer_collections() if is_warm else nullcontext(),
            self._working(then),
            self._paging(model, signature, must_run),
        ):
            result = call.run(function, args, kwargs)
            self._capture_backward()
            self._call_guards.ignore_counters(call.counters)
        self._phases.end_if_inferring()
        return result

    def _with_sources(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def read(item: Any) -> Any:
            return read_lazily(self._tape, item) if is_source(item) else item

        return function(*map(read, args), **{name: read(item) for name, item in kwargs.items()})

    def write(self, tensor: Tensor, array: Any) -> None:
        self.apply(partial(write_lazily, self._tape), (tensor, array), {})

    def apply(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs one op on stand-ins or pages as a part of the step."""
        with self._lock:
            self._phases.clear_up()
            model = ModelState(self._footprint.roots)
            return self._run_planned(function, args, kwargs, model, must_run=True)

    def _on_pages(self, function: Callable[[], Any], builds_graph: bool, makes_pages: bool) -> Any:
        if builds_graph:
            with self._lock, self._driver.alone():
                return self.apply(function, (), {})
        return self.updates.run(function, makes_pages)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Within this, pages can be moved by hand."""
        with self._lock, self._phases.working(), self.pager.pages.unmarked(), settings.bare():
            yield

    @contextmanager
    def _working(self, then: StepPhase | None = None) -> Iterator[None]:
        """Wraps work that is measured, and that ends the step if it is its first and fails."""
        if not self._driver.has_fitted:
            self._driver.progress.start()
        try:
            with self._phases.working(then), self.pager.pages.unmarked():
                try:
                    yield
                finally:
                    self._driver.tracker.close()
        except BaseException:
            if not self.steps.calls:
                self.steps.discard()
            raise
        finally:
            self._driver.progress.erase()

    @contextmanager
    def _updating(self, is_of_step: bool) -> Iterator[None]:
        with self._lock, interrupts.held():
            self._phases.clear_up()
            self.planning.resume_step()
            with self._driver.alone(), self._working():
                yield
            if not (self.steps.calls or self._phases.backward.active):
                self.steps.end_update() if is_of_step else self.steps.discard()

    @contextmanager
    def _paging(
        self, model: ModelState, signature: Signature | None, is_one_op: bool
    ) -> Iterator[None]:
        """A call that is refused says what could not be paged, and takes back what it has paged."""
        trains = torch.is_grad_enabled()
        if not is_one_op:
            refuse_meta(model.parameters)
            self.pager.before_call(trains, signature and signature.kind)
        was_on = self.pager.is_on
        try:
            yield
        except BudgetError as error:
            error.args = (f"{error}{self._policy.obstacles(trains)}",)
            if not was_on:
                self.pager.stop()
            raise
        finally:
            self.pager.on_adoption(lambda: None)

    def _capture_backward(self) -> None:
        """Once a step is tiled or paged, its backward pass has to be recorded too."""
        derivatives = self._tape.derivatives()
        capture = next((it.backward_capture for it in derivatives if it.backward_capture), None)
        if capture or (derivatives and (self._driver.is_tiling or self.pager.is_on)):
            capture = capture or BackwardCapture(self._backward)
            for node in derivatives:
                node.backward_capture = capture

    def _backward(self, run: Pass, leaves: list[Tensor], creates_graph: bool) -> Any:
        refuse_second_order(creates_graph)
        with self._lock:
            try:
                with (
                    interrupts.held(),
                    self._working(StepPhase.IDLE),
                    self._coordinator.recording_backward(),
                ):
                    result = recorded_pass(run, leaves, self._scope)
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
            self._driver.run_to(sync_point)
        else:
            with self._working():
                self._scope.flush(sync_point, must_run=True)

    def make_real(self, tensor: Tensor) -> None:
        slot = self._tape.slots.get(storage_key(tensor))
        if slot and slot.deferred and not self.recording:
            with self._lock, interrupts.held(), settings.bare(), self._working():
                self._driver.open_tracker()
                self._scope.flush(SyncPoint("a stand-in", materialize=(slot,)), must_run=True)
                self._driver.stop()
            self._phases.end_if_inferring()
        elif slot:
            barriers.read(tensor)

    def release(self) -> None:
        """A graph that is still alive keeps its spilled tensors until it is used or dropped."""
        with self._lock:
            self.steps.release()
            self._phases.clear_up()
            with self.idle():
                self._driver.page_store.evict()  # another session may take what is left
            self.steps.discard()

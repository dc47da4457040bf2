"""One budget on one device: joins the engine to paging and to the other ranks."""

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch import settings
from snugfit._torch.compiler import never_compile
from snugfit._torch.modes import is_recording
from snugfit._torch.tensors import storage_key
from snugfit.capture import barriers, interrupts
from snugfit.capture.model_state import ModelState
from snugfit.capture.program import PlanRequest
from snugfit.capture.sources import write_lazily
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import tensors_in
from snugfit.capture.values import Value
from snugfit.distributed.parallel.coordinator import RankCoordinator
from snugfit.engine.driver import Driver, PlanMode
from snugfit.engine.footprint import Footprint, PersistentMemory
from snugfit.engine.live_eviction import evict_live_tensors
from snugfit.engine.options import Options
from snugfit.engine.phases import Phases
from snugfit.engine.planned_call import PlannedCall, Request, Scope
from snugfit.engine.planning import planning_for
from snugfit.fitting import active
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.fitting.calls import Calls
from snugfit.fitting.deferral import DeferralPolicy
from snugfit.fitting.passes import Passes
from snugfit.fitting.tensor_code import TensorCode
from snugfit.fitting.work import Work
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pager import Pager
from snugfit.paging.updates import Updates

_CALLED_BY_TORCH = "_torch", "capture", "distributed", "engine", "fitting", "paging"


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
        self.device = device
        never_compile(*(f"snugfit.{package}" for package in _CALLED_BY_TORCH))
        machine = options.open_machine(device)
        weakref.finalize(self, machine.close, joins=False).atexit = False
        footprint = self.footprint = Footprint(roots, optimizers, device, "tile" in options.methods)
        self.planning = planning_for(options, machine, footprint.persistent().present)
        driver = self.driver = Driver(machine, self.planning, self._persistent)
        phases = self._phases = Phases(driver, self._fetch)
        self._tape, self._lock, self.steps = driver.tape, phases.lock, phases.steps
        self.policy = OffloadPolicy(
            footprint, self._tape, machine, self.planning, options.disk_budget
        )
        self.pager = Pager(driver, footprint, self.policy, self._on_pages, self.idle)
        coordinator = RankCoordinator(footprint, driver)
        self._sharding = coordinator.sharding
        scope = self._scope = Scope(driver, footprint, phases, self.pager, self, coordinator.agree)
        deferral = DeferralPolicy(driver, phases, lambda: coordinator.exchanges_in_forward)
        work = self._work = Work(scope, self.pager, self.policy, deferral, self._on_planned)
        self._passes = Passes(scope, self._work, coordinator, covers_all)
        self.calls = Calls(scope, self._work, self.pager, coordinator)
        self.updates = Updates(driver, phases.saver, self.pager, work.updating, deferral.may_defer)
        driver.free_memory_with(self._free_memory)
        driver.record_passes_with(self._passes.record)
        self.tensor_code = TensorCode(self._scope, self)
        self._on_result: Callable[[], Callable[[Any, list[Tensor]], None] | None] = lambda: None

    def _persistent(self, on_tape: Container[int]) -> PersistentMemory:
        return self._sharding.persistent(on_tape)

    def _fetch(self, value: Value) -> None:
        self._passes.fetch(value)

    def _on_planned(self, request: Request) -> None:
        self._passes.capture_if_needed(request)

    def idle(self) -> AbstractContextManager[None]:
        return self._work.idle()

    def end_update(self) -> None:
        self._work.end_update()

    @property
    def is_between_steps(self) -> bool:
        return self._phases.is_between_steps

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

    def begin_step_if_idle(self) -> bool:
        with self._lock:
            self._phases.clear_up()
            if is_idle := self._phases.is_between_steps:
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
            if self._phases.is_between_steps and self.driver.tracker.stats.planned_peak:
                self.steps.end()

    @contextmanager
    def recording_tensor_code(self, must_run: bool) -> Iterator[PlannedCall]:
        request = Request(ModelState([]), must_run=must_run, is_tensor_code=True)
        with self._lock:
            self._phases.clear_up()
            with self._work.planned(request) as call:
                yield call
            self.driver.stop()  # its plan would keep operands alive that are about to be dropped

    def _free_memory(self, only_if_heavy: bool) -> bool:
        """Tries the ways to make room that no plan has, the cheapest first."""
        driver = self.driver
        if self.tensor_code.room.give_up_headroom() or self.pager.take_back(share=0):
            return True
        if not evict_live_tensors(driver, self, only_if_heavy):
            return self.pager.start(only_if_heavy)
        if driver.tracker.is_open:  # its allocator may not have seen that memory go
            driver.open_tracker()
        return True

    def write(self, tensor: Tensor, array: Any) -> None:
        self.apply(partial(write_lazily, self._tape), (tensor, array), {})

    def apply(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs one op on stand-ins or pages as a part of the step."""
        with active.suspended(), self._lock:
            self._phases.clear_up()
            request = Request(ModelState(self.footprint.roots), must_run=True)
            with self._work.planned(request, (*args, *kwargs.values())) as call:
                result = call.run(partial(function, *args, **kwargs))
            if on_result := self._on_result():
                on_result(result, list(tensors_in((args, kwargs))))
            return result

    def _on_pages(self, function: Callable[[], Any], builds_graph: bool, makes_pages: bool) -> Any:
        if builds_graph:
            with self._lock, self.driver.alone():
                return self.apply(function, (), {})
        return self.updates.run(function, makes_pages)

    def make_real(self, tensor: Tensor) -> None:
        slot = self._tape.slots.get(storage_key(tensor))
        if slot and slot.deferred and not self.recording:
            with self._lock, interrupts.held(), settings.bare(), self._work.measured():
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
            self._sharding.release()

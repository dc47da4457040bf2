"""Finds room for the copies that the guards of a tape make."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modes import is_recording
from snugfit.capture.tensors import bytes_by_storage
from snugfit.capture.values import Value
from snugfit.engine.driver import Driver
from snugfit.engine.warm.step import WarmStep
from snugfit.graph import Kind
from snugfit.units import MiB

_WITHOUT_BUDGET = 32 * MiB
_ALWAYS = 4 * MiB  # that copies may take if the budget has it, so that they need no tier


class CopySpace:
    def __init__(self, driver: Driver, warm: Callable[[], WarmStep | None]) -> None:
        """`warm` returns the step that is following a trace, if any."""
        self._driver, self._warm = driver, warm
        self._hook: RemovableHandle | None = None

    def watch_optimizers(self) -> None:
        """Has the old weights stored if any optimizer steps before the backward pass. It is the
        one large change that can be seen coming, so it costs nothing until then."""
        before_step = weakref.WeakMethod(self._before_step)

        def hook(optimizer: Optimizer, *_: Any) -> None:
            if method := before_step():
                method(optimizer)

        tape = self._driver.tape
        is_at_risk = (self._warm() or tape.guards).lacks_copies or tape.archive
        if is_at_risk and not self._hook:
            self._hook = register_optimizer_step_pre_hook(hook)

    def stop_watching(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None

    def _before_step(self, optimizer: Optimizer) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        with no_torch_function():
            trained = [weight for weight in weights if weight.grad is not None]
        tape = self._driver.tape
        storages = bytes_by_storage(trained, tape.device)
        if warm := self._warm():
            warm.before_change(storages)
        if not tape.archive.keys.isdisjoint(storages):
            self._driver.restore_calls()
        tape.guards.store_copies(storages)

    def capacity(self) -> int:
        planning = self._driver.planning
        return max(planning.capacity, _WITHOUT_BUDGET * (planning.limit is None))

    def room(self) -> int:
        """Returns the bytes free for copies, with half the margin: no kernel runs beside them."""
        driver = self._driver
        if driver.planning.limit is None:
            return _WITHOUT_BUDGET
        planning, warm = driver.planning, self._warm()
        executor = warm.executor if warm else driver.executor
        taken = driver.persistent.present + driver.unplanned + driver.tape.in_memory()
        taken += (executor.bytes_loading if executor else 0) + (warm.in_memory() if warm else 0)
        room = planning.for_copies - taken - driver.tape.lingering()
        if executor and not is_recording():  # between the passes, the prediction has to hold
            outputs = (
                held.nbytes for held in driver.tape.held.values() if held.kind is Kind.OUTPUT
            )
            spare = executor.plan.planned_peak - taken - sum(outputs)  # for their gradients
            copied = sum(copy.nbytes for copy in driver.tape.guards.copies())
            loss = max(driver.headroom.loss, driver.eager_loss)  # or it would end a warm step
            room = min(room, max(spare, _ALWAYS - copied)) - loss
        return room

    def store(self, values: list[Value]) -> None:
        self._driver.tracker.stats.count(offloaded=self._driver.page_store.evict(pages=values))

    def store_parts(self, value: Value, parts: Iterable[Tensor]) -> None:
        if self._driver.page_store.tier_with_room(value.nbytes):
            self._driver.page_store.write(value, parts)
            self._driver.tracker.stats.count(offloaded=value.nbytes)

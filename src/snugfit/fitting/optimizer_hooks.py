"""Finds the optimizers of a budget's weights, and has them step and load state within it."""

import functools
import types
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, ClassVar, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from snugfit._torch.modes import is_recording
from snugfit._torch.modules import around_this_step
from snugfit.capture.sites import calling_line
from snugfit.capture.tensors import bytes_by_storage, map_tensors
from snugfit.engine.live_eviction import kept_by_the_program
from snugfit.errors import BudgetError
from snugfit.fitting import active
from snugfit.fitting.session import Session
from snugfit.paging.trial_update import refuse_before_writing
from snugfit.paging.updates import around_closure
from snugfit.units import format_bytes


class Listener(Protocol):
    def covers(self, optimizer: Optimizer) -> bool:
        """Returns whether an optimizer that nobody has named is to step within its budget."""

    def step(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs the step of such an optimizer."""


class AnyOptimizer:
    """One hook for all optimizers of the process, which is there while anything listens."""

    _listeners: ClassVar["weakref.WeakSet[Listener]"] = weakref.WeakSet()
    _hook: ClassVar[RemovableHandle | None] = None

    @classmethod
    def add(cls, listener: Listener) -> None:
        cls._listeners.add(listener)
        cls._hook = cls._hook or register_optimizer_step_pre_hook(cls._before_step)

    @classmethod
    def remove(cls, listener: Listener) -> None:
        cls._listeners.discard(listener)
        if cls._hook and not cls._listeners:
            cls._hook.remove()
            cls._hook = None

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(optimizer: Optimizer, *_: Any) -> None:
        """It only looks, since work might add or remove a hook while torch goes through them."""
        is_inside = is_recording() and not active.thread.mode
        for listener in () if is_inside else list(AnyOptimizer._listeners):
            if listener.covers(optimizer):
                around_this_step(optimizer, functools.partial(listener.step, optimizer))


def step_within(
    session: Session, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Runs an optimizer's step within a session's budget, which covers its state from now on."""
    with active.suspended() as scope:

        def resumed(closure: Callable[[], Any]) -> Any:
            with active.entered(scope) if scope else nullcontext():
                return closure()

        args, kwargs = around_closure(resumed, args, kwargs)
        nbytes = 0 if is_recording() else _make_room(session, optimizer)
        if session.pager.is_on and (limit := session.planning.limit) and not is_recording():
            refuse_before_writing(optimizer, session.updates, limit)
        with session.tensor_code.room.measuring(nbytes):
            result = session.updates.step(optimizer, step, *args, **kwargs)
        if nbytes:
            session.end_update()
        return result


def _make_room(session: Session, optimizer: Optimizer) -> int:
    """Makes room for an update that no plan has counted on, or refuses it. Returns its bytes if it
    is then to run as it is, and to be measured."""
    driver, footprint, planning = session.driver, session.footprint, session.planning
    is_new = footprint.add_optimizer(optimizer)
    if planning.limit is None or not (is_new or driver.tape.live.nbytes > planning.slack):
        return 0
    if is_new:
        driver.tape.live.forget(bytes_by_storage(footprint.standing(), session.device))

    def needed() -> int:
        driver.count_persistent()
        return driver.persistent.state_to_come + (driver.persistent.optimizer_workspace or 0)

    if is_new and needed():
        session.steps.cache.forget()
    room = session.tensor_code.room
    if not session.pager.is_on and needed() + room.taken() > planning.ceiling:
        with session.idle():
            session.evict_for(driver.persistent.optimizer_workspace or 0)
            while not session.pager.is_on and needed() + room.taken() > planning.ceiling:
                if not driver.free_memory(False):
                    error = _refusal(session, optimizer, needed() + room.taken())
                    footprint.remove_optimizer(optimizer) if is_new else None
                    raise error
    return 0 if session.pager.is_on else needed()


def _refusal(session: Session, optimizer: Optimizer, peak: int) -> BudgetError:
    needed = session.planning.budget_for(peak)
    return BudgetError(
        f"A budget of {format_bytes(session.planning.budget)} is too small: "
        f"{type(optimizer).__name__}.step ({calling_line()}) needs {format_bytes(needed)} "
        f"({needed} bytes), with the weights, their gradients and its state. Nothing has been "
        f"updated.{session.policy.obstacles(True)}{kept_by_the_program(session.driver)}",
        needed,
    )


class WatchedOptimizer:
    """Overrides an optimizer's `step` with a bound method, as a scheduler does and expects."""

    def __init__(self, optimizer: Optimizer, session: Callable[[], Session | None]) -> None:
        self._optimizer, self._session = optimizer, session
        self._earlier, inner = vars(optimizer).get("step"), optimizer.step

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if current := session():
                return step_within(current, optimizer, inner, *args, **kwargs)
            return inner(*args, **kwargs)

        vars(step).update(getattr(self._earlier, "__dict__", {}))  # a scheduler's mark
        functools.update_wrapper(step, type(optimizer).step, updated=())
        self._step = vars(optimizer)["step"] = types.MethodType(step, optimizer)
        self._hook = None
        with suppress(AttributeError):  # a wrapper, such as accelerate's, has no hooks of its own
            self._hook = optimizer.register_load_state_dict_pre_hook(self._paged)

    def _paged(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        """Pages a state dict as it loads, or torch would put all of it on the device at once."""
        if not ((current := self._session()) and current.pager.is_on):
            return None
        return {
            **saved,
            "state": map_tensors(current.pager.registration.paged_copy, saved["state"]),
        }

    def remove(self) -> None:
        if self._hook:
            self._hook.remove()
        attributes = vars(self._optimizer)
        if attributes.get("step") is self._step:
            del attributes["step"]
            attributes.update({"step": self._earlier} if self._earlier else {})

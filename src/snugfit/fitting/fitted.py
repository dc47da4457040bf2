"""One call of `fit`: a scope that is entered by calling its model, a method or a submodule."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snugfit._torch import autograd
from snugfit._torch.modes import is_recording
from snugfit._torch.modules import convert_tensors
from snugfit.backends import KINDS, backend_for, supported
from snugfit.capture.paged import owner_of
from snugfit.capture.paged_parts import any_paged
from snugfit.capture.quantised import parts_of
from snugfit.capture.tensors import bytes_by_storage, tensors_in
from snugfit.engine.options import Options, device_of
from snugfit.engine.profiler import Profiler
from snugfit.errors import BudgetError
from snugfit.fitting import active, wrappers
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.fitting.calls import Callee
from snugfit.fitting.optimizer_hooks import AnyOptimizer, WatchedOptimizer, step_within
from snugfit.fitting.results import Results
from snugfit.fitting.session import Session
from snugfit.units import format_bytes


class Fitting:
    """One call of `fit`. Its session follows the model from one device to another."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        optimizers: Iterable[Optimizer] = (),
        criterion: nn.Module | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        self.model, self.options, self._optimizers = model, options, list(optimizers)
        self.roots = [model] if criterion is None else [model, criterion]
        self.current: Session | None = None
        self._results: Results | None = None
        self._weight: torch.Tensor | None = None
        self.profiler = profiler
        self.released = False
        self._watched: list[WatchedOptimizer] = []
        self._parts: list[nn.Module] = []  # submodules that were fitted, and share this budget now

    def session(self, device: torch.device | None = None) -> Session:
        """Returns the session for the model's device. `device` is for a model with no weights."""
        if self.current and self._weight is not None and self._weight.device == self.current.device:
            return self.current
        self._weight = next(self.model.parameters(), None)
        fallback = self.current.device if self.current else torch.get_default_device()
        return self._session_on(supported(device_of(self.model) or device or fallback))

    def _session_on(self, device: torch.device) -> Session:
        if not self.current or self.current.device != device:
            report = self.current.steps.report if self.current else None
            self._end_session()
            self.current = Session(self.roots, self._optimizers, device, self.options)
            self._results = Results(self.current)
            self.current.steps.profile(self.profiler)
            self.current.steps.carry_over(report)
        return self.current

    def move_to(self, device: torch.device | None) -> None:
        """Moves the model, pages first, so weights that do not fit are never all resident."""
        self.page(device)
        if device:
            move_unpaged(self.model, device)

    def page(self, device: torch.device | None) -> None:
        """Adopts the tensors that are paged already, and pages those that must be."""
        session = self._session_on(device) if device else self.session()
        session.pager.begin(is_moving=bool(device))
        if device and not backend_for(device).shares_ram:
            refuse_if_too_large(self.model, device)

    def profile(self, profiler: Profiler) -> None:
        self.profiler = profiler
        self.session().steps.profile(profiler)

    def install(self) -> None:
        for part in self.model.modules():
            fitting = _fitting_with(part)
            if part not in self.roots and fitting and any_paged(part.parameters()):
                fitting.release()
                self._parts.append(part)
        for module in *self.roots, *self._parts:
            wrappers.wrap(self, module)
        for module in self.model, *self._parts:
            wrappers.wrap_methods(self, module, vars(module).__contains__)
            for part in wrappers.parts_of(module):
                wrappers.wrap_part(self, part)
        self._watched = [WatchedOptimizer(it, self._live_session) for it in self._optimizers]
        AnyOptimizer.add(self)

    def for_copy(self, model: nn.Module) -> "Fitting":
        AnyOptimizer.add(fitting := Fitting(model, self.options))
        return fitting

    def _live_session(self) -> Session | None:
        return None if self.released or active.thread.block else self.session()

    def covers(self, optimizer: Optimizer) -> bool:
        if not (session := self.current) or active.thread.block:
            return False
        if any(optimizer.state is named.state for named in self._optimizers):
            return False
        if optimizer in session.footprint.optimizers:
            return True
        weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        return not weights.isdisjoint(id(it) for root in self.roots for it in root.parameters())

    def step(self, optimizer: Optimizer, step: Function, *args: Any, **kwargs: Any) -> Any:
        return step_within(self.session(), optimizer, step, *args, **kwargs)

    @property
    def is_calling(self) -> bool:
        """Whether a call of a submodule or a method now would be a part of another call."""
        if active.thread.mode:
            return False
        if (session := self.current) and session.is_calling:
            return True
        if autograd.current_pass() != -1:  # `torch.utils.checkpoint` runs a region again
            is_in_ours = bool(session and session.is_in_backward)
            return is_recording() or is_in_ours or autograd.is_checkpointing()
        return is_recording() or autograd.is_exporting()

    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs the `forward` of the model or of its criterion, or a function that stands for it."""
        if block := active.thread.block:
            return block.call(module, function, args, kwargs)
        if self.released or autograd.is_exporting():
            return function(*args, **kwargs)
        unseen = None if module is self.roots[-1] else "the criterion has not run yet"
        return self._call(Callee(module, function, self.model, unseen), args, kwargs)

    def call_part(self, part: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.released or active.thread.block:  # a block sees each call of a module itself
            return function(*args, **kwargs)
        if autograd.may_be_replayed() and not autograd.is_transforming():
            with active.suspended(flushes=False) as scope:
                session, call = self.session(), partial(function, *args, **kwargs)
                is_own = scope is session.tensor_code
                scope.flush() if scope and not is_own else None
                inputs = list(tensors_in((args, kwargs)))
                return session.tensor_code.record(call, inputs, must_run=not is_own)
        return self._call(Callee(part, function), args, kwargs)

    def _call(self, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        with active.suspended() as scope:
            if is_recording() or (session := self.session()).is_calling:
                return callee.function(*args, **kwargs)  # the outer call has the budget
            results, inputs = self._results, list(tensors_in((args, kwargs)))
            assert results
            if is_outermost := scope is not session.tensor_code:
                results.before_call()
            result = session.calls.call(callee, args, kwargs, inputs)
            if is_outermost:
                results.track(result, inputs)
            else:
                session.tensor_code.keep(list(tensors_in(result)), inputs)
            return result

    def call_method(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        mode, session = active.thread.mode, self.current
        is_inside = mode and session and mode.scope is session.tensor_code
        is_plain = self.released or active.thread.block or self.is_calling
        if is_inside or is_plain or autograd.is_transforming():
            return function(*args, **kwargs)
        with active.suspended():
            session, results = self.session(), self._results
            assert results
            with results.in_method(), active.entered(session.tensor_code):
                result = function(*args, **kwargs)
            results.track(result, list(tensors_in((args, kwargs))), only_live=True)
        return result

    def move(self, module: nn.Module, convert: Function) -> None:
        is_ours = module is self.model and self.current
        if is_ours and self.current and (device := target_of(convert, self.current.device)):
            self.page(device)

    def release(self, unpage: bool = False) -> None:
        """Removes the wrappers. Without `unpage`, pages stay for a later fitting to adopt."""
        if unpage:
            with self.session().idle():
                self.session().pager.stop()
        self.released = True
        for root in self.roots:
            for module in root.modules():
                wrappers.unwrap(self, module)
        for watched in self._watched:
            watched.remove()
        AnyOptimizer.remove(self)
        self._end_session()

    def _end_session(self) -> None:
        if self.current and self._results:
            self._results.close()
            self.current.release()
        self.current = self._results = None


def move_unpaged(model: nn.Module, device: torch.device) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        convert_tensors(model, lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    else:
        model.to(device)


def target_of(convert: Function, device: torch.device) -> torch.device | None:
    """Returns the other device that `convert` moves tensors to, if snugfit can run there."""
    target = convert(torch.empty(0, device=device)).device
    return supported(target) if target != device and target.type in KINDS else None


def refuse_if_too_large(model: nn.Module, device: torch.device) -> None:
    """Raises `BudgetError` if the unpaged weights do not fit, before a move fails half way."""
    tensors = parts_of((*model.parameters(), *model.buffers()))
    away = [tensor for tensor in tensors if not (owner_of(tensor) or tensor.is_meta)]
    places = {tensor.device for tensor in away} - {device}
    needed = sum(sum(bytes_by_storage(away, place).values()) for place in places)
    if needed > (free := backend_for(device).available_bytes()):
        raise BudgetError(
            f"{format_bytes(needed)} of weights cannot be paged, and {device} has only "
            f'{format_bytes(free)} free. To page them, keep "offload" in methods, and leave room '
            "in host_budget or disk_budget.",
            needed,
            lower_bound=True,
        )


def _fitting_with(module: nn.Module) -> Fitting | None:
    forward = vars(module).get(wrappers.RECORD)
    is_ours = isinstance(forward, wrappers.Forward) and isinstance(forward.owner, Fitting)
    return forward.owner if is_ours else None  # type: ignore[union-attr]


def fitting_of(model: nn.Module) -> Fitting | None:
    fitting = _fitting_with(model)
    return fitting if fitting and fitting.model is model else None

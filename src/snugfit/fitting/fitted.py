"""The wrappers that `fit` installs in place of a module's `forward` and `_apply`."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch.modules import APPLY, convert_tensors
from snugfit.backends import KINDS, backend_for, supported
from snugfit.capture.paged import owner_of
from snugfit.capture.tensors import bytes_by_storage
from snugfit.engine.options import Options, device_of
from snugfit.engine.profiler import Profiler
from snugfit.errors import BudgetError
from snugfit.fitting.optimizer_hooks import WatchedOptimizer
from snugfit.fitting.session import Session
from snugfit.units import format_bytes

_RECORD = "_snugfit"  # a second attribute, since other tools may wrap `forward` in their turn


class Fitting:
    """One call of `fit`. Its session follows the model from one device to another."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        optimizer: Optimizer | None = None,
        criterion: nn.Module | None = None,
        profiler: Profiler | None = None,
    ) -> None:
        self.model, self.options, self._optimizer = model, options, optimizer
        self.roots = [model] if criterion is None else [model, criterion]
        self.current: Session | None = None
        self._weight: torch.Tensor | None = None
        self.profiler = profiler
        self.released = False
        self._watched: WatchedOptimizer | None = None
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
            if self.current:
                self.current.release()
            self.current = Session(self.roots, self._optimizer, device, self.options)
            self.current.steps.profile(self.profiler)
            self.current.steps.carry_over(report)
        return self.current

    def move_to(self, device: torch.device | None) -> None:
        """Moves the model, pages first, so weights that do not fit are never all resident."""
        self.page(device)
        if device and any(weight.is_meta for weight in self.model.parameters()):
            convert_tensors(
                self.model, lambda tensor: tensor if tensor.is_meta else tensor.to(device)
            )
        elif device:
            self.model.to(device)

    def page(self, device: torch.device | None) -> None:
        """Adopts the tensors that are paged already, and pages those that must be."""
        session = self._session_on(device) if device else self.session()
        session.pager.begin(is_moving=bool(device))
        if device and not backend_for(device).shares_ram:
            _refuse_if_too_large(self.model, device)

    def profile(self, profiler: Profiler) -> None:
        self.profiler = profiler
        self.session().steps.profile(profiler)

    def install(self) -> None:
        for part in self.model.modules():
            forward = vars(part).get(_RECORD)
            if part not in self.roots and forward and any(map(owner_of, part.parameters())):
                forward.fitting.release()
                self._parts.append(part)
        for module in *self.roots, *self._parts:
            attributes = vars(module)
            forward = Forward(self, module, attributes.get("forward"))
            attributes["forward"] = attributes[_RECORD] = forward
            attributes[APPLY] = Apply(self, module, attributes.get(APPLY))
        if self._optimizer:
            self._watched = WatchedOptimizer(self._optimizer, self._live_session)

    def _live_session(self) -> Session | None:
        return None if self.released else self.session()

    def release(self, unpage: bool = False) -> None:
        """Removes the wrappers. Without `unpage`, pages stay for a later fitting to adopt."""
        if unpage:
            with self.session().idle():
                self.session().pager.stop()
        self.released = True
        for module in *self.roots, *self._parts:
            attributes = vars(module)
            for name in _RECORD, "forward", APPLY:
                wrapper = attributes.get(name)
                if isinstance(wrapper, _Wrapper) and wrapper.fitting is self:
                    del attributes[name]
                    attributes.update(
                        {name: wrapper.own} if wrapper.own and name != _RECORD else {}
                    )
        if self._watched:
            self._watched.remove()
        if self.current:
            self.current.release()
        self.current = None


def _refuse_if_too_large(model: nn.Module, device: torch.device) -> None:
    """Raises `BudgetError` if the unpaged weights do not fit, before a move fails half way."""
    away = [t for t in (*model.parameters(), *model.buffers()) if not (owner_of(t) or t.is_meta)]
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


def fitting_of(model: nn.Module) -> Fitting | None:
    forward = vars(model).get(_RECORD)
    is_ours = isinstance(forward, Forward) and forward.fitting.model is model
    return forward.fitting if is_ours and forward else None


class _Wrapper:
    name: ClassVar[str]  # of the method

    def __init__(self, fitting: Fitting, module: nn.Module, own: Callable[..., Any] | None) -> None:
        self.fitting, self._module = fitting, module
        self.own = own  # a method that the instance had, as opposed to its class
        self._inner = own or getattr(type(module), self.name).__get__(module)
        # Libraries read the signature to choose the arguments that they pass.
        functools.update_wrapper(self, self._inner, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Gives a copy of the model a separate budget of the same size."""
        module, own = copy.deepcopy(self._module, memo), copy.deepcopy(self.own, memo)
        if self.fitting.released or self._module is not self.fitting.model:
            return own or getattr(type(module), self.name).__get__(module)
        fitting = memo.setdefault(id(self.fitting), Fitting(module, self.fitting.options))
        return type(self)(fitting, module, own)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the plain method, so that the model loads without snugfit."""
        return (
            (functools.partial, (self.own,)) if self.own else (getattr, (self._module, self.name))
        )


class Forward(_Wrapper):
    name = "forward"

    @property
    def __code__(self) -> Any:
        """The code of the wrapped `forward`, which `torch.export` reads."""
        return self._inner.__code__

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.fitting.released:
            return self._inner(*args, **kwargs)
        return self.fitting.session().call(self._module, self._inner, args, kwargs)


class Apply(_Wrapper):
    """Wraps `_apply`, behind `to` and `cuda`, so that pages change device without being read."""

    name = APPLY

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        session = self.fitting.current
        if session and self._module is self.fitting.model:
            device = convert(torch.empty(0, device=session.device)).device
            if device != session.device and device.type in KINDS:
                self.fitting.page(supported(device))
        return self._inner(convert, *args, **kwargs)

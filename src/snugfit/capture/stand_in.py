"""An output that does not fit in memory, and is loaded or recomputed when it is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, Protocol

from torch import Tensor

from snugfit._torch.dispatch import no_subclass_function
from snugfit._torch.modes import is_recording
from snugfit._torch.tensors import storage_of
from snugfit.capture import barriers
from snugfit.capture.tensors import has_data, tensors_in

_OWNER = "_snugfit_owner"
_NEED_NO_DATA = {
    *("shape", "size", "dim", "ndim", "numel", "stride", "dtype", "device", "layout", "__len__"),
    *("requires_grad", "grad_fn", "is_leaf", "grad", "backward", "retain_grad", "register_hook"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_floating_point", "is_complex"),
    *("is_contiguous", "element_size", "itemsize", "nbytes", "storage_offset", "output_nr"),
}


class Owner(Protocol):
    def apply(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function of stand-ins, as if it were part of the model."""

    def make_real(self, tensor: Tensor) -> None: ...

    def write(self, tensor: Tensor, array: Any) -> None: ...

    @property
    def recording(self) -> bool: ...


def owner_of(tensor: Tensor) -> Owner | None:
    return vars(tensor).get(_OWNER)


def must_wait(types: Any) -> bool:
    """Returns whether an op has to go to another of its arguments' classes first."""
    return any(hasattr(kind, "snugfit_intercept") for kind in types)


class StandIn(Tensor):
    """A placeholder that has outlived its call. It keeps its place in autograd's graph."""

    unmarked: ClassVar[type[Tensor]] = Tensor  # the class that it has when it is real

    @staticmethod
    def mark(placeholder: Tensor, owner: Owner) -> None:
        if not isinstance(placeholder, StandIn):
            kind = type(placeholder)
            placeholder.__class__ = _marked(vars(kind).get("unmarked", kind))
        vars(placeholder)[_OWNER] = owner

    @staticmethod
    def unmark(tensor: Tensor) -> None:
        if isinstance(tensor, StandIn):
            tensor.__class__ = tensor.unmarked  # type: ignore[assignment]
            del vars(tensor)[_OWNER]

    def as_subclass(self, cls: Any) -> Any:
        """Routes the call through `__torch_function__`, which torch does not do for it."""
        return StandIn.__torch_function__(_as_subclass, (), (self, cls))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if must_wait(types):
            return NotImplemented
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__

        def call(*args: Any, **kwargs: Any) -> Any:
            given = list(tensors_in((args, kwargs)))
            if any(map(_has_own_ops, given)):
                with _unmarked(given):
                    return func(*args, **kwargs)
            with no_subclass_function():
                return func(*args, **kwargs)

        if name in _NEED_NO_DATA:
            with no_subclass_function():
                return func(*args, **kwargs)
        owners = {t: vars(t)[_OWNER] for t in tensors_in((args, kwargs)) if isinstance(t, StandIn)}
        first = next(iter(owners.values()))
        for tensor, owner in owners.items():
            runs_it = owner.recording if is_recording() else owner is first
            if not runs_it or name in barriers.READERS or name.startswith("__reduce"):
                owner.make_real(tensor)
        if is_recording() or not any(isinstance(tensor, StandIn) for tensor in owners):
            return call(*args, **kwargs)
        return first.apply(call, args, kwargs)


def _as_subclass(tensor: Tensor, kind: Any) -> Any:
    return Tensor.as_subclass(tensor, getattr(kind, "unmarked", kind))


@cache
def _marked(kind: type[Tensor]) -> type[StandIn]:
    """Returns the class of a stand-in for a tensor of any class, such as MONAI's `MetaTensor`."""
    if kind is Tensor:
        return StandIn
    return type(kind.__name__, (StandIn, kind), {"unmarked": kind, "__module__": kind.__module__})


def _has_own_ops(tensor: Tensor) -> bool:
    """Returns whether a tensor is of another library's class, which has to see each op."""
    kind = tensor.unmarked if isinstance(tensor, StandIn) else type(tensor)
    return kind is not Tensor and not kind.__module__.startswith(("snugfit.", "torch.nn."))


@contextmanager
def _unmarked(tensors: list[Tensor]) -> Iterator[None]:
    """Unmarks stand-ins in this context. On exit it marks those that were not materialized."""
    marked = {tensor: vars(tensor)[_OWNER] for tensor in tensors if isinstance(tensor, StandIn)}
    for tensor in marked:
        StandIn.unmark(tensor)
    try:
        yield
    finally:
        for tensor, owner in marked.items():
            with no_subclass_function():  # or its class would make a read of this
                is_lazy = not has_data(storage_of(tensor))
            if is_lazy:
                StandIn.mark(tensor, owner)

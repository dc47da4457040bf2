"""A real result of a fitted model, from which more may be computed within its budget."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from snugfit._torch.dispatch import no_subclass_function
from snugfit._torch.modes import let_compiled_code_take
from snugfit.capture.operators import tensors_among
from snugfit.capture.stand_in import StandIn

# The modules of torch that treat a subclass differently, by the first method that they call on it.
# The layers would leave their fused paths, which round differently.
_NEED_PLAIN_TENSORS = {
    "dim": ("torch.nn.modules.activation", "torch.nn.modules.transformer"),
    "detach": ("torch.nn.parameter",),
}


class Owner(Protocol):
    def compute(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function of torch's within the budget, and tracks its results."""


class Tracked(Tensor):
    """It has its data, and differs from a plain tensor only in who runs its ops."""

    unmarked: ClassVar[type[Tensor]]
    snugfit_owner: ClassVar["weakref.ref[Owner]"]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with no_subclass_function():
                return func(*args, **kwargs)
        return _run(cls.snugfit_owner(), func, args, kwargs)


let_compiled_code_take(Tracked)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(owner: Owner | None, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [it for it in tensors_among(args, kwargs) if isinstance(it, Tracked)]
    if not tensors:  # torch has found one in a container that no op takes
        with no_subclass_function():
            return function(*args, **kwargs)
    callers = _NEED_PLAIN_TENSORS.get(function.__name__)
    if not owner or (callers and _caller() in callers):
        owner = None
        for tensor in tensors:
            unmark(tensor)
    with unmarked(tensors):
        return owner.compute(function, args, kwargs) if owner else function(*args, **kwargs)


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__") in (__name__, "torch._dynamo.eval_frame"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


class Tracker:
    """Gives tensors a class that names their owner. They stay the same objects."""

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)
        self._classes: dict[type, type[Tracked]] = {}

    def mark(self, tensor: Tensor) -> None:
        kind = type(tensor)
        if kind not in self._classes:
            if issubclass(kind, Tracked | StandIn | torch.nn.Parameter):
                return
            bases = (Tracked,) if kind is Tensor else (Tracked, kind)
            fields = {"unmarked": kind, "snugfit_owner": self._owner, "__module__": kind.__module__}
            self._classes[kind] = _related(kind)(kind.__name__, bases, fields)
        tensor.__class__ = self._classes[kind]

    def close(self) -> None:
        """Has each marked tensor become a plain one at its next op."""
        for kind in self._classes.values():
            kind.snugfit_owner = staticmethod(lambda: None)  # type: ignore[assignment]
        self._classes = {}


@functools.cache
def _related(kind: type) -> Any:
    """Returns a metaclass under which each owner's class counts any tensor of `kind` as its own.

    `torch.testing.assert_close` compares only tensors whose classes are related.
    """
    methods = {"__instancecheck__": lambda _, it: isinstance(it, kind)}
    return type("Related", (type(kind),), methods)


def unmark(tensor: Tensor) -> None:
    if isinstance(tensor, Tracked):
        tensor.__class__ = tensor.unmarked  # type: ignore[assignment]


@contextmanager
def unmarked(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Makes tracked tensors plain in this context."""
    marked = [(tensor, type(tensor)) for tensor in tensors if isinstance(tensor, Tracked)]
    for tensor, _ in marked:
        unmark(tensor)
    try:
        yield
    finally:
        for tensor, kind in marked:
            if type(tensor) is kind.unmarked:
                tensor.__class__ = kind

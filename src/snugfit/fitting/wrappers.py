"""What `fit` puts on a model and its submodules, so that calls of them come to its budget."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from snugfit._torch import compiler
from snugfit._torch.modules import APPLY, CALL, CALL_OVERRIDE
from snugfit.fitting import active
from snugfit.fitting.active import Args, Function, Kwargs

RECORD = "_snugfit"  # a second attribute, since other tools may wrap `forward` in their turn
_GET_STATE = "__getstate__"


class Owner(Protocol):
    model: nn.Module
    released: bool

    @property
    def is_calling(self) -> bool: ...
    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def call_part(self, part: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def call_method(self, function: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def move(self, module: nn.Module, convert: Function) -> None: ...
    def for_copy(self, model: nn.Module) -> "Owner": ...


def wrap(owner: Owner, module: nn.Module) -> None:
    """Wraps the methods that calls and moves of a whole module go through."""
    attributes = vars(module)
    forward = Forward(owner, module, "forward", attributes.get("forward"))
    attributes["forward"] = attributes[RECORD] = forward
    attributes[APPLY] = Apply(owner, module, APPLY, attributes.get(APPLY))
    if isinstance(attributes.get(CALL_OVERRIDE), PartCall):
        del attributes[CALL_OVERRIDE]


def wrap_methods(owner: Owner, model: nn.Module, own: Callable[[str], Any]) -> None:
    """Wraps the public methods that a model's class adds to those of a module."""
    attributes = vars(model)
    for name in _public_methods(type(model)):
        if not own(name):  # another tool's wrapper calls the method, and its parts are covered
            attributes[name] = Method(owner, model, name, None)
            attributes.setdefault(_GET_STATE, _PlainState(owner, model))


def wrap_part(owner: Owner, part: nn.Module) -> None:
    if isinstance(vars(part).get(CALL_OVERRIDE), PartCall | None):
        vars(part)[CALL_OVERRIDE] = PartCall(owner, part)


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the submodules that have weights, and no budget of their own."""
    for child in module.children():
        if RECORD not in vars(child) and next(child.parameters(), None) is not None:
            yield child
            yield from parts_of(child)


def unwrap(owner: Owner, module: nn.Module) -> None:
    attributes = vars(module)
    for name, wrapper in list(attributes.items()):
        if isinstance(wrapper, _Wrapper | _PlainState | PartCall) and wrapper.owner is owner:
            del attributes[name]
            own = isinstance(wrapper, _Wrapper) and name != RECORD and wrapper.own
            attributes.update({name: own} if own else {})


def _public_methods(kind: type) -> list[str]:
    names = (name for name in dir(kind) if not (name.startswith("_") or hasattr(nn.Module, name)))
    found = ((name, inspect.getattr_static(kind, name, None)) for name in names)
    return [
        name
        for name, method in found
        if inspect.isfunction(method)
        if not (inspect.isgeneratorfunction(method) or inspect.iscoroutinefunction(method))
    ]


class _Wrapper:
    def __init__(self, owner: Owner, module: nn.Module, name: str, own: Function | None) -> None:
        self.owner, self._module, self._method = owner, module, name
        self.own = own  # a method that the instance had, as opposed to its class
        # Libraries read the signature to choose the arguments that they pass.
        functools.update_wrapper(self, self._inner, updated=())

    @property
    def _inner(self) -> Function:
        return self.own or getattr(type(self._module), self._method).__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Gives a copy of the model a separate budget of the same size."""
        module, own = copy.deepcopy(self._module, memo), copy.deepcopy(self.own, memo)
        if self.owner.released or self._module is not self.owner.model:
            return own or getattr(type(module), self._method).__get__(module)
        if id(self.owner) not in memo:
            owner = memo[id(self.owner)] = self.owner.for_copy(module)
            kept = {name for name, it in vars(self._module).items() if not isinstance(it, Method)}
            wrap_methods(owner, module, kept.__contains__)
            for part in parts_of(self._module):
                wrap_part(owner, copy.deepcopy(part, memo))
        return type(self)(memo[id(self.owner)], module, self._method, own)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the plain method, so that the model loads without snugfit."""
        if self.own:
            return functools.partial, (self.own,)
        return getattr, (self._module, self._method)


class Forward(_Wrapper):
    @property
    def __code__(self) -> Any:
        """The code of the wrapped `forward`, which `torch.export` reads."""
        return self._inner.__code__

    @compiler.ends_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return compiler.around(self.owner.call, self._module, self._inner, args, kwargs)


class Method(_Wrapper):
    """Wraps any other public method. Its tensor code and its calls of submodules share a budget."""

    def __getattr__(self, name: str) -> Any:
        """Passes on `__func__`, `__code__`, and the marks that decorators leave."""
        if name in ("own", "_module", "_method"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    @compiler.ends_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return compiler.around(_call_method, self.owner, self._inner, args, kwargs)


def _call_method(owner: Owner, function: Function, args: Args, kwargs: Kwargs) -> Any:
    return owner.call_method(function, args, kwargs)


class Apply(_Wrapper):
    """Wraps `_apply`, behind `to` and `cuda`, so that pages change device without being read."""

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        with active.suspended():
            (active.thread.block or self.owner).move(self._module, convert)
            return self._inner(convert, *args, **kwargs)


class _PlainState:
    """Stands in for `__getstate__`, and keeps the wrapped methods out of copies and pickles."""

    def __init__(self, owner: Owner, model: nn.Module) -> None:
        self.owner, self._model = owner, model

    def __call__(self) -> Any:
        state = type(self._model).__getstate__(self._model)
        if not isinstance(state, dict):
            return state
        return {name: it for name, it in state.items() if not isinstance(it, Method | _PlainState)}

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model, _GET_STATE)


class PartCall:
    """Runs a submodule. It keeps nothing alive, since a submodule may outlive its model."""

    def __init__(self, owner: Owner, part: nn.Module) -> None:
        self._owner, self._part = weakref.ref(owner), weakref.ref(part)

    @property
    def owner(self) -> Owner | None:
        return self._owner()

    def __bool__(self) -> bool:
        return False  # peft takes a module to be compiled if this attribute is true

    @compiler.passes_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(part := self._part(), CALL)
        if compiler.is_tracing() or not (owner := self._owner()) or owner.is_calling:
            return function(*args, **kwargs)
        assert part is not None
        return compiler.around(owner.call_part, part, function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

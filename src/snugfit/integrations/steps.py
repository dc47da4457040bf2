"""Plans a framework's own methods, such as its training step, as `fit` plans `forward`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from snugfit.fitting.fitted import fitting_of

Function = Callable[..., Any]
_OF_THE_CRITERION = ("loss", "metrics")


def planned_call(model: nn.Module, name: str, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` within the budget of `model`. A call is only like another of its `name`."""
    if not (fitting := fitting_of(model)):
        return function(*args, **kwargs)

    def named(_: str, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    root = fitting.roots[-1] if name in _OF_THE_CRITERION else model
    return fitting.call(root, named, (name, *args), kwargs)


class Override:
    """Stands in for a method on one object, and calls `around(method, *args, **kwargs)`."""

    def __init__(self, owner: object, name: str, around: Function) -> None:
        if isinstance(earlier := vars(owner).get(name), Override):  # from a run that failed
            earlier.close()
        self._owner, self._name, self._around = owner, name, around
        self._is_own, self._method = name in vars(owner), getattr(owner, name)
        # Frameworks read the signature to choose the arguments that they pass.
        functools.update_wrapper(self, self._method, updated=())
        vars(owner)[name] = self

    def __getattr__(self, name: str) -> Any:
        """Passes attributes on, since a scheduler looks for its mark on an optimizer's `step`."""
        return getattr(self._method, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._method, *args, **kwargs)

    def close(self) -> None:
        attributes = vars(self._owner)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            attributes.update({self._name: self._method} if self._is_own else {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Gives the plain method to a copy that is made during a run, as for averaged weights."""
        return copy.deepcopy(self._method, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_own:
            return functools.partial, (self._method,)
        return getattr, (self._owner, self._name)

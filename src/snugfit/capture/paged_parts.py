"""Lets a wrapper subclass, such as a weight of torchao's, work on parts that are paged.

A wrapper turns each op into ops on its parts, where torch has switched `__torch_function__` off, so
a page would not hear of them. While wrappers are paged, a patch of their class switches it on.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from snugfit._torch.dispatch import with_torch_function
from snugfit._torch.patches import OwnedPatches
from snugfit.capture.operators import tensors_among
from snugfit.capture.paged import Paged, owner_of
from snugfit.capture.quantised import is_wrapper, named_parts, parts_of

_patches = OwnedPatches()


def any_paged(tensors: Iterable[Tensor]) -> bool:
    """Returns whether any of the tensors is a page, or has one among its parts."""
    return any(map(owner_of, parts_of(tensors)))


def watch_wrappers(tensors: Iterable[Tensor], owner: object) -> None:
    """Patches the wrappers' classes, until each `owner` has stopped watching or been collected."""
    for wrapper in filter(is_wrapper, tensors):
        _patches.wrap(owner, type(wrapper), "__torch_dispatch__", _noticing)
        watch_wrappers(named_parts(wrapper).values(), owner)


def stop_watching(owner: object) -> None:
    _patches.let_go(owner)


def _noticing(plain: Any) -> Any:
    def dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = partial(plain.__func__, cls) if hasattr(plain, "__func__") else plain
        parts = parts_of(tensors_among(args, kwargs or {}))
        if not any(isinstance(part, Paged) for part in parts):
            return own(op, types, args, kwargs)
        with with_torch_function():
            return own(op, types, args, kwargs)

    return classmethod(dispatch)

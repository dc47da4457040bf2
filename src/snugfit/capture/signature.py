"""Tells, without running it, whether a call is like an earlier one."""

from collections.abc import Callable, Hashable, Iterable
from itertools import chain, compress
from numbers import Real
from operator import and_, attrgetter, gt, methodcaller, not_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modules import forward_hook_tables
from snugfit.capture.model_state import SWITCHES, ModelState
from snugfit.capture.tensors import tensors_in

# What is noted of each weight.
_FACTS: list[Callable[[Any], Any]] = [id, type, methodcaller("numel")]
_FACTS += map(attrgetter, ("dtype", "requires_grad"))
_NUMBERS = frozenset((bool, int, float))
_SETTINGS = _NUMBERS | {tuple, list}
_DEEPEST, _LONGEST = 2, 8  # a longer container is taken to hold data, and no sizes


class Signature(NamedTuple):
    kind: Hashable  # all that decides what is run, except for these two:
    numbers: Hashable  # in arguments and attributes; any of them may set a size
    sizes: tuple[int, ...]  # of the tensors among the arguments


class CallGuards:
    def __init__(self) -> None:
        self._counters: set[tuple[int, str]] = set()  # attributes that a call itself changes
        self._last = _Hashed()

    def sign(
        self, root: nn.Module, model: ModelState, args: Any, kwargs: Any, device: str
    ) -> Signature:
        sizes: list[int] = []
        numbers: list[Any] = []
        kind: list[Any] = [id(root), type(root), torch.is_grad_enabled(), torch.get_default_dtype()]
        kind += (torch.is_inference_mode_enabled(), *kwargs)
        kind.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
        with no_torch_function():
            for argument in (*args, *kwargs.values()):
                numbers.append(_numbers_in(argument))
                is_switch = type(argument) in SWITCHES and type(argument) is not int
                kind.append(argument if is_switch else type(argument))
                for tensor in tensors_in(argument):
                    kind += (tensor.dtype, tensor.dim(), tensor.requires_grad)
                    sizes += (tensor.numel(),) if tensor.is_nested else tensor.shape
            for fact in _FACTS:
                kind += map(fact, model.parameters)
            kind += [weight.grad is None for weight in model.parameters if weight.requires_grad]
        attributes, matters = model.attributes, model.is_switch
        others = [*compress(attributes.items, map(not_, matters))]
        if self._counters:
            lasts = [place not in self._counters for place in attributes.places()]
            others = [*compress(attributes.items, map(gt, lasts, matters))]
            matters = [*map(and_, matters, lasts)]
        distinct = dict(zip(map(id, others), others, strict=True)).values()
        numbers += _found(map(_numbers_of_attribute, distinct))
        kind += compress(chain.from_iterable(attributes.names), matters)
        kind += compress(attributes.items, matters)
        kind += map(id, model.modules)
        kind += map(len, chain.from_iterable(map(forward_hook_tables, model.modules)))
        if (found := tuple(kind)) != self._last:  # the same object is quick to hash and to compare
            self._last = _Hashed(found)
        return Signature(self._last, tuple(numbers), tuple(sizes))

    def ignore_counters(self, counters: Iterable[tuple[int, str]]) -> None:
        self._counters.update(counters)


def _numbers_in(item: Any, depth: int = _DEEPEST) -> Hashable:
    """Returns the numbers in a nest of short containers, and the shapes of its arrays."""
    if isinstance(item, Real):
        return float(item)
    if isinstance(item, np.ndarray):
        return item.shape if item.size > _LONGEST or item.dtype.hasobject else item.tobytes()
    if not (depth and isinstance(item, tuple | list | dict)):
        return None
    items = item.values() if isinstance(item, dict) else item
    if type(item) is tuple and _NUMBERS.issuperset(map(type, item)):
        return item
    if len(items) > _LONGEST:
        return ()
    return _found(_numbers_in(it, depth - 1) for it in items)


def _found(numbers: Iterable[Hashable]) -> tuple[Hashable, ...]:
    return tuple([it for it in numbers if it is not None and it != ()])


def _numbers_of_attribute(item: Any) -> Hashable:
    """Does the same for an attribute, which may also be an object that holds settings."""
    if type(item) in _NUMBERS or (type(item) is tuple and _NUMBERS.issuperset(map(type, item))):
        return item  # type: ignore[no-any-return]
    if isinstance(item, Tensor | nn.Module) or callable(item):
        return None
    if isinstance(item, tuple | list | dict | np.ndarray | Real):
        return _numbers_in(item)
    fields = getattr(item, "__dict__", {}).values()
    return tuple(
        [it if type(it) in _NUMBERS else _numbers_in(it) for it in fields if type(it) in _SETTINGS]
    )


class _Hashed(tuple[Any, ...]):
    """A long tuple that is hashed only once."""

    def __hash__(self) -> int:
        if "hash" not in vars(self):
            self.hash = super().__hash__()
        return self.hash

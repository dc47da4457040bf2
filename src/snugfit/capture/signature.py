"""Tells, without running it, whether a call is like an earlier one."""

from collections.abc import Callable, Hashable, Iterable
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modules import forward_hook_tables
from snugfit.capture.model_state import SWITCHES, ModelState
from snugfit.capture.tensors import tensors_in

# What is noted of each weight.
_FACTS: list[Callable[[Any], Any]] = [id, type, methodcaller("numel")]
_FACTS += map(attrgetter, ("dtype", "requires_grad"))


class Signature(NamedTuple):
    kind: Hashable  # all that decides what is run, except for these two:
    numbers: tuple[int, ...]  # the arguments that are whole numbers
    sizes: tuple[int, ...]  # of the tensors among the arguments


class CallGuards:
    def __init__(self) -> None:
        self._counters: set[tuple[int, str]] = set()  # attributes that a call itself changes
        self._last = _Hashed()

    def sign(
        self, root: nn.Module, model: ModelState, args: Any, kwargs: Any, device: str
    ) -> Signature:
        sizes: list[int] = []
        numbers: list[int] = []
        kind: list[Any] = [id(root), torch.is_grad_enabled(), torch.get_default_dtype(), *kwargs]
        kind.append(torch.is_inference_mode_enabled())
        kind.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
        with no_torch_function():
            for argument in (*args, *kwargs.values()):
                numbers += [argument] if type(argument) is int else []
                is_switch = type(argument) in SWITCHES and type(argument) is not int
                kind.append(argument if is_switch else type(argument))
                for tensor in tensors_in(argument):
                    kind += (tensor.dtype, tensor.dim(), tensor.requires_grad)
                    sizes += (tensor.numel(),) if tensor.is_nested else tensor.shape
            for fact in _FACTS:
                kind += map(fact, model.parameters)
            kind += [weight.grad is None for weight in model.parameters if weight.requires_grad]
        attributes, matters = model.attributes, model.is_switch
        if self._counters:
            places = zip(matters, attributes.places(), strict=True)
            matters = [is_switch and place not in self._counters for is_switch, place in places]
        kind += compress(chain.from_iterable(attributes.names), matters)
        kind += compress(attributes.items, matters)
        kind += map(id, model.modules)
        kind += map(len, chain.from_iterable(map(forward_hook_tables, model.modules)))
        if (found := tuple(kind)) != self._last:  # the same object is quick to hash and to compare
            self._last = _Hashed(found)
        return Signature(self._last, tuple(numbers), tuple(sizes))

    def ignore_counters(self, counters: Iterable[tuple[int, str]]) -> None:
        self._counters.update(counters)


class _Hashed(tuple[Any, ...]):
    """A long tuple that is hashed only once."""

    def __hash__(self) -> int:
        if "hash" not in vars(self):
            self.hash = super().__hash__()
        return self.hash

"""Collects what a model's modules hold as a call begins, in one walk, since each step pays."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn

from snugfit._torch.modules import buffer_table, child_table, parameter_table

_is_of_torch = (frozenset(vars(nn.Module())) - {"training"}).__contains__
_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, list))
SWITCHES = frozenset((bool, int, str, type(None)))  # values that may choose what a model runs


class ModelState:
    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots, self.modules = roots, modules_of(roots)
        self.parameters, self.buffers = weights_of(self.modules)
        self.other_tensors: list[Tensor] = []
        self.containers: list[Any] = []  # a model may keep a tensor in a cache of its own
        self.switches: list[Any] = []  # each after its name; every module has `training`
        self.numbers: list[tuple[int, str, int]] = []  # each with its module's `id` and its name
        for module in self.modules:
            for name in filterfalse(_is_of_torch, attributes := vars(module)):
                if (kind := type(item := attributes[name])) is int:
                    self.numbers.append((id(module), name, item))
                elif kind in SWITCHES:
                    self.switches += name, item
                elif kind in _CONTAINERS:
                    self.containers.append(item)
                elif issubclass(kind, Tensor):
                    self.other_tensors.append(item)


def modules_of(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns each module once, several times faster than `Module.modules`."""
    modules, seen = list(roots), {*map(id, roots), id(None)}
    for module in modules:
        for child in children.values() if (children := child_table(module)) else ():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def weights_of(modules: list[nn.Module]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the modules' own parameters and their buffers, each once."""
    return _tensors(map(parameter_table, modules)), _tensors(map(buffer_table, modules))


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [it for weight in parameters if weight.is_leaf and (it := weight.grad) is not None]


def _tensors(tables: Iterable[Any]) -> list[Tensor]:
    found = {id(it): it for table in tables if table for it in table.values() if it is not None}
    return list(found.values())

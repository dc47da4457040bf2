"""Collects what a model's modules hold as a call begins, in one walk, since each step pays."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from itertools import compress, filterfalse
from typing import Any

from torch import Tensor, nn

from snugfit._torch.modules import buffer_table, child_table, parameter_table
from snugfit.capture.gathered import as_sharded

_OF_TORCH = frozenset(vars(nn.Module())) - {"training"}
_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, list))
SWITCHES = frozenset((bool, int, str, type(None)))  # values that may choose what a model runs


class Snapshot:
    """The entries of one table of each module, in a flat list: a copy of each costs far more."""

    def __init__(
        self, modules: list[nn.Module], table_of: Callable[[nn.Module], dict[str, Any]]
    ) -> None:
        self._modules, self._tables = modules, [*map(table_of, modules)]
        self.names = [_own_names(*table.keys()) if table else () for table in self._tables]
        self.items = [table[name] for table, names in self._pairs() for name in names]

    def _pairs(self) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
        return zip(self._tables, self.names, strict=True)

    def places(self) -> Iterator[tuple[int, str]]:
        """Yields the `id` of each item's module, and the item's name."""
        pairs = zip(map(id, self._modules), self.names, strict=True)
        return ((module, name) for module, names in pairs for name in names)

    def current_items(self) -> list[Any]:
        return [table.get(name) for table, names in self._pairs() for name in names]

    def tensors(self) -> list[Tensor]:
        return list({id(it): it for it in self.items if it is not None}.values())

    def restore(self) -> None:
        items = iter(self.items)
        for table, names in self._pairs():
            for name in {*table.keys()} - {*names, *_OF_TORCH}:
                del table[name]
            for name in names:
                table[name] = next(items)


class ModelState:
    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots, self.modules = roots, modules_of(roots)
        tables = vars, parameter_table, buffer_table
        self.snapshots = [Snapshot(self.modules, table) for table in tables]
        self.attributes = self.snapshots[0]
        self.parameters = as_sharded(self.snapshots[1].tensors())
        self.buffers = self.snapshots[2].tensors()
        kinds = [*map(type, self.attributes.items)]

        def of(wanted: Container[type]) -> list[Any]:
            return [*compress(self.attributes.items, map(wanted.__contains__, kinds))]

        self.is_switch = [*map(SWITCHES.__contains__, kinds)]  # for each attribute
        self.containers = of(_CONTAINERS)  # a model may keep a tensor in a cache of its own
        tensor_kinds = {kind for kind in {*kinds} if issubclass(kind, Tensor)}
        self.other_tensors: list[Tensor] = of(tensor_kinds) if tensor_kinds else []


@lru_cache(1024)
def _own_names(*names: str) -> tuple[str, ...]:
    return tuple(filterfalse(_OF_TORCH.__contains__, names))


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
    parameters = as_sharded(Snapshot(modules, parameter_table).tensors())
    return parameters, Snapshot(modules, buffer_table).tensors()


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [it for weight in parameters if weight.is_leaf and (it := weight.grad) is not None]

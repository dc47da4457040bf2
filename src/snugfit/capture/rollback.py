"""The Python state that a failed call may leave pointing at tensors that were never computed."""

from typing import Any

import torch

from snugfit._torch.modules import buffer_table, parameter_table
from snugfit._torch.tensors import storage_key
from snugfit.backends import backend_for
from snugfit.capture import randomness
from snugfit.capture.model_state import ModelState
from snugfit.capture.tensors import is_ordinary, is_plain

_EMPTY: dict[str, Any] = {}


class Rollback:
    def __init__(self, model: ModelState, device: torch.device) -> None:
        self._model, modules = model, model.modules
        self._live = [*map(vars, modules)]
        self._tables = [*map(dict.copy, self._live)]
        self._live += (tables := [*map(buffer_table, modules), *map(parameter_table, modules)])
        self._tables += [_copied(table) if table else _EMPTY for table in tables]
        self._caches = [(cache, cache.copy()) for cache in model.containers]
        self.note_data()
        generators = (backend_for(it).generator() for it in {torch.device("cpu"), device})
        self._random_states = [(it, randomness.get_state(it)) for it in generators]

    def note_data(self) -> None:
        """Notes the weights' data. Call it again after paging, or it keeps them in memory."""
        owned = *self._model.parameters, *self._model.buffers
        self._data = [
            (tensor, tensor.data) for tensor in owned if is_plain(tensor) or _has_data(tensor)
        ]

    def counters(self) -> list[tuple[int, str]]:
        """Returns the integer attributes that have changed, each with the `id` of its module."""
        now = dict(zip(map(id, self._model.modules), self._live, strict=False))
        return [
            (module, name)
            for module, name, before in self._model.numbers
            if (after := now[module].get(name)) is not before
            and type(after) is int
            and after != before
        ]

    def restore(self) -> None:
        for table, before in zip(self._live, self._tables, strict=True):
            for name in set(table.keys()) - before.keys():
                del table[name]
            for name, item in before.items():
                table[name] = item
        for cache, earlier in self._caches:
            cache.clear()
            cache.extend(earlier) if isinstance(cache, list) else cache.update(earlier)
        for tensor, data in self._data:
            if storage_key(tensor) != storage_key(data):
                tensor.data = data
        for generator, state in self._random_states:
            randomness.set_state(generator, state)
        torch.clear_autocast_cache()


def _copied(table: Any) -> dict[str, Any]:
    return table.copy() if type(table) is dict else dict(table.items())


def _has_data(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_ordinary(tensor)

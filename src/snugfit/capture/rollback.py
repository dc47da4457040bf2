"""The Python state that a failed call may leave pointing at tensors that were never computed."""

from operator import is_

import torch

from snugfit._torch.tensors import storage_key
from snugfit.backends import backend_for
from snugfit.capture import randomness
from snugfit.capture.model_state import ModelState
from snugfit.capture.tensors import is_ordinary, is_plain


class Rollback:
    def __init__(self, model: ModelState, device: torch.device) -> None:
        self._model = model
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
        """Returns the attributes that the call has counted up or added to, each with the `id` of
        its module."""
        attributes = self._model.attributes
        grown = {id(cache) for cache, earlier in self._caches if len(cache) != len(earlier)}
        if all(map(is_, now := attributes.current_items(), attributes.items)) and not grown:
            return []
        entries = zip(attributes.places(), attributes.items, now, strict=True)
        return [
            place
            for place, a, b in entries
            if id(a) in grown or (type(a) is type(b) in (int, float) and a != b)
        ]

    def restore(self) -> None:
        for snapshot in self._model.snapshots:
            snapshot.restore()
        for cache, earlier in self._caches:
            cache.clear()
            cache.extend(earlier) if isinstance(cache, list) else cache.update(earlier)
        for tensor, data in self._data:
            if storage_key(tensor) != storage_key(data):
                tensor.data = data
        for generator, state in self._random_states:
            randomness.set_state(generator, state)
        torch.clear_autocast_cache()


def _has_data(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_ordinary(tensor)

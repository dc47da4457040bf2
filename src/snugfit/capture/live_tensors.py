"""Counts the real tensors that a scope's code has made, for as long as the program keeps them."""

import weakref
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import key_of
from snugfit.capture.sites import calling_line
from snugfit.capture.tensors import has_data, storages_in
from snugfit.units import KiB

NEGLIGIBLE = 2 * KiB  # about what it takes to keep track of a storage


class Entry(NamedTuple):
    storage: "weakref.ref[UntypedStorage]"
    nbytes: int
    source: str  # the line that made it


class LiveTensors:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.entries: dict[int, Entry] = {}  # by storage
        self.nbytes = 0

    def __contains__(self, key: int) -> bool:
        return key in self.entries

    def add(self, tensors: Iterable[Tensor], operands: Iterable[Tensor] = ()) -> None:
        """Counts the storages of `tensors`, except those that they share with `operands`."""
        with no_torch_function():
            made = [it for it in self._storages(tensors) if key_of(it) not in self.entries]
            known = {*map(key_of, self._storages(operands))} if made else set()
        for storage in made:
            if (key := key_of(storage)) not in known and has_data(storage):
                known.add(key)
                ref = weakref.ref(storage, self._forgetting(key))
                self.entries[key] = Entry(ref, storage.nbytes(), calling_line())
                self.nbytes += storage.nbytes()

    def _storages(self, tensors: Iterable[Tensor]) -> list[UntypedStorage]:
        here = (it for it in tensors if not torch.nn.parameter.is_lazy(it))
        found = (storage for it in here if it.device == self._device for storage in storages_in(it))
        return [storage for storage in found if storage.nbytes() > NEGLIGIBLE]

    def _forgetting(self, key: int) -> Any:
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if live := owner():
                live.forget([key])

        return forget

    def forget(self, keys: Iterable[int]) -> None:
        for key in list(keys):
            if entry := self.entries.pop(key, None):
                self.nbytes -= entry.nbytes

    def bytes_besides(self, *tables: Set[int]) -> int:
        """Returns the bytes of those whose keys are in none of these tables."""
        if not self.entries:
            return 0
        shared = set[int]().union(*(self.entries.keys() & table for table in tables))
        found = filter(None, map(self.entries.get, shared))
        return self.nbytes - sum(entry.nbytes for entry in found)

"""Keeps track of memory that the user reaches without torch: through an array or an address."""

import ctypes
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from snugfit._torch.tensors import key_of, storage_of
from snugfit.garbage_collector import all_objects, local_variables

_CONTAINERS = dict, tuple  # the collector stops tracking these when they hold nothing that it does
_DEEPEST_SEARCH = 4


class Registry:
    """A set of storages, each of which is a member for as long as one of its holders lives."""

    def __init__(self) -> None:
        self._holders: dict[int, dict[int, tuple[weakref.ref[Any], StorageWeakRef]]] = {}

    def add(self, storage: UntypedStorage, holder: object) -> None:
        key, number = key_of(storage), id(holder)

        def forget(_: object) -> None:
            holders = self._holders.get(key, {})
            holders.pop(number, None)
            if not holders:
                self._holders.pop(key, None)

        # The weak reference to the storage keeps its key from being used again.
        entry = weakref.ref(holder, forget), StorageWeakRef(storage)
        self._holders.setdefault(key, {})[number] = entry

    def remove(self, key: int) -> None:
        self._holders.pop(key, None)

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._holders))

    def __contains__(self, key: int) -> bool:
        return key in self._holders


addressed = Registry()  # the number that `data_ptr()` returned is still held
unpaged = Registry()  # left out of paging and of the budget, since the user's alias keeps it alive


class _Token:
    """Stands for an integer, to which there can be no weak reference."""


class KeptStorages:
    """Storages that user code was given, which stay out of paging while it holds their objects.

    torch keeps such an object alive along with its tensor, so only its count of references tells.
    """

    def __init__(self) -> None:
        self._given: dict[int, tuple[StorageWeakRef, _Token]] = {}

    def add(self, storage: UntypedStorage) -> None:
        self._given[key_of(storage)] = StorageWeakRef(storage), _Token()

    def review(self, tensors: Iterable[Tensor], own: Callable[[], Counter[int]]) -> None:
        """Unpages the storages that user code still holds. `own` counts snugfit's references."""
        if not self._given:
            return
        given, self._given, ours = self._given, {}, own()
        usual = _references(torch.empty(0, device="cpu"))
        for tensor in tensors:
            key = key_of(storage_of(tensor))
            if key in given and _references(tensor) > usual + ours[key]:
                self._given[key] = given[key]
                unpaged.add(storage_of(tensor), given[key][1])


def _references(tensor: Tensor) -> int:
    return sys.getrefcount(storage_of(tensor))


class Address(int):
    """The result of `data_ptr()`. The memory stays where it is while this lives."""

    _token: _Token

    def __new__(cls, address: int, storage: UntypedStorage | None = None) -> "Address":
        self = super().__new__(cls, address)
        self._token = _Token()
        if storage is not None:
            addressed.add(storage, self._token)
        return self

    def __add__(self, offset: int) -> int:
        if not isinstance(offset, int):
            return NotImplemented
        moved = Address(int(self) + int(offset))
        moved._token = self._token
        return moved

    __radd__ = __add__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Reachable(NamedTuple):
    """The arrays and tensors that the program's objects and variables refer to."""

    arrays: list[np.ndarray[Any, Any]]
    tensors: set[int]  # by `id`

    def arrays_on(self, storage: UntypedStorage) -> Iterator[np.ndarray[Any, Any]]:
        """Yields the arrays on a storage, except read-only memory maps, which cannot change."""
        memory = np.asarray((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr()))
        for array in self.arrays:
            is_constant = isinstance(array, np.memmap) and array.mode == "r"
            if not is_constant and np.may_share_memory(array.view(np.ndarray), memory):
                yield array


def reachable() -> Reachable:
    """Finds all arrays and tensors by a slow scan of referents, since `gc` lists no arrays."""
    found = Reachable([], set())
    variables = local_variables()
    items: Iterable[Any] = gc.get_referents(*all_objects(*variables)) + variables
    for _ in range(_DEEPEST_SEARCH):
        untracked = []
        for item in items:
            kind = type(item)
            if kind in _CONTAINERS:
                if not gc.is_tracked(item):
                    untracked.append(item)
            elif issubclass(kind, np.ndarray):
                found.arrays.append(item)
            elif issubclass(kind, Tensor):
                found.tensors.add(id(item))
        items = gc.get_referents(*untracked)
    return found


class ArraySearch:
    """Remembers which storages an array was found on, since `reachable` is slow."""

    class _Finding(NamedTuple):
        storage: StorageWeakRef  # keeps its key from being used again
        users: int
        is_resizable: bool  # `numpy()` ends that
        has_array: bool

    def __init__(self) -> None:
        self._findings: dict[int, ArraySearch._Finding] = {}

    def has_array(
        self, storage: UntypedStorage, users: int, search: Callable[[], Reachable]
    ) -> bool:
        """Returns whether an array shares a storage. Searches anew if an export added `users`."""
        key, is_resizable = key_of(storage), storage.resizable()
        known = self._findings.get(key)
        if not known:
            self._findings = {k: it for k, it in self._findings.items() if not it.storage.expired()}
        if not known or users > known.users or is_resizable != known.is_resizable:
            found = any(True for _ in search().arrays_on(storage))
            known = self._Finding(StorageWeakRef(storage), users, is_resizable, found)
            self._findings[key] = known
        return known.has_array

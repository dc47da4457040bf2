"""Stands between autograd and what an eager call saves, so that a later plan can take that over."""

import weakref
from collections import defaultdict

from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.tensors import storage_key, storage_of, storage_users, version_of
from snugfit.capture.saving import Saver
from snugfit.capture.tensors import Layout, is_ordinary
from snugfit.capture.values import Saved, Value, changed_after_saving
from snugfit.graph import Kind
from snugfit.units import KiB

_LEAST = 16 * KiB  # that is worth evicting


class _Packed:
    __slots__ = ("__weakref__", "content", "version")

    content: Tensor | Saved
    version: int


class EagerSaves:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._packed: list[weakref.ref[_Packed]] = []

    def pack(self, tensor: Tensor) -> _Packed:
        packed = _Packed()
        packed.content, packed.version = tensor.detach(), version_of(tensor)
        self._packed.append(weakref.ref(packed))
        return packed

    def unpack(self, packed: _Packed) -> Tensor:
        if isinstance(content := packed.content, Saved):
            return self._saver.unpack(content)
        if (version := version_of(content)) != packed.version:
            raise changed_after_saving(version, packed.version)
        return content

    def put_on_tape(self) -> int:
        """Makes activations of the storages that only autograd refers to. Returns their bytes.

        They have no recipe, so plans can offload them, and cannot recompute them.
        """
        groups = defaultdict[int, list[tuple[_Packed, Tensor]]](list)
        with settings.bare():
            for packed in filter(None, (ref() for ref in self._packed)):
                if isinstance(tensor := packed.content, Tensor) and is_ordinary(tensor):
                    groups[storage_key(tensor)].append((packed, tensor))
            return sum(self._put(key, group) for key, group in groups.items())

    def _put(self, key: int, group: list[tuple[_Packed, Tensor]]) -> int:
        tape, storage = self._saver.tape, storage_of(group[0][1])
        is_ours = storage_users(key) == len(group) + 1 and storage.resizable()
        is_unchanged = all(version_of(tensor) == packed.version for packed, tensor in group)
        is_worth_it = storage.device == tape.device and storage.nbytes() >= _LEAST
        if not (is_ours and is_unchanged and is_worth_it) or key in tape.slots:
            return 0
        value = Value(storage.nbytes(), Kind.ACTIVATION, Layout.of(group[0][1]))
        value.storage, placeholder = storage, tape.placeholder(value)
        tape.forget_changes(tape.slot_of(placeholder))
        tape.live.forget([key])
        for packed, tensor in group:
            packed.content = self._saver.pack(Layout.of(tensor).within(placeholder))
        return value.nbytes

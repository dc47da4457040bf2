"""Stands between autograd and what an eager call saves, so that a later call can evict that."""

import weakref
from collections import defaultdict

from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import storage_key, storage_of, storage_users, version_of
from snugfit.capture.tensors import Layout, is_ordinary, version_counter_of
from snugfit.capture.values import Value, changed_after_saving
from snugfit.engine.driver import Driver
from snugfit.graph import Kind
from snugfit.units import KiB

_LEAST = 16 * KiB  # that is worth evicting


class _Offloaded:
    """One storage in a slower tier."""

    def __init__(self, driver: Driver, value: Value) -> None:
        self.value, self.page_store = value, driver.page_store
        driver.tape.count_stored(value.copy.tier, value.nbytes)
        weakref.finalize(self, driver.tape.count_stored, value.copy.tier, -value.nbytes)


class _Packed:
    __slots__ = ("__weakref__", "layout", "offloaded", "tensor", "version")

    tensor: Tensor  # once it is offloaded, only its version counter
    version: int
    layout: Layout
    offloaded: _Offloaded | None


class EagerSaves:
    def __init__(self) -> None:
        self._packed: list[weakref.ref[_Packed]] = []

    def pack(self, tensor: Tensor) -> _Packed:
        packed = _Packed()
        packed.tensor, packed.version, packed.offloaded = tensor.detach(), version_of(tensor), None
        self._packed.append(weakref.ref(packed))
        return packed

    @staticmethod
    def unpack(packed: _Packed) -> Tensor:
        if (version := version_of(packed.tensor)) != packed.version:
            raise changed_after_saving(version, packed.version)
        if not (offloaded := packed.offloaded):
            return packed.tensor
        with settings.bare():
            return packed.layout.on(offloaded.page_store.read(offloaded.value))

    def evict(self, driver: Driver) -> int:
        """Offloads the storages that only autograd refers to. Returns their bytes."""
        groups, freed = defaultdict[int, list[_Packed]](list), 0
        with no_torch_function():
            for packed in filter(None, (ref() for ref in self._packed)):
                if not packed.offloaded and is_ordinary(packed.tensor):
                    groups[storage_key(packed.tensor)].append(packed)
            for key, group in groups.items():
                storage, layout = storage_of(group[0].tensor), Layout.of(group[0].tensor)
                is_ours = storage_users(key) == len(group) + 1 and storage.resizable()
                if not is_ours or storage.device != driver.tape.device or storage.nbytes() < _LEAST:
                    continue
                value = Value(storage.nbytes(), Kind.ACTIVATION, layout)
                value.storage = storage
                if not driver.page_store.evict(pages=[value]):
                    break
                offloaded, freed = _Offloaded(driver, value), freed + value.nbytes
                for packed in group:
                    packed.layout, packed.offloaded = Layout.of(packed.tensor), offloaded
                    packed.tensor = version_counter_of(packed.tensor)  # type: ignore[assignment]
        return freed

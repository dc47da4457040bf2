"""Tells which memory the user's Python may read or write with no op, while a call is recorded."""

from functools import cache
from typing import Any

from torch import Tensor

from snugfit._torch.tensors import (
    base_of,
    key_of,
    storage_key,
    storage_of,
    storage_users,
    tensor_users,
)
from snugfit.capture import aliases
from snugfit.capture.operators import Operator, leaves
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout, has_data, is_ordinary
from snugfit.capture.values import Ref, Slot
from snugfit.graph import Kind


class Exposure:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._made: set[int] = set()  # real storages that the call made: no earlier array has them
        self._search = cache(aliases.reachable)

    def forget_arrays(self) -> None:
        self._search.cache_clear()

    def note_made(self, result: Any, operands: list[Any]) -> Any:
        """Notes the new storages in the result of an op that has really run, and returns it."""
        if made := _storages_in(result):
            self._made |= made - _storages_in(operands)
        return result

    def is_made(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._made

    def is_exposed(self, slot: Slot) -> bool:
        """Returns whether Python has taken the address of an external's memory."""
        key = slot.value.key
        return key in self._tape.exposed or key in aliases.addressed

    def is_shared(self, slot: Slot) -> bool:
        """Returns whether an array or an address may lead to an external's memory."""
        is_aliased = slot.value.key in self._tape.aliased or not slot.storage.resizable()
        return is_aliased or self.is_exposed(slot)

    def is_read_through_array(self, target: Tensor, slot: Slot, operator: Operator) -> bool:
        """Returns whether an array may show what an op writes to an external."""
        if self.is_shared(slot):
            # Weights from a file look shared too, and each batch norm would break the plan up.
            return "batch_norm" not in operator.name or self._has_array(target)
        is_unknown = self._is_unknown(slot) and slot.value.key not in self._made
        return is_unknown and self._has_array(target)

    def to_guard(self, operands: list[Tensor]) -> list[tuple[Ref, bool]]:
        """Returns the operands that Python may write to, each with whether that is likely."""
        found = []
        for tensor in operands:
            slot = self._tape.slot_of(tensor)
            value = slot.value
            if value.external and (
                (self._is_unknown(slot) and tensor.is_cpu) or self.is_shared(slot)
            ):
                is_evident = value.key in self._tape.aliased or self.is_exposed(slot)
                may_change = is_evident or value.kind is not Kind.WEIGHT
                found.append((Ref(value, Layout.of(tensor)), may_change))
        return found

    def _is_unknown(self, slot: Slot) -> bool:
        return slot.value.kind is Kind.INPUT and slot.value.key not in self._tape.held

    def _has_array(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        if not (tensor.is_cpu and has_data(storage)):
            return False
        owner: Any = tensor if base_of(tensor) is None else base_of(tensor)
        users = storage_users(key_of(storage)) + tensor_users(owner)
        return self._tape.arrays.has_array(storage, users, self._search)


def _storages_in(nest: Any) -> set[int]:
    tensors = (item for item in leaves(nest) if isinstance(item, Tensor))
    return set(map(storage_key, filter(is_ordinary, tensors)))

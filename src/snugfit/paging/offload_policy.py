"""Decides whether a model has to be paged, whether it can be, and how much disk that takes."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit._torch.patches import temporarily
from snugfit._torch.tensors import storage_of
from snugfit.capture import gathered, paged
from snugfit.capture.quantised import parts_of
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import bytes_by_storage, has_data
from snugfit.engine.footprint import Footprint
from snugfit.engine.planning import HEAVY, Planning
from snugfit.errors import BudgetError
from snugfit.runtime.disk import Disk
from snugfit.runtime.extents import whole_blocks
from snugfit.runtime.files import FILES
from snugfit.runtime.machine import Machine
from snugfit.units import KiB, MiB, format_bytes

SMALLEST_PAGE = 16 * KiB  # a smaller tensor stays in memory
_LEAST_GAIN = MiB
_LEAST_GAIN_FOR_MIN = 16 * MiB
_LIGHT = 1 / 2  # with less, a model that was loaded paged is brought into memory
_IN_TRANSIT = 3  # a tiled update holds the old and the new of this many tensors


def is_large(tensor: Tensor) -> bool:
    """Returns whether a tensor is large enough to page, and of a kind that can be paged."""
    is_plain = not torch.nn.parameter.is_lazy(tensor) and paged.can_be_paged(tensor)
    return is_plain and storage_of(tensor).nbytes() > SMALLEST_PAGE


class Sizes(NamedTuple):
    """The bytes of the weights, with the gradients and state that they have or will get."""

    total: int
    pageable: int
    to_store: int  # of those, what is not in a file and to stay there
    largest: int


class OffloadPolicy:
    def __init__(
        self,
        footprint: Footprint,
        tape: Tape,
        machine: Machine,
        planning: Planning,
        disk_budget: int | None = None,
        is_dry: bool = False,
    ) -> None:
        """If it `is_dry`, the step is only planned: its tensors' bytes and aliases are ignored."""
        self._footprint, self._tape, self._machine = footprint, tape, machine
        self._planning, self._disk_budget, self.is_dry = planning, disk_budget, is_dry
        self.is_moving = False  # weights on another device are on their way to this one

    def moving(self, is_moving: bool) -> AbstractContextManager[None]:
        return temporarily(self, "is_moving", is_moving)

    def is_pageable(self, tensor: Tensor) -> bool:
        if not is_large(tensor) or gathered.is_substitute(tensor):
            return False
        storage = storage_of(tensor)
        # A page would no longer be shared with other processes.
        is_shared = tensor.is_cpu and has_data(storage) and storage.is_shared()
        return (self.is_moving or storage.device == self._tape.device) and not is_shared

    def sizes(self, trains: bool) -> Sizes:
        total = pageable = to_store = largest = 0
        device, seen = self._tape.device, set[int]()
        for weight, gradients, states in self._footprint.multiples(trains):
            has_page = has_bytes = False
            for part in parts_of([weight]):
                is_page = self.is_pageable(part) or paged.owner_of(part)
                found = bytes_by_storage([part], part.device if is_page else device)
                own = sum(nbytes for key, nbytes in found.items() if key not in seen)
                seen.update(found)
                total, has_bytes = total + own, has_bytes or any(found.values())
                if is_page:
                    pageable, has_page = pageable + own, True
                    to_store += whole_blocks(own) * (states is not None or not is_in_a_file(part))
                    largest = max(largest, own * bool(gradients))
            if has_page or has_bytes:
                more = gradients * weight.numel() * weight.itemsize + (states or 0)
                total += more
                pageable += more * has_page
                to_store += whole_blocks(more) * has_page
        return Sizes(total, pageable, to_store, largest)

    def must_page(self, trains: bool) -> bool:
        sizes, planning = self.sizes(trains), self._planning
        if planning.limit is None:
            return sizes.pageable >= _LEAST_GAIN_FOR_MIN and self._can_page(sizes)
        if sizes.total > planning.capacity and (name := self._footprint.optimizer_of_all):
            needed = planning.budget_for(sizes.total)
            raise BudgetError(
                f"{name} works on all parameters at once, so they cannot be paged, and with their "
                f"gradients and state they need at least {format_bytes(needed)}. Raise the budget "
                f"from {format_bytes(planning.budget)}, or use an optimizer such as AdamW.",
                needed,
                lower_bound=True,
            )
        return sizes.total > planning.capacity and self._can_page(sizes)

    def may_help(self, only_if_heavy: bool) -> bool:
        sizes = self.sizes(trains=bool(self._tape.derivatives()))
        is_heavy = sizes.pageable > HEAVY * self._planning.capacity
        return bool(self._planning.limit) and self._can_page(sizes) and is_heavy >= only_if_heavy

    def has_plenty(self, trains: bool) -> bool:
        share = 1 if self._footprint.optimizer_of_all else _LIGHT
        return self.sizes(trains).total <= share * self._planning.capacity

    def _can_page(self, sizes: Sizes) -> bool:
        if sizes.pageable < _LEAST_GAIN or self._footprint.optimizer_of_all:
            return False
        return self._shortage(sizes) <= 0

    def _shortage(self, sizes: Sizes) -> int:
        """Returns the bytes that the user's tier limits lack. A full disk is a separate error."""
        if "disk" in self._machine.backings and self._disk_budget is None and not self.is_dry:
            return 0
        room = sum(tier.capacity for tier in self._machine.describe(0).tiers)
        return sizes.to_store - room

    def secure_disk(self, trains: bool) -> None:
        if isinstance(disk := self._machine.backings.get("disk"), Disk):
            sizes, tiers = self.sizes(trains), self._machine.describe(0).tiers
            elsewhere = sum(tier.capacity for tier in tiers if tier.name != "disk")
            disk.secure(sizes.to_store + _IN_TRANSIT * sizes.largest - elsewhere)

    def obstacles(self, trains: bool) -> str:
        """Explains, for a `BudgetError`, why weights that take much of the budget are not paged."""
        sizes, found = self.sizes(trains), []
        if sizes.total < _LIGHT * self._planning.capacity:
            return ""
        kinds: Counter[str] = Counter()
        for weight in parts_of(weight for weight, *_ in self._footprint.multiples(trains)):
            if not (torch.nn.parameter.is_lazy(weight) or paged.can_be_paged(weight)):
                name = f"{type(weight).__module__.partition('.')[0]}'s {type(weight).__name__}"
                kinds[name] += sum(bytes_by_storage([weight], self._tape.device).values())
        found += [
            f"{format_bytes(n)} of weights are {k}, which cannot be paged."
            for k, n in kinds.items()
        ]
        if optimizer := self._footprint.optimizer_of_all:
            found.append(f"{optimizer} works on all parameters at once, so they cannot be paged.")
        elif sizes.pageable >= _LEAST_GAIN and self._shortage(sizes) > 0:
            found.append(
                f'With "offload" in methods and a disk_budget of {format_bytes(sizes.to_store)} or '
                "more, weights, gradients and optimizer state could be paged."
            )
        return "".join(f"\n{line}" for line in found)


def is_in_a_file(weight: Tensor) -> bool:
    owners = ((part, paged.owner_of(part)) for part in parts_of([weight]))
    return any(owner and owner.tier_of(part) == FILES for part, owner in owners)

"""Holds a budget in reserved bytes with snugfit's own allocator, which maps small pages."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar

import torch
from torch import UntypedStorage

from snugfit.backends.allocator import Addresses, ExactAllocator
from snugfit.backends.cuda import cublas, ipc
from snugfit.backends.cuda.arena import NO_LIMIT, Arena
from snugfit.units import MiB

_FEW_PAGES = 8 * MiB


class ArenaAllocator(ExactAllocator):
    """One fitted model's use of its card's arena.

    Addresses from before `fit` stay in torch's allocator. Memory there or in the arena that the
    budget does not cover, such as another model's, raises the cap by its own size.
    """

    can_refuse = True
    least_margin = 32 * MiB  # for pages that are partly used

    _users: ClassVar[dict[Arena, "weakref.WeakSet[ArenaAllocator]"]] = defaultdict(weakref.WeakSet)

    def __init__(self, device: torch.device, arena: Arena) -> None:
        super().__init__()
        self._device, self._arena = device, arena
        self._libraries = cublas.workspace_bytes()
        self._state_of_torch: tuple[int, int] | None = None
        self._holes = 0  # in torch's segments that hold resident tensors
        self._elsewhere = 0  # of the budget, outside the arena; less what is foreign inside it
        self._budget = self._expected = self._occupied = self._holes_that_stay = 0
        self._cap, self._refusals = NO_LIMIT, 0
        self._refusals_before: int | None = None  # of all models, when this interval began
        self._enable()

    def _enable(self) -> None:
        """Enables the arena. It stays on between steps, so the loss and optimizer reuse it."""
        arena = self._arena
        if not self._users[arena]:
            ipc.watch(
                self._device, lambda memory: arena.contains(memory.data_ptr()), arena.bypassed
            )
        self._users[arena].add(self)
        arena.enable(True)

    def live(self) -> int:
        return int(self._arena.read().live)

    def overhead(self, resident: Addresses | None = None) -> int:
        reading = self._arena.read()
        if resident and self._state_of_torch != (reading.torch_live, reading.torch_reserved):
            self._holes = self._holes_beside(resident)
            reading = self._arena.read()
            self._state_of_torch = reading.torch_live, reading.torch_reserved
        # The margin takes small holes, which differ from one `fit` of a model to the next.
        return self._libraries + max(0, self._holes - self.least_margin // 4)

    def _holes_beside(self, resident: Addresses) -> int:
        """Returns what torch cannot give back of the segments that hold these tensors."""
        stream = torch.cuda.current_stream(self._device).cuda_stream
        # Other streams reuse what they have cached, but this one is the arena's now.
        if self._state_of_torch is None or any(
            segment["stream"] == stream and (segment["is_expandable"] or not segment["active_size"])
            for segment in self._segments()
        ):
            self._arena.empty_cache_of_torch()
        addresses = set(resident())
        return sum(
            segment["total_size"] - segment["active_size"]
            for segment in self._segments()
            if any(block["address"] in addresses for block in segment["blocks"])
        )

    def _segments(self) -> list[dict[str, Any]]:
        return [it for it in torch.cuda.memory_snapshot() if it["device"] == self._device.index]

    def open(self, budget: int, counted: int = 0, capped: bool = True) -> None:
        self._enable()
        cublas.allocate_workspace(self._device)
        reading = self._arena.read(reset_peaks=True)
        # Nothing tells cuBLAS's workspaces from the user's own tensors.
        uncounted = reading.live + reading.torch_reserved - self._holes - counted
        foreign = max(0, uncounted - self._libraries)
        self._elsewhere = reading.torch_reserved - foreign
        self._budget, self._occupied = budget, reading.occupied
        self._arena.set_ceiling(self._roomy())
        # With no room at all, a budget that is too small would fail before it could be explained.
        self._cap = max(budget - self._elsewhere, reading.live + self.least_margin)
        self._cap = self._cap if capped else NO_LIMIT
        self._refusals_before = reading.refusals
        self._arena.set_cap(self._cap)

    def _roomy(self) -> int:
        """Returns how far the arena may grow just to keep blocks in one piece."""
        return max(0, self._budget - self._elsewhere - self.least_margin)

    def expect(self, peak: int, capped: bool) -> None:
        if not capped:
            self._cap = NO_LIMIT
            self._arena.set_cap()
        self._expected = max(0, peak + self.overhead() - self._elsewhere)
        self._arena.set_ceiling(self._roomy(), self._expected)

    def bypassed(self) -> AbstractContextManager[None]:
        return self._arena.bypassed()

    def is_fragmented(self, nbytes: int) -> bool:
        if self._cap == NO_LIMIT:
            return False
        reading = self._arena.read()
        holes = reading.occupied - reading.live
        self._holes_that_stay = min(self._holes_that_stay, holes)
        is_worth_it = holes > self._holes_that_stay + _FEW_PAGES
        return bool(is_worth_it and reading.occupied + nbytes + _FEW_PAGES > self._cap)

    def fragmentation_test(self) -> int:
        return self._arena.fragmentation_test()

    def compact(self, movable: Iterable[UntypedStorage]) -> None:
        """Moves each small storage to the smallest hole that holds it, leaving a larger one."""
        refusals = self.refusals()
        small = (
            memory for memory in movable if memory.nbytes() < _FEW_PAGES and memory.resizable()
        )
        for memory in sorted(small, key=UntypedStorage.data_ptr, reverse=True):
            with suppress(torch.OutOfMemoryError):  # there is no hole for this one
                memory.resize_(memory.nbytes())  # allocates anew, and copies
        reading = self._arena.read()
        self._holes_that_stay = reading.occupied - reading.live
        self._refusals -= self.refusals() - refusals  # no kernel has gone without anything

    def limit_op(self, nbytes: int | None) -> None:
        self._arena.set_cap(self._cap, NO_LIMIT if nbytes is None else self.live() + nbytes)

    def close(self) -> int:
        self._peak()
        self._cap, self._refusals, self._refusals_before = NO_LIMIT, self.refusals(), None
        self._arena.set_cap()
        # Past this, idle pages were reserved for work that the budget does not cover.
        roomy = min(self._roomy(), max(self._occupied, self._expected) * 17 // 16)
        return self._elsewhere + max(self._occupied, min(int(self._arena.read().reserved), roomy))

    def _take_peak(self) -> int:
        reading = self._arena.read(reset_peaks=True)
        self._occupied = max(self._occupied, reading.peak_occupied)
        return int(reading.peak_live)

    def refusals(self) -> int:
        if self._refusals_before is None:
            return self._refusals
        return self._refusals + int(self._arena.read().refusals) - self._refusals_before

    def refused_growth(self) -> int:
        return int(self._arena.read().refused_live) - self._op_start

    def release(self) -> None:
        if self._cap != NO_LIMIT:
            self.close()
        self._users[self._arena].discard(self)
        self._expected = 0
        if not self._users[self._arena]:
            self._arena.enable(False)
            if not self.live():
                ipc.unwatch(self._device)
        self._arena.trim()

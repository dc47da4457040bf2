"""Measures a CPU's memory, and keeps what its allocator holds idle within a budget."""

import ctypes
import weakref
from typing import ClassVar

from snugfit import system
from snugfit.backends.allocator import Allocator, ExactAllocator
from snugfit.backends.cpu.kernel_cache import KernelCache
from snugfit.units import MiB

# Of what plans leave free, this much goes to the code that oneDNN generates, not to idle pages.
_FOR_KERNELS = 8 * MiB


class ArenaAllocator(ExactAllocator):
    """Measures and limits the CPU arena of arena.cpp."""

    _users: ClassVar["weakref.WeakSet[ArenaAllocator]"] = weakref.WeakSet()

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self._arena = library
        self._uncounted = self._highest = self._budget = self._most_planned = 0
        self._kernel_cache = KernelCache()
        self._users.add(self)

    def live(self) -> int:
        return int(self._arena.arena_live())

    def open(self, budget: int, counted: int = 0, capped: bool = True) -> None:
        # It stays on between steps, so that the loss and the optimizer reuse its idle pages.
        self._users.add(self)
        self._arena.arena_take_peak()
        self._highest = self.live()
        self._uncounted = self._highest - counted
        self._budget = budget
        self._limit_idle_pages()

    def expect(self, peak: int, capped: bool) -> None:
        self._most_planned = max(self._most_planned, peak)
        self._limit_idle_pages()

    def _limit_idle_pages(self) -> None:
        spare = max(0, self._budget - (self._most_planned or self._budget))
        ceiling = self._budget - min(spare, _FOR_KERNELS)
        self._arena.arena_set_ceiling(max(1, self._uncounted + ceiling))

    def close(self) -> int:
        self._peak()
        return self._highest - self._uncounted

    def _take_peak(self) -> int:
        peak = int(self._arena.arena_take_peak())
        self._highest = max(self._highest, peak)
        return peak

    def end_step(self) -> None:
        outside = system.resident_bytes() - self._arena.arena_resident()
        self._kernel_cache.end_step(outside, self._budget)

    def release(self) -> None:
        self._kernel_cache.release()
        self._users.discard(self)
        if not self._users:
            self._arena.arena_set_ceiling(0)


class SystemAllocator(Allocator):
    """Samples the process's resident memory between ops, where the arena is unavailable."""

    sees_workspace = False

    def __init__(self) -> None:
        self._uncounted = self._peak = self._ceiling = 0

    def live(self) -> int:
        return system.resident_bytes()

    def open(self, budget: int, counted: int = 0, capped: bool = True) -> None:
        self.release()
        self._peak = self.live()
        self._uncounted = self._peak - counted
        self._ceiling = self._uncounted + budget

    def close(self) -> int:
        return max(self._peak, self.live()) - self._uncounted

    def before_op(self, nbytes: int) -> None:
        now = self.live()
        self._peak = max(self._peak, now)
        if now + nbytes > self._ceiling:
            self.release()

    def release(self) -> None:
        system.trim_heap()

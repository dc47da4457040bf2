"""Keeps oneDNN's caches from growing past a budget's margin when shapes keep changing."""

from snugfit import system
from snugfit._torch import onednn
from snugfit.units import MiB

_LEAST_GROWTH, _GROWTH_SHARE = 4 * MiB, 64  # of the budget, one part in so many
_LEAST_KERNELS = 8  # new ones; with fewer, the growth is the program's own


class KernelCache:
    def __init__(self) -> None:
        self._nbytes: int | None = None  # outside the arena, with the kernels of one step
        self._kernels: int | None = None
        self._has_lowered = False

    def end_step(self, outside_arena: int, budget: int) -> None:
        """Empties the caches if memory has grown, and they have too."""
        if self._nbytes is None:
            self._nbytes = outside_arena
        if outside_arena - self._nbytes < max(_LEAST_GROWTH, budget // _GROWTH_SHARE):
            return
        if not (caches := onednn.caches()):
            return
        if self._kernels is None:  # from here on, only new shapes add kernels
            self._kernels = caches.kernels()
        elif caches.kernels() >= min(self._kernels + _LEAST_KERNELS, caches.capacity()) > 0:
            caches.keep_few_descriptors(True)
            caches.empty()
            system.trim_heap()
            self._nbytes, self._kernels, self._has_lowered = None, None, True

    def release(self) -> None:
        if self._has_lowered and (caches := onednn.caches()):
            caches.keep_few_descriptors(False)
        self._has_lowered = False

"""An image that is made in fixed cells, so that a pixel is the same in every box that holds it."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.slides.formats.pyramid import RGB, Level, Pixels, Rect
from snugfit.units import MiB

THREADS = min(8, os.cpu_count() or 1)
_LEAST_CACHE, _MOST_CACHE = 4 * MiB, 64 * MiB
_MOST_AT_ONCE = 32 * MiB  # of the cells that threads are making
_ROWS_KEPT = 3  # the next strip starts in the cells that this one ended in


def cache_bytes(level: Level, pixel: np.dtype[Any]) -> int:
    (width, height), (across, down) = level
    across, down = min(across, width), min(down, height)
    strip = _ROWS_KEPT * max(width * down, height * across) * pixel.itemsize
    wanted = max(min(max(strip, _LEAST_CACHE), _MOST_CACHE), 2 * across * down * pixel.itemsize)
    return min(wanted, width * height * pixel.itemsize)


def cell_bytes(level: Level, pixel: np.dtype[Any]) -> int:
    (width, height), (across, down) = level
    return min(across, width) * min(down, height) * pixel.itemsize


def threads_for(level: Level, pixel: np.dtype[Any]) -> int:
    """Returns how many threads may decode a level. One tile of 40 channels can take 80 MiB."""
    return max(1, min(THREADS, _MOST_AT_ONCE // cell_bytes(level, pixel)))


@cache
def _decoders(process: int) -> ThreadPoolExecutor:
    """Returns the decoding threads of one process, since threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, "snugfit-decode")


class Cells:
    def __init__(
        self,
        level: Level,
        make: Callable[[Rect], Pixels],
        pixel: np.dtype[Any] = RGB,
        threads: int = THREADS,
    ) -> None:
        self.level, self.pixel, self._make = level, pixel, make
        self._capacity, self.threads = cache_bytes(level, pixel), threads
        self._cache: OrderedDict[Rect, Future[Pixels]] = OrderedDict()
        self._held, self._lock = 0, threading.Lock()

    def read(self, rect: Rect) -> Pixels:
        pixels = np.empty((rect.height, rect.width), self.pixel)
        for cell in self._under(rect):
            np.copyto(*self._common(pixels, rect, cell))
        return pixels

    def read_into(self, target: NDArray[Any], rect: Rect, put: Callable[..., object]) -> None:
        """Calls `put(a part of the target, its pixels)`, on several threads."""

        def fill(share: list[Rect]) -> None:
            for cell in share:
                put(*self._common(target, rect, cell))

        cells = self._under(rect)
        count = len(cells) if self.threads == THREADS else self.threads
        futures = [_decoders(os.getpid()).submit(fill, cells[at::count]) for at in range(count)]
        wait(futures)  # after an error too, none may go on writing
        for future in futures:
            future.result()

    def prefetch(self) -> None:
        """Starts on the first cells. A failure shows when they are read."""
        cells = self._under(Rect(0, 0, *self.level.size))
        for cell in cells[: max(1, self._capacity * len(cells) // self._bytes(*self.level.size))]:
            _decoders(os.getpid()).submit(self._cell, cell)

    def _under(self, rect: Rect) -> list[Rect]:
        (width, height), (across, down) = self.level
        tops = range(rect.y - rect.y % down, rect.y + rect.height, down)
        lefts = range(rect.x - rect.x % across, rect.x + rect.width, across)
        return [
            Rect(x, y, min(across, width - x), min(down, height - y))
            for y, x in product(tops, lefts)
        ]

    def _common(self, target: NDArray[Any], rect: Rect, cell: Rect) -> tuple[NDArray[Any], Pixels]:
        x, y = cell.x - rect.x, cell.y - rect.y
        there = target[max(0, y) : y + cell.height, max(0, x) : x + cell.width]
        return there, self._cell(cell)[max(0, -y) :, max(0, -x) :][: len(there), : there.shape[1]]

    def _cell(self, cell: Rect) -> Pixels:
        with self._lock:
            if is_new := cell not in self._cache:
                self._cache[cell] = Future()
                self._held += self._bytes(*cell[2:])
            future = self._cache[cell]
            self._cache.move_to_end(cell)
            while self._held > self._capacity:
                self._held -= self._bytes(*self._cache.popitem(last=False)[0][2:])
        if is_new:
            try:
                future.set_result(np.ascontiguousarray(self._make(cell)))
            except BaseException as error:
                with self._lock:  # a network drive may be back for the next try
                    self._held -= self._bytes(*cell[2:]) if self._cache.pop(cell, None) else 0
                future.set_exception(error)
        return future.result()

    def _bytes(self, width: int, height: int) -> int:
        return width * height * self.pixel.itemsize

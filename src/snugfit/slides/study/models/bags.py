"""The slides of one bag, as inputs that together take the memory of one."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def sharing_one_cache(sources: Sequence[Any]) -> list[Any]:
    """Returns region sources, of which only the one that was last read keeps its caches."""
    cache, most = _Cache(), max(source.resident_bytes for source in sources)
    return [_Member(source, cache, 0 if at else most) for at, source in enumerate(sources)]


class _Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: Any = None
        self._opened: Any = None

    def read(self, source: Any, box: tuple[slice, ...]) -> Tensor:
        with self._lock:
            if source is not self._source:
                self._source, self._opened = source, source.closed()
            return self._opened.read(box)  # type: ignore[no-any-return]


class _Member:
    def __init__(self, source: Any, cache: _Cache, resident_bytes: int) -> None:
        self._source, self._cache, self.resident_bytes = source, cache, resident_bytes
        self.shape, self.dtype = source.shape, source.dtype

    def read(self, box: tuple[slice, ...]) -> Tensor:
        return self._cache.read(self._source, box)

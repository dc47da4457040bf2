"""oneDNN's caches, which keep code and descriptors for each shape that a kernel has had.

Both hold 1,024 entries, of up to some hundred KiB each. torch has no call that bounds them, and
their environment variables are read only once, so this calls the library's own functions.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from snugfit._torch.symbols import addresses_of

_SIZE = b"_ZN4dnnl4impl24get_primitive_cache_sizeEPi"
_GET, _SET = b"dnnl_get_primitive_cache_capacity", b"dnnl_set_primitive_cache_capacity"
_DESCRIPTORS = b"_ZN5ideep5utils17computation_cache\\w+7t_storeEv"  # each gives this thread's cache
_CAPACITY_AT, _USUAL = 80, 1024  # in such a cache, after a hash table and a list; and its value
_FEW = 32


class Caches(NamedTuple):
    size: Callable[[Any], int]
    get_capacity: Callable[[Any], int]
    set_capacity: Callable[[int], int]
    descriptors: list[Callable[[], int]]

    def kernels(self) -> int:
        """Returns how many kernels are cached."""
        self.size(ctypes.byref(count := ctypes.c_int()))
        return count.value

    def capacity(self) -> int:
        self.get_capacity(ctypes.byref(capacity := ctypes.c_int()))
        return capacity.value

    def empty(self) -> None:
        """Frees the kernels. Those that are still in use are generated again."""
        capacity = self.capacity()
        self.set_capacity(0)
        self.set_capacity(capacity)

    def keep_few_descriptors(self, is_on: bool) -> None:
        """Lowers the capacity of this thread's caches, or puts it back. Another value than the
        expected one is the user's own choice, or another layout, and is left alone."""
        old, new = (_USUAL, _FEW) if is_on else (_FEW, _USUAL)
        for descriptors in self.descriptors:
            if (
                capacity := ctypes.c_size_t.from_address(descriptors() + _CAPACITY_AT)
            ).value == old:
                capacity.value = new


@cache
def caches() -> Caches | None:
    """Returns None for a build of torch in which they cannot be found."""
    with suppress(OSError, KeyError):
        found = addresses_of(b"|".join((_SIZE, _GET, _SET, _DESCRIPTORS)))
        asks = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        size, get = asks(found.pop(_SIZE)), asks(found.pop(_GET))
        put = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(found.pop(_SET))
        return Caches(size, get, put, [*map(ctypes.CFUNCTYPE(ctypes.c_size_t), found.values())])
    return None

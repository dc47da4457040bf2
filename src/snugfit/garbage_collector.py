"""Controls when Python's garbage collector runs, and searches the objects that it tracks."""

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain, compress, repeat
from operator import call, is_, is_not
from types import FrameType
from typing import Any, cast

_NEW_OBJECTS = 200_000
_pausing = threading.RLock()  # or one thread could end another's pause


class _Collections:
    """Sets how many new objects start the garbage collector, for all threads that ask."""

    _lock, _requests, _usual = threading.RLock(), 0, 0

    @classmethod
    @contextmanager
    def asking(cls, change: int) -> Iterator[None]:
        cls._add(change)
        try:
            yield
        finally:
            cls._add(-change)

    @classmethod
    def _add(cls, change: int) -> None:
        with cls._lock:
            before, cls._requests = cls._requests, cls._requests + change
            if before <= 0 < cls._requests:
                cls._usual = gc.get_threshold()[0]
                gc.set_threshold(cls._usual and max(cls._usual, _NEW_OBJECTS))
            elif cls._requests <= 0 < before and gc.get_threshold()[0] == _NEW_OBJECTS:
                gc.set_threshold(cls._usual)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Holds the garbage collector back. The many objects of a recording or a plan would pass for
    old ones, and set off a walk of the whole heap every few steps."""
    with _Collections.asking(+1):
        yield


def usual_collections() -> AbstractContextManager[None]:
    """Returns a context that suspends `fewer_collections`."""
    return _Collections.asking(-1)


@contextmanager
def _no_collections() -> Iterator[None]:
    with _pausing:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def all_objects(*variables: Any) -> list[Any]:
    """Returns the objects that the collector tracks, with one list of all tuples' items in
    place of those.

    Frozen objects are found from the others, from the modules, and from these `variables`.
    """
    found = _unfrozen_objects()
    return _with_frozen(found, [sys.modules, variables]) if gc.get_freeze_count() else found


def _with_frozen(found: list[Any], roots: list[Any]) -> list[Any]:
    """Follows references, since to thaw objects and freeze again would keep garbage for good."""
    seen, frontier = set(map(id, found)), found + roots
    while frontier:
        referents = filter(gc.is_tracked, gc.get_referents(*frontier))
        fresh = {id(item): item for item in referents if id(item) not in seen}
        seen.update(fresh)
        found += (frontier := list(fresh.values()))
    return found


@_no_collections()
def _unfrozen_objects() -> list[Any]:
    """Returns what `gc.get_objects` does, with one list of all tuples' items in place of those.

    `tuple(iterator)` raises SystemError if anything refers to the tuple that it is filling. So no
    other thread may run while tuples are held here. Threads take turns only between bytecodes, and
    these iterators run none.
    """
    tracked: list[Any] = []

    def where_type(compare: Callable[[type, type], bool]) -> Iterator[Any]:
        return compress(tracked, map(compare, map(type, tracked), repeat(tuple)))

    items = chain.from_iterable(map(gc.get_referents, where_type(is_)))
    steps: list[Callable[[], Any]] = [
        partial(tracked.extend, chain.from_iterable(map(call, [gc.get_objects]))),
        partial(list, chain(where_type(is_not), map(list, [items]))),
        tracked.clear,
    ]
    _, found, _ = map(call, steps)
    return cast(list[Any], found)


@_no_collections()
def local_variables() -> list[Any]:
    """Returns the local variables of all threads' running functions, except snugfit's own.

    Before Python 3.11.12, a collection may start while `sys._current_frames` holds the lock on the
    list of threads. A thread that ends during its finalizers then hangs the process (gh-106883).
    """
    found = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:  # it ends as None, since a frame that held itself would keep its callers
            if not frame.f_globals.get("__name__", "").startswith("snugfit."):
                found += _variables_of(frame)
            frame = frame.f_back
    return found


def _variables_of(frame: FrameType) -> list[Any]:
    variables = frame.f_locals
    found = list(variables.values())
    # Before Python 3.13 that is a copy, which a function keeps, and with it what it has deleted.
    is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:  # so the program has not called `locals()`
        variables.clear()
    return found

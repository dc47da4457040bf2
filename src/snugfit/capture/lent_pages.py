"""Pages that were made real for a kernel which takes addresses, until they can be paged again."""

from collections import deque

from torch import UntypedStorage

from snugfit.capture import aliases

_LAUNCHES = 2  # an address may be taken before the ops that make the kernel's other arguments


class _Launch:
    """The requests for memory between two recorded kernels."""

    nbytes = 0


class LentPages:
    def __init__(self) -> None:
        self._recent: deque[_Launch] = deque(maxlen=_LAUNCHES)
        self._is_open, self._nbytes = False, 0

    def add(self, storage: UntypedStorage) -> None:
        """Keeps a storage where it is, until more launches have followed."""
        if not self._is_open:
            self._recent.append(_Launch())
        self._is_open, self._nbytes = True, self._nbytes + storage.nbytes()
        self._recent[-1].nbytes += storage.nbytes()
        aliases.addressed.add(storage, self._recent[-1])

    def end_launch(self) -> None:
        self._is_open = False

    def take_if_over(self, nbytes: float) -> bool:
        """Returns whether more than `nbytes` can be paged again, and then counts them as paged."""
        held = sum(launch.nbytes for launch in self._recent)
        if is_over := self._nbytes - held > nbytes:
            self._nbytes = held
        return is_over

    def end_call(self) -> None:
        self._recent.clear()
        self._is_open = False

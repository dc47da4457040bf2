"""What an input has to offer, to be read box by box."""

from collections.abc import Sequence
from typing import Any, Protocol


class RegionSource(Protocol):
    """A fitted model takes one of these in place of a tensor.

    If it has a `resident_bytes` too, that much of the budget is left for its caches.
    """

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> Any:
        """torch's or numpy's."""

    def read(self, box: tuple[slice, ...]) -> Any:
        """A tensor or an array, for one slice of each axis. Slices lie within `shape`.

        It may be called on another thread, one call at a time, and again for the same box: it
        must give the same values until the backward pass has ended.
        """

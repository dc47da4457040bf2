"""What an input has to offer, to be read box by box."""

from collections.abc import Sequence
from typing import Any, Protocol


class RegionSource(Protocol):
    """An input that is read box by box, which a fitted model takes in place of a tensor.

    If it has a `resident_bytes` too, that much of the budget is left for its caches.
    """

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> Any:
        """The type of its elements, as a dtype of torch's or of numpy's."""

    def read(self, box: tuple[slice, ...]) -> Any:
        """Returns a tensor or an array, for one slice of each axis. Slices lie within `shape`.

        It may be called on another thread, one call at a time, and again for the same box: it must
        give the same values until the backward pass has ended.
        """

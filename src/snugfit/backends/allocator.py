"""The interface to a device's allocator: its cap, and the peaks that it has seen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import UntypedStorage

from snugfit.units import KiB

Addresses = Callable[[], Iterable[int]]


class Allocator(ABC):
    sees_workspace = True  # whether `peak_of_op` includes memory that an op has freed again
    is_exact = False  # whether `peak_of_op` is the peak itself, and not a bound
    can_refuse = False  # whether a request past the budget fails, as opposed to going over
    margin_share = 1 / 32  # of a budget, for alignment, fragmentation and staging buffers
    least_margin = 16 * KiB  # on top of that, for scalars and for rounding small blocks up
    is_contended = False  # another thread's work allocates too, so that no peak can be told

    def set_contended(self, is_contended: bool) -> None:
        self.is_contended = is_contended

    @abstractmethod
    def live(self) -> int:
        """Returns the bytes in use. Only differences have a meaning."""

    def overhead(self, resident: Addresses | None = None) -> int:
        """Returns the bytes of a budget that no plan can use, such as a library's workspace.

        `resident` gives the addresses of the weights, gradients and state that stay in memory.
        """
        return 0

    @abstractmethod
    def open(self, budget: int, counted: int = 0, capped: bool = True) -> None:
        """Starts an interval of work within `budget`, of which `counted` bytes are in use."""

    @abstractmethod
    def close(self) -> int:
        """Ends the interval and lifts its cap. Returns its peak use of the budget."""

    def expect(self, peak: int, capped: bool) -> None:  # noqa: B027
        """Announces a plan's peak. One that must run though it may go over is not `capped`."""

    def bypassed(self) -> AbstractContextManager[None]:
        """Returns a context for a few bytes on another stream, which must not wait for this."""
        return nullcontext()

    def before_op(self, nbytes: int) -> None:  # noqa: B027
        """Announces how much an op is about to allocate."""

    def is_fragmented(self, nbytes: int) -> bool:
        """Returns whether fragmentation alone could make a request for `nbytes` fail."""
        return False

    def fragmentation_test(self) -> int:
        """Returns the address of a quick `bool(int device, size_t nbytes)` in C, which is true
        whenever `is_fragmented` may be; 0 if that never is."""
        return 0

    def compact(self, movable: Iterable[UntypedStorage]) -> None:  # noqa: B027
        """Moves some of these storages, whose addresses nobody keeps, into holes."""

    def limit_op(self, nbytes: int | None) -> None:  # noqa: B027
        """Refuses to let memory grow by more than `nbytes`, until it is called with None."""

    def refusals(self) -> int:
        """Returns how many requests were refused, including those that a kernel recovered from."""
        return 0

    def refused_growth(self) -> int | None:
        """Returns the growth since `watch_op` that the last refused request asked for, if known."""
        return None

    def watch_op(self) -> None:  # noqa: B027
        """Starts to measure one op."""

    def peak_of_op(self) -> int:
        """Returns the most that memory has grown by since `watch_op`."""
        return 0

    def watch_loop(self) -> None:  # noqa: B027
        """Starts to measure work in which single ops are measured too."""

    def peak_of_loop(self) -> int | None:
        """Returns the most that memory has grown by since `watch_loop`, if that is known."""
        return None

    def end_step(self) -> None:  # noqa: B027
        """Frees what libraries have cached for earlier steps, if that has grown."""

    def release(self) -> None:  # noqa: B027
        """Gives idle memory back, and undoes its settings. It may be opened again afterwards."""


class ExactAllocator(Allocator):
    """Measures ops and loops with an allocator that keeps its own high-water mark."""

    is_exact = True

    def __init__(self) -> None:
        self._op_start = self._loop_start = self._loop_peak = 0

    @abstractmethod
    def _take_peak(self) -> int:
        """Returns the most bytes that were live since the last call."""

    def _peak(self) -> int:
        peak = self._take_peak()
        self._loop_peak = max(self._loop_peak, peak)
        return peak

    def watch_op(self) -> None:
        self._peak()
        self._op_start = self.live()

    def peak_of_op(self) -> int:
        return self._peak() - self._op_start

    def watch_loop(self) -> None:
        self._peak()
        self._loop_start = self._loop_peak = self.live()

    def peak_of_loop(self) -> int:
        self._peak()
        return self._loop_peak - self._loop_start

"""Keeps a step's earlier calls off the tape, so that a new call costs the same however many came
before it. To the plans of later calls they are only a number of bytes."""

from collections import Counter, deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import ref

from snugfit.capture.derivatives import Derivative
from snugfit.capture.guards import Guard, Key
from snugfit.capture.kernel import Kernel
from snugfit.capture.undo_log import Entries
from snugfit.capture.values import Slot, Value
from snugfit.graph import Kind

_Held = TypeVar("_Held")


@dataclass
class ArchivedCalls:
    """What a tape has held of one call, or of several, apart from the user's own tensors."""

    kernels: list[Kernel]
    slots: dict[int, Slot]
    derivatives: list[ref[Derivative]]
    changes: Entries
    sources: set[Value]  # what its dropped tensors would be recomputed from
    guards: list[Guard]  # which go on watching what its kernels have read
    nbytes: int = 0  # on the device
    movable: int = 0  # of those, the activations
    seeds: int = 0  # the bytes of the gradients that the user is expected to send
    stored: Counter[str] = field(default_factory=Counter)  # bytes, by tier


class Archive(Generic[_Held]):
    def __init__(self) -> None:
        self._evicted: list[ArchivedCalls] = []
        self._resident: deque[ArchivedCalls] = deque()  # the oldest first
        # The user's inputs and outputs by key, each with the bytes that it counts for.
        self._externals: dict[int, tuple[Slot | None, _Held | None, int]] = {}
        self.read: set[Value] = set()  # the externals and pages that its kernels read
        self.keys: set[int] = set()  # of those externals
        self.guards: dict[Key, Guard] = {}  # the latest of each region
        self._copies: set[Value] = set()
        self._weights: set[Guard] = set()
        self._lent: list[Guard] = []
        self.nbytes = self.movable = self.seeds = self.copied = self.ops = 0
        self.stored: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._evicted or self._resident)

    def add(self, calls: ArchivedCalls, is_evicted: bool) -> None:
        (self._evicted if is_evicted else self._resident).append(calls)
        calls.movable *= not is_evicted
        self._count(calls, +1)
        read = {v for kernel in calls.kernels for v in kernel.reads if v.kind.lasting}
        self.read |= read
        self.keys.update(value.key for value in read)
        self.guards.update(((guard.value, guard.region), guard) for guard in calls.guards)
        needed = (guard for guard in calls.guards if guard.value in calls.sources)
        self._weights.update(guard for guard in needed if guard.value.kind is Kind.WEIGHT)
        for copy in {guard.copy for guard in calls.guards if guard.copy} - self._copies:
            self._copies.add(copy)
            if copy.copy:
                self.stored[copy.copy.tier] += copy.nbytes
            else:
                self.copied += copy.nbytes
                self.nbytes += copy.nbytes

    def uncopied_weights(self) -> list[Guard]:
        """Returns the guards of weights that dropped tensors would be recomputed from."""
        return [guard for guard in self._weights if guard.applies and not guard.copy]

    def lend(self, guards: list[Guard]) -> None:
        """Notes the guards that have a copy only until the user's code gives control back."""
        self._lent = guards

    def take_lent(self) -> list[Guard]:
        lent, self._lent = self._lent, []
        return lent

    @property
    def external_keys(self) -> Set[int]:
        return self._externals.keys()

    def add_external(self, key: int, slot: Slot | None, held: _Held | None, nbytes: int) -> None:
        self._externals[key] = slot, held, nbytes
        self.nbytes += nbytes

    def take_external(self, key: int) -> tuple[Slot | None, _Held | None]:
        slot, held, nbytes = self._externals.pop(key, (None, None, 0))
        self.nbytes -= nbytes
        return slot, held

    def take_oldest(self, nbytes: int) -> list[ArchivedCalls]:
        """Removes the oldest calls that are in memory, until their activations take `nbytes`."""
        taken = []
        while self._resident and nbytes > 0:
            taken.append(calls := self._resident.popleft())
            self._count(calls, -1)
            nbytes -= calls.movable
        return taken

    def contents(self) -> tuple[list[ArchivedCalls], list[int]]:
        """Returns all calls, the oldest first, and the keys of the externals."""
        return [*self._evicted, *self._resident], list(self._externals)

    def _count(self, calls: ArchivedCalls, sign: int) -> None:
        self.nbytes += sign * calls.nbytes
        self.movable += sign * calls.movable
        self.ops += sign * (len(calls.kernels) + len(calls.derivatives))
        self.seeds += sign * calls.seeds
        (self.stored.update if sign > 0 else self.stored.subtract)(calls.stored)

"""The part of an optimizer's step that waits for the next forward pass, to overlap with it.

An update of pages is bound by transfers, and a forward pass by arithmetic. So the kernels that
update a weight are kept off the tape, and put on it just before the first op that uses that weight.
Meanwhile its page has its old value, which any plan can move.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.tensors import key_of
from snugfit.capture.guards import redirect
from snugfit.capture.kernel import Kernel
from snugfit.capture.tensors import cloned
from snugfit.capture.values import Ref, Slot, Value
from snugfit.graph import Kind
from snugfit.units import KiB

_MOST_COPIED = 4 * KiB  # of an operand that the user can change, such as a learning rate


class Chain(NamedTuple):
    """Kernels that share no page with any others."""

    kernels: list[Kernel]
    results: dict[Slot, Value]  # what each of its pages will hold
    views: list[Tensor]  # these keep a gradient a page after the user has dropped it


class DeferredUpdate:
    def __init__(self) -> None:
        self._waiting: dict[Slot, Chain] = {}
        self._begun: set[Kernel] = set()  # on the tape

    def __bool__(self) -> bool:
        return bool(self._waiting) or self.is_on_tape

    def __contains__(self, kernel: Kernel) -> bool:
        return kernel in self._begun

    @property
    def is_on_tape(self) -> bool:
        return not all(kernel.done for kernel in self._begun)

    def add(self, chains: Iterable[Chain]) -> None:
        self._waiting |= {slot: chain for chain in chains for slot in chain.results}

    def awaits(self, slot: Slot) -> bool:
        return slot in self._waiting

    def take(self, slots: Iterable[Slot | None] | None = None) -> list[Kernel]:
        """Gives these pages their new values, or all pages. Returns the kernels that make them."""
        kernels = []
        for first in list(self._waiting) if slots is None else slots:
            if first and (chain := self._waiting.get(first)):
                for slot, value in chain.results.items():
                    del self._waiting[slot]
                    slot.value.gone, slot.value = slot.value is not value, value
                kernels += chain.kernels
        self._begun.update(kernels)
        return kernels

    def forget_done(self) -> None:
        self._begun = {kernel for kernel in self._begun if not kernel.done}

    def rewind(self) -> None:
        """Lets a kernel run again that has failed after it took over its operands' memory."""
        for kernel in (kernel for kernel in self._begun if not kernel.done):
            for change in (it for it in kernel.changes if it.new.storage is not None):
                change.old.storage, change.new.storage = change.new.storage, None

    def abandon(self, pages: Iterable[Slot]) -> None:
        """Leaves each page with the last value that has been computed."""
        unmade = (kernel.changes for kernel in self._begun if not kernel.done)
        earlier = {change.new: change.old for changes in unmade for change in changes}
        for slot in pages:
            while slot.value in earlier:
                slot.value = earlier[slot.value]
                slot.value.gone = False
        self._begun = set()


def split_off(kernels: list[Kernel], slots: list[Slot], room: int) -> list[Chain]:
    """Returns the chains that can wait, and gives their pages their old values again.

    Such a chain only changes pages in place, draws no random number, and runs in `room` bytes.
    `slots` are all those that Python can still reach.
    """
    changes = [change for kernel in kernels for change in kernel.changes]
    changing = {change.old.key for change in changes if change.old.external}
    origins: dict[Value, Value] = {}
    for change in changes:
        origins[change.new] = origins.get(change.old, change.old)
    slot_of = {origins.get(slot.value, slot.value): slot for slot in slots}
    chains = []
    for group in _connected(kernels):
        made = {value for kernel in group for value in kernel.writes}
        operands = dict.fromkeys(v for kernel in group for v in kernel.reads if v not in made)
        outside = {value for value in operands if value.external}
        pages = [value for value in operands if not value.external]
        if (
            pages
            and all(it.kind is Kind.PAGED and it.is_kept and it in slot_of for it in pages)
            and all(it.nbytes <= _MOST_COPIED and it.key not in changing for it in outside)
            and made.isdisjoint(slot_of)
            and not any(kernel.operator.random for kernel in group)
            and sum(it.nbytes for it in pages) + _most_temporary(group, origins) <= room
        ):
            chains.append(_detached(group, {slot_of[it]: it for it in pages}, outside))
    return chains


def _most_temporary(kernels: list[Kernel], origins: dict[Value, Value]) -> int:
    """Returns the peak of what the kernels allocate. `origins` has the first of each version."""
    last = {origins.get(value, value): kernel for kernel in kernels for value in kernel.reads}
    alive, most = list[Value](), 0
    for kernel in kernels:
        alive += filter(None, kernel.results)
        most = max(most, sum(value.nbytes for value in alive) + kernel.prediction.workspace)
        alive = [value for value in alive if last.get(value, kernel) is not kernel]
    return most


def _connected(kernels: list[Kernel]) -> list[list[Kernel]]:
    """Groups the kernels that share an activation or a page, each group in their order."""
    parents = list(range(len(kernels)))

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = at = parents[parents[at]]
        return at

    users: dict[Value, int] = {}
    for at, kernel in enumerate(kernels):
        for value in (it for it in (*kernel.reads, *kernel.writes) if not it.external):
            parents[root(at)] = root(users.setdefault(value, at))
    groups = defaultdict(list)
    for at, kernel in enumerate(kernels):
        groups[root(at)].append(kernel)
    return list(groups.values())


def _detached(kernels: list[Kernel], pages: dict[Slot, Value], outside: set[Value]) -> Chain:
    """Makes a chain that depends on nothing that the user can change unseen."""
    with settings.bare():
        copies = {value: _copy_of(value) for value in outside}
        views = [slot.anchor.data for slot in pages if slot.anchor is not None]
    redirect(kernels, outside, lambda ref: Ref(copies[ref.value], ref.layout))
    results = {slot: slot.value for slot in pages}
    for slot, value in pages.items():
        slot.value, value.gone = value, False
    return Chain(kernels, results, views)


def _copy_of(value: Value) -> Value:
    storage = cloned(value.as_predicted())
    copy = Value(value.nbytes, Kind.INPUT, value.layout, value.site, key_of(storage))
    copy.storage = storage
    return copy

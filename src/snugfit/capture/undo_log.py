"""The writes in place that a step has recorded, for as long as they may have to be taken back."""

from collections.abc import Iterator

from snugfit.capture.kernel import Change
from snugfit.capture.values import Slot, Value
from snugfit.graph import Kind

Entries = list[tuple[Slot, Change]]


class UndoLog:
    def __init__(self) -> None:
        self._externals: Entries = []  # in this call
        self._pages: Entries = []  # in this call
        self._weights: Entries = []  # in the step's earlier calls

    def add(self, slot: Slot, change: Change) -> None:
        (self._externals if change.old.external else self._pages).append((slot, change))

    def has(self, slot: Slot) -> bool:
        """Returns whether this call has written to that external."""
        return any(slot is other for other, _ in self._externals)

    def forget(self, slot: Slot) -> None:
        for entries in self._externals, self._weights:
            entries[:] = [entry for entry in entries if entry[0] is not slot]

    def old_values(self) -> Iterator[Value]:
        return (change.old for _, change in self._externals + self._weights)

    def end_call(self) -> None:
        self._weights += [entry for entry in self._externals if entry[1].old.kind is Kind.WEIGHT]
        self._externals, self._pages = [], []

    def take_earlier(self) -> Entries:
        """Removes what the step's earlier calls have written, and returns it."""
        earlier, self._weights = self._weights, []
        return earlier

    def put_back(self, earlier: Entries) -> None:
        self._weights[:0] = earlier

    def undo_externals(self, and_step: bool = False) -> None:
        """Takes back what this call has written to the user's tensors, or all of the step has."""
        entries, self._externals = (self.take_earlier() if and_step else []) + self._externals, []
        for slot, change in reversed(entries):
            old = change.old
            if old.storage is not None and old.storage is not slot.storage:
                if slot.storage.nbytes() != old.nbytes:
                    slot.storage.resize_(old.nbytes)
                slot.storage.copy_(old.storage)
            elif old.storage is None and change.new.storage is not None:
                continue  # it has run, and was too large for a snapshot
            old.storage, old.gone = slot.storage, False
            old.version_counter, slot.value = change.new.version_counter, old

    def undo_pages(self) -> None:
        for slot, change in reversed(self._pages):
            if slot.is_page and not slot.value.is_kept:
                slot.value, change.old.gone = change.old, False

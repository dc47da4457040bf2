"""The owner of a model's pages, which paged tensors call when the user accesses them."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from snugfit._torch import settings
from snugfit._torch.tensors import key_of, storage_key, storage_of, storage_users
from snugfit.capture import aliases, paged
from snugfit.capture.replication import let_pages_be_broadcast
from snugfit.capture.stand_in import StandIn
from snugfit.capture.values import Slot
from snugfit.engine.driver import Driver
from snugfit.errors import BudgetWarning, UnsupportedError
from snugfit.runtime.files import FILES
from snugfit.units import format_bytes

Run = Callable[[Callable[[], Any], bool, bool], Any]
Idle = Callable[[], AbstractContextManager[None]]


class Registrar(Protocol):
    def take(self, *tensors: Tensor, has_no_alias: bool = False) -> None: ...


class Pages:
    def __init__(
        self, driver: Driver, run: Run, idle: Idle, registrar: Callable[[], Registrar]
    ) -> None:
        """`idle` returns a context in which no plan is running."""
        self._driver, self.tape, self.page_store = driver, driver.tape, driver.page_store
        self._run, self.idle, self._registrar = run, idle, registrar
        self._shared: dict[int, list[weakref.ref[Tensor]]] = {}  # with an array, by storage
        self.given = aliases.KeptStorages()
        self._depth, self._process = 0, os.getpid()

    @contextmanager
    def unmarked(self) -> Iterator[None]:
        """Makes pages plain tensors in this context. On exit it marks them, and any new views."""
        self._refuse_if_forked()
        self._depth += 1
        try:
            for slot in self.tape.pages() if self._depth == 1 else ():
                for ref in slot.tensors:
                    paged.unmark(ref())
            yield
        finally:
            self._depth -= 1
            for slot in () if self._depth else self.tape.pages():
                self._mark(slot)

    def _refuse_if_forked(self) -> None:
        if self._process != os.getpid():
            copies = (slot.value.copy for slot in self.tape.pages())
            if any(copy and copy.tier != FILES for copy in copies):
                raise UnsupportedError(
                    "paged weights belong to the process that paged them, and this one is its "
                    "child. Give the child a copy of what it needs, or load the model there."
                )
            self._process = os.getpid()

    def _mark(self, slot: Slot) -> None:
        refs, key = slot.tensors, key_of(slot.storage)
        if len(refs) == 1 and type(tensor := refs[0]()) is Parameter and storage_key(tensor) == key:
            return paged.mark(tensor, self)  # as nearly all are, in each call
        slot.tensors = []
        for ref in refs if len(refs) < 2 else {id(ref()): ref for ref in refs}.values():
            if (tensor := ref()) is None:
                continue
            if storage_key(tensor) == key:
                slot.tensors.append(ref)
                StandIn.unmark(tensor)
                paged.mark(tensor, self)
            elif paged.owner_of(tensor) is self and not self.tape.page_of(tensor):
                paged.disown(tensor)
        return None

    def own(self, tensors: Sequence[Tensor]) -> None:
        """Makes this the owner of `tensors`. Call it within `unmarked`."""
        let_pages_be_broadcast(self)
        for tensor in tensors:
            StandIn.unmark(tensor)
            paged.mark(tensor, self)
            paged.unmark(tensor)

    def materialize(self, slot: Slot) -> None:
        page = slot.value
        if page.storage is None:
            page.storage = self.page_store.read_part(page, 0, page.nbytes)
        with settings.bare():  # kernels that have run may have to run again from it
            self.tape.materialize(slot, keep=bool(self.tape.kernels) and not page.copy)
        self.tape.let_go([slot])

    @contextmanager
    def reading(self, tensor: Tensor, nbytes: int | None = None) -> Iterator[Slot]:
        """Yields the slot of the tensor's page, with room made for `nbytes` of it, or for all."""
        with self.idle():
            slot = self.tape.page_of(tensor)
            assert slot
            self._driver.make_room(slot.value.nbytes if nbytes is None else nbytes)
            yield slot

    def make_room(self, nbytes: int) -> None:
        """Evicts pages to make room for `nbytes`. Call it within `idle`."""
        self._driver.make_room(nbytes)

    def run(self, function: Callable[[], Any], builds_graph: bool, makes_pages: bool) -> Any:
        return self._run(function, builds_graph, makes_pages)

    def take(self, *tensors: Tensor) -> None:
        self._registrar().take(*tensors)

    def share(self, tensor: Tensor, export: Callable[[], Any]) -> Any:
        """Returns the array that `export` makes. The page is resident only while that lives."""
        for key in [key for key in self._shared if key not in aliases.unpaged]:
            views = [view for ref in self._shared.pop(key) if (view := ref()) is not None]
            views = list(dict.fromkeys(view for view in views if storage_key(view) == key))
            if views and storage_users(key) == len(views) + 1:
                self._registrar().take(*views, has_no_alias=True)
        with self.reading(tensor) as slot:
            refs = list(slot.tensors)
            self.materialize(slot)
        array = export()
        self._shared[storage_key(tensor)] = refs
        aliases.unpaged.add(storage_of(tensor), array.base)  # views of the array hold this too
        return array

    def track(self, tensor: Tensor) -> bool:
        if slot := self.tape.page_of(tensor):
            slot.tensors = [ref for ref in slot.tensors if ref() is not None]
            slot.tensors.append(weakref.ref(tensor))
            if not self._depth:
                paged.mark(tensor, self)
        return bool(slot)

    def tier_of(self, tensor: Tensor) -> str | None:
        slot = self.tape.page_of(tensor)
        return slot.value.copy.tier if slot and slot.value.copy else None

    def read(self, tensor: Tensor) -> UntypedStorage:
        with self.reading(tensor) as slot:
            return self.page_store.read(slot.value)

    def read_part(self, tensor: Tensor, start: int, nbytes: int) -> UntypedStorage:
        with self.reading(tensor, nbytes) as slot:
            if slot.value.actual:
                return self.page_store.read(slot.value)[start : start + nbytes]  # type: ignore[no-any-return]
            return self.page_store.read_part(slot.value, start, nbytes)

    def make_real(self, tensor: Tensor) -> None:
        with self.reading(tensor) as slot:
            before, budget = self._driver.persistent.present, self._driver.planning.limit
            self.materialize(slot)
            self.given.add(slot.storage)
        if budget and before <= budget < before + slot.value.nbytes:
            warnings.warn(
                f"Paged weights are now over their budget of {format_bytes(budget)}: code asked "
                "for their memory, as `data_ptr()` and another fitted model do. They are paged "
                "again at the model's next call. To save a paged model within its budget, use "
                "snugfit.save or torch.save.",
                BudgetWarning,
                stacklevel=1,
            )

"""Starts and stops the paging of a model."""

from collections.abc import Callable, Hashable

from snugfit._torch import settings
from snugfit._torch.distributed import unwrap_broadcast
from snugfit.capture import aliases, paged
from snugfit.capture.paged_parts import stop_watching
from snugfit.capture.tensors import bytes_by_storage
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import Footprint
from snugfit.errors import SpillError
from snugfit.paging.offload_policy import OffloadPolicy
from snugfit.paging.pages import Idle, Pages, Run
from snugfit.paging.registration import Registration
from snugfit.units import format_bytes

_LENT_SHARE = 0.25  # of the capacity; paging a weight again takes a slow search for its aliases


class Pager:
    def __init__(
        self, driver: Driver, footprint: Footprint, policy: OffloadPolicy, run: Run, idle: Idle
    ) -> None:
        self._driver, self._footprint, self._policy = driver, footprint, policy
        self._tape = driver.tape
        self.pages: Pages = Pages(driver, run, idle, lambda: self.registration)
        self.registration: Registration = Registration(driver, footprint, policy, self.pages)
        self._reviewed: object = None
        self._was_needed = False  # as opposed to having been loaded that way

    @property
    def is_on(self) -> bool:
        return self._tape.is_paging

    def begin(self, is_moving: bool) -> None:
        """Reviews the paging when the model is fitted, or is being moved to this device."""
        with self._policy.moving(is_moving), self.pages.idle():
            self.review(trains=False)

    def is_due(self) -> bool:
        """Returns whether a review would have anything to do."""
        is_paged = any(map(paged.owner_of, self._footprint.standing()))
        return self.is_on or is_paged or self._policy.must_page(trains=False)

    def forget_review(self) -> None:
        self._reviewed = None

    def before_call(self, trains: bool, kind: Hashable | None) -> None:
        """Reviews the paging, unless that was last done for a call of the same `kind`."""
        groups = self._footprint.optimizer_groups
        state = kind, groups, self.is_on, self._driver.planning.capacity
        # Gradients and optimizer state may have been made real, which no kind of call tells.
        if kind is None or state != self._reviewed or (self.is_on and (trains or groups)):
            self._reviewed = None
            self.review(trains, may_stop=True)
            self._reviewed = state

    def review(self, trains: bool, may_stop: bool = False) -> None:
        """Pages what has to be, and reserves its disk space. With `may_stop`, a model that was
        loaded paged and has plenty of room becomes a plain one."""
        policy = self._policy
        is_needed = self._was_needed or policy.must_page(trains)
        if not (is_needed or self.is_on or any(map(paged.owner_of, self._footprint.standing()))):
            return
        if may_stop and not (is_needed or self._tape.update) and policy.has_plenty(trains):
            self.stop()
            return
        policy.secure_disk(trains)
        self._tape.set_paging(True)
        self._was_needed = is_needed
        self.registration.adopt_all()

    def start(self, only_if_heavy: bool) -> bool:
        """Starts paging for a step that has no plan without it. Returns False if it cannot help."""
        if self.is_on or not self._policy.may_help(only_if_heavy):
            return False
        try:
            self._policy.secure_disk(trains=bool(self._tape.derivatives()))
        except SpillError:
            return False
        self._tape.set_paging(True)
        self._was_needed = True
        self.registration.adopt_all()
        if self._driver.tracker.is_open:  # its allocator may not have seen that memory go
            self._driver.open_tracker()
        return True

    def on_adoption(self, callback: Callable[[], None]) -> None:
        self.registration.report_adoptions_to(callback)

    def take_back(self, share: float = _LENT_SHARE) -> bool:
        driver = self._driver
        if not (
            self.is_on and self._tape.lent_pages.take_if_over(share * driver.planning.capacity)
        ):
            return False
        driver.stop()
        with settings.bare():
            self.registration.adopt_all()
        driver.count_persistent()
        if driver.tracker.is_open:  # its allocator may not have seen that memory go
            driver.open_tracker()
        return True

    def claim_all(self) -> None:
        self.registration.claim_all()

    def stop(self, with_others: bool = True) -> None:
        """Materializes every page, and `with_others`, those of other owners among its tensors."""
        away = sum(slot.value.nbytes for slot in self._tape.pages() if slot.value.storage is None)
        if away and away > (free := self._driver.machine.backend.available_bytes()):
            raise MemoryError(
                f"this model's pages take {format_bytes(away)}, and only {format_bytes(free)} is "
                "free, so it stays paged. On a GPU, call model.cpu() first. To be rid of it, "
                "delete it; snugfit.save can write it."
            )
        for tensor in self._footprint.standing() if with_others else ():
            if isinstance(owner := paged.owner_of(tensor), Pages) and owner is not self.pages:
                with owner.reading(tensor) as slot:
                    owner.materialize(slot)
        for slot in self._tape.pages():
            self.pages.materialize(slot)
        for key in bytes_by_storage(self._footprint.standing(), self._tape.device):
            aliases.unpaged.remove(key)
        self._tape.set_paging(False)
        self._was_needed = False
        unwrap_broadcast(self.pages)
        stop_watching(self.pages)

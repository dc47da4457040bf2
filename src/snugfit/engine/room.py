"""Tells whether an op outside any plan has room, and learns how much plans should leave free."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from snugfit.engine.driver import Driver, Headroom
from snugfit.engine.footprint import Footprint
from snugfit.engine.phases import Phases

_FIXED = 4  # one part of the capacity in so many may be held by graphs that cannot be evicted


class Room:
    def __init__(self, driver: Driver, phases: Phases, footprint: Footprint) -> None:
        self._driver, self._phases, self._footprint = driver, phases, footprint
        self._live = driver.tape.live
        self._limit, self._known_at = 0, -1  # for the live tensors, until the next interval
        self._in_graphs = 0  # bytes that ops have made for a backward pass that is still to come
        self._wanted = 0  # the most that they have needed, with those
        self._is_short = False
        self._too_much = driver.planning.capacity * 2 // 3  # for plans to leave free

    def is_spare(self, nbytes: int) -> bool:
        """Returns at once whether so many bytes are known to be free."""
        if self._known_at != (now := self._driver.tracker.intervals):
            # Before the first interval, no plan has made room for what is there.
            self._limit = self._live.nbytes * bool(now) + self._driver.planning.slack
            self._known_at = now
        return self._live.nbytes + nbytes <= self._limit

    def has(
        self,
        nbytes: int,
        saved: int,
        trains: bool,
        idle: Callable[[], AbstractContextManager[None]],
    ) -> bool:
        """Returns whether an op has room, for which pages may be evicted within `idle`. It keeps
        `saved` bytes for a backward pass. If it `trains` weights, their gradients need room too."""
        driver, capacity = self._driver, self._driver.planning.capacity
        if self.is_spare(nbytes):
            return True
        if driver.planning.limit is None:
            return False
        driver.count_persistent()
        in_graphs = min(self._in_graphs, driver.tape.live_elsewhere())
        if saved and _FIXED * (in_graphs + saved) > capacity:
            return False
        nbytes += self._footprint.gradients_to_come() if trains else 0
        if nbytes > self._free() and driver.tape.is_paging and _FIXED * nbytes <= capacity:
            with idle():
                driver.make_room(nbytes)
        free = self._free()
        self._limit = self._live.nbytes + min(free, driver.planning.slack)
        self._known_at = driver.tracker.intervals
        return nbytes <= free

    def _free(self) -> int:
        planning = self._driver.planning
        return planning.capacity + planning.slack - self.taken()

    def taken(self) -> int:
        """Returns the bytes of the budget that are in use."""
        driver, warm = self._driver, self._phases.warm
        driver.reserve(self._phases.eager.held + self._phases.steps.for_sources)
        executor = warm.executor if warm else driver.executor
        loading = executor.bytes_loading if executor else 0
        return driver.in_memory() + loading + (warm.in_memory() if warm else 0)

    def take(self, nbytes: int, saved: int, is_short: bool) -> None:
        """Notes an op that needs `nbytes`, of which it keeps `saved` for a backward pass."""
        if saved:
            self._wanted = max(self._wanted, self._in_graphs + nbytes)
            self._in_graphs += saved
            self._is_short |= is_short

    @contextmanager
    def measuring(self, nbytes: int) -> Iterator[None]:
        """Measures work that is expected to take `nbytes`, unless that is very little."""
        driver = self._driver
        if nbytes <= driver.planning.slack or driver.planning.limit is None:
            yield
            return
        taken = self.taken()
        driver.tracker.stats.expect(taken + nbytes, taken + nbytes)
        driver.tracker.open(taken, driver.planning.budget, capped=False)
        try:
            yield
        finally:
            driver.tracker.close()

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Wraps a backward pass. One that reaches no model is measured, and is a step by itself."""
        phases, nbytes = self._phases, self._wanted * bool(self._in_graphs)
        is_alone = not (phases.steps.calls or len(phases.eager) or self._driver.tape.saves)
        try:
            with self.measuring(max(0, nbytes - self._in_graphs) * is_alone):
                yield
        finally:
            self._in_graphs = 0
        if is_alone:
            phases.end_backward()

    def before_step(self) -> None:
        """Has plans leave room for the last step's ops if those had none, so they stay eager."""
        driver, earlier = self._driver, self._driver.headroom
        loss, kept = self._wanted * self._is_short, driver.take_outgrowth()
        wanted = Headroom(max(earlier.loss, loss), max(earlier.kept, kept))
        # A resumed run has to make the plans of an unbroken one.
        if sum(wanted) < self._too_much and not driver.planning.repeatable:
            driver.keep_free(wanted)
        if self._wanted and not self._is_short:
            driver.note_eager_loss(self._wanted)
        self._wanted, self._in_graphs, self._is_short = 0, 0, False

    def give_up_headroom(self) -> bool:
        """Lets plans fill the room that they have left free. Returns whether there was any."""
        if nbytes := sum(self._driver.headroom):
            self._too_much = nbytes
            self._driver.keep_free(Headroom())
        return bool(nbytes)

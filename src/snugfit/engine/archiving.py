"""Moves the earlier calls of a long step to the tape's archive, and evicts the oldest of them."""

from typing import Any

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import key_of
from snugfit.capture.program import PlanRequest
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import storages_in, tensors_in
from snugfit.engine.choice import bookkeeping
from snugfit.engine.driver import Driver, PlanMode

PLANNED_TOGETHER = 4  # calls; with more, each is planned by itself
_FOR_COPIES, _EVICTED_AT_ONCE = 16, 8  # one part of the capacity in so many
_SHARES = 15 / 16, 1 / 2  # of their activations that evicted calls give up; small ones may stay


def archive_earlier_calls(driver: Driver, count: int, inputs: list[Any]) -> None:
    """Archives `count` calls as one with these inputs begins, and leaves room for that."""
    tape, capacity = driver.tape, driver.planning.capacity
    if driver.sharing or driver.planning.limit is None or not tape.may_be_archived():
        return
    growth = driver.growth // (1 if tape.archive else count)
    tape.move_to_archive(capacity // _FOR_COPIES)
    records = bookkeeping(tape.archive.ops) * driver.machine.backend.shares_ram
    if (shortage := growth + records - driver.room()) > 0 and tape.archive.movable:
        _evict(driver, max(shortage, capacity // _EVICTED_AT_ONCE))
    with no_torch_function():
        for tensor in tensors_in(inputs):
            for storage in storages_in(tensor):
                tape.recall(key_of(storage))


def _evict(driver: Driver, nbytes: int) -> None:
    """The backward pass needs the oldest calls last."""
    tape, room, before = driver.tape, driver.room(), driver.tape.archive.movable
    if not tape.restore_oldest(nbytes):
        return
    driver.open_tracker()
    movable, mode = before - tape.archive.movable, PlanMode.ANY if tape.is_tiled else PlanMode.WHOLE
    try:
        for share in _SHARES:
            point = SyncPoint("room for later calls", workspace=max(0, room + int(share * movable)))
            if driver.start(PlanRequest(point), mode):
                driver.run_to(point)
                break
    finally:
        driver.stop()
        tape.move_to_archive(driver.planning.capacity // _FOR_COPIES, is_evicted=True)

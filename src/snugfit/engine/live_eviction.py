"""Evicts the real tensors that a scope's program keeps, and leaves stand-ins in their place."""

from collections import Counter

from torch import Tensor
from torch.nn import Parameter

from snugfit import system
from snugfit._torch import settings
from snugfit._torch.tensors import base_of, storage_of, storage_users, tensor_users
from snugfit.capture import adoption, aliases
from snugfit.capture.stand_in import Owner, StandIn
from snugfit.capture.tensors import tensors_on
from snugfit.engine.driver import Driver
from snugfit.graph import Kind, Site
from snugfit.units import KiB, format_bytes

_LEAST = 16 * KiB  # that is worth evicting
_HEAVY = 4  # they are in the way once they take one part of the capacity in so many


def evict_live_tensors(driver: Driver, owner: Owner, only_if_heavy: bool) -> bool:
    """Returns whether it has freed anything. Call it while no plan is running."""
    tape, entries = driver.tape, dict(driver.tape.live.entries)
    keys = {key for key, it in entries.items() if it.nbytes >= _LEAST and key not in tape.weights}
    keys -= tape.archive.external_keys
    nbytes = sum(entries[key].nbytes for key in keys)
    is_light = _HEAVY * nbytes < driver.planning.capacity
    if not (keys and driver.machine.backings) or (only_if_heavy and is_light):
        return False
    freed = 0
    with settings.bare():
        for key, tensors in tensors_on(keys).items():
            tensors = _with_bases(tensors)
            if not _can_be_evicted(driver, key, tensors):
                continue
            if not driver.page_store.tier_with_room(entries[key].nbytes):
                break
            data, site = storage_of(tensors[0]), Site("", entries[key].source)
            if slot := adoption.adopt(tape, tensors, site, Kind.ACTIVATION):
                freed += driver.page_store.evict(pages=[slot.value])
                system.let_go(data)
                for tensor in tensors:
                    StandIn.mark(tensor, owner)
    driver.tracker.stats.count(offloaded=freed)
    return bool(freed)


def _with_bases(tensors: list[Tensor]) -> list[Tensor]:
    """Returns them with their bases, the largest first."""
    bases = [base for tensor in tensors if (base := base_of(tensor)) is not None]
    return sorted({id(it): it for it in bases + tensors}.values(), key=lambda it: -it.nbytes)


def _can_be_evicted(driver: Driver, key: int, tensors: list[Tensor]) -> bool:
    """Returns False if an array, an address or autograd's own graph may lead to the memory."""
    tape = driver.tape
    saves = [it for it in tape.saved_externals if it.slot is tape.slots.get(key)]
    known = {id(it) for it in (*tensors, *(saved.tensor for saved in saves)) if it is not None}
    views = Counter(id(base) for tensor in tensors if (base := base_of(tensor)) is not None)
    return (
        storage_users(key) == len(known) + 1
        and storage_of(tensors[0]).resizable()
        and not (key in aliases.addressed or key in tape.exposed)
        and not any(it.is_leaf and it.requires_grad for it in tensors)
        and not any(isinstance(tensor, Parameter) for tensor in tensors)
        and all(tensor_users(tensor) == 1 + views[id(tensor)] for tensor in tensors)
    )


def kept_by_the_program(driver: Driver) -> str:
    """Explains, for a `BudgetError`, what much of the memory or of the tiers is taken by."""
    tape, by_line = driver.tape, Counter[str]()
    for key, entry in list(tape.live.entries.items()):
        by_line[entry.source] += entry.nbytes * (key not in tape.weights)
    for slot in tape.visible():
        by_line[slot.value.site.source] += slot.value.nbytes * slot.deferred
    if _HEAVY * by_line.total() <= max(0, driver.planning.capacity):
        return ""
    ((line, nbytes),) = by_line.most_common(1)
    return (
        f"\nThe program itself keeps {format_bytes(by_line.total())} of tensors, of which "
        f"{format_bytes(nbytes)} were made at {line}. Keep fewer, or allow more room to offload to."
    )

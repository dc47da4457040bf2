"""A driver and slower tiers that only keep track of where values would be."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

from snugfit.analysis.joined_plan import JoinedPlan
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import new_storage
from snugfit.cost import Tier
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import PersistentMemory
from snugfit.engine.planning import Planning
from snugfit.graph import Kind
from snugfit.planner import Plan
from snugfit.runtime.extents import Copy
from snugfit.runtime.machine import Machine
from snugfit.runtime.transfers import Backing, Pairs


class NullTier(NamedTuple):
    """A slower tier that holds no bytes. It is its own transfer, which is over at once."""

    tier: Tier

    def describe(self) -> Tier:
        return self.tier

    def reserve(self, nbytes: int) -> Copy:
        return Copy(self.tier.name, [])

    def store(self, pairs: Pairs) -> "NullTier":
        return self

    def load(self, pairs: Pairs) -> "NullTier":
        return self

    def wait(self) -> None:
        pass

    def close(self, joins: bool = True) -> None:
        pass


class _NullBlocks(NamedTuple):
    """What a plan needs to know of a tensor that a loop has streamed."""

    tier: str
    bytes_to_gather: int = 0


class NullDriver(Driver):
    """Plans as `fit` does. To run a plan is to add it to `joined`, and to move its values."""

    def __init__(
        self,
        machine: Machine,
        planning: Planning,
        persistent: Callable[[Container[int]], PersistentMemory],
    ) -> None:
        tiers: dict[str, Backing] = {it.name: NullTier(it) for it in machine.describe(0).tiers}
        super().__init__(replace(machine, backings=tiers), planning, persistent)
        self._joining: tuple[JoinedPlan, Callable[[Driver], Plan]] | None = None

    def join(self, joined: JoinedPlan, priced: Callable[[Driver], Plan]) -> None:
        """From now on, plans that run are `priced`, and added to `joined`."""
        self._joining = joined, priced

    def open_tracker(self, extra: int = 0) -> None:
        self.make_room()

    def flush_without_plan(self, sync_point: SyncPoint) -> bool:
        return False

    def run_to(self, sync_point: SyncPoint | None) -> None:
        """Runs the plan to its sync point, or with None, through the backward ops it expects."""
        assert self.program
        assert self._joining
        (joined, priced), values = self._joining, self.program.activations
        joined.add(priced(self), values, self.program.sync_point if sync_point else None)
        nothing = new_storage(0, self.tape.device)
        for value in values.values():
            value.storage = nothing if joined.is_in_memory(value) else None
            value.copy = value.blocks = None
            match joined.place_of(value):
                case (tier, True) if value.kind is not Kind.PAGED:
                    value.blocks = _NullBlocks(tier)
                case (tier, _):
                    value.copy = Copy(tier, [])
        for kernel in self.program.kernels:
            kernel.done = True

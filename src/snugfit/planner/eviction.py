"""Prices the ways to take a buffer out of memory."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from math import inf

from snugfit.cost import Tier
from snugfit.planner.problem import Problem

_NEUTRAL = (1.0, 1.0)


@dataclass(frozen=True)
class Policy:
    """One way to weigh evictions. The search tries several, and the simulator judges them."""

    offload: bool = True
    recompute: bool = True
    exposure: float = 0.0  # the share of a transfer's time that is expected to stall compute
    crowding: float = 0.25  # the weight of dropped neighbours, which come back all at once
    reach: float = 1.0  # how much a distant next use counts for
    slack: float = 0.0  # the share of memory that is left for prefetches, where it can be
    reloading: float = 0.0  # the weight of loads that only a recomputation needs
    discards: bool = False  # with full tiers, it gives up the copies that are cheapest to recompute
    # For single buffers, factors on the prices of offloading and of recomputing.
    bias: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    # Buffers kept past their last use, to recompute others from.
    checkpoints: frozenset[int] = frozenset()
    # At each of these positions, where there may be more room, a later op's inputs are recomputed.
    early: Mapping[int, int] = field(default_factory=dict)


# Seconds, and the tier to store the buffer in first: None if it is dropped or has a copy.
Eviction = tuple[float, Tier | None]
IMPOSSIBLE: Eviction = inf, None


class TierUsage:
    """How full the slower tiers are, and how busy their write queues."""

    def __init__(self, problem: Problem) -> None:
        self._size = problem.size
        by_name = {tier.name: tier for tier in problem.device.tiers}
        self.copies = {buffer: by_name[name] for buffer, name in problem.graph.stored}
        self._used = dict.fromkeys(by_name, 0)
        for buffer, tier in self.copies.items():
            self._used[tier.name] += self._size[buffer]
        for name, nbytes in problem.streamed.items():
            self._used[name] += nbytes
        self._ever_used = dict(self._used)
        self._idle_from = dict.fromkeys(by_name, 0.0)
        self._last_discard = dict.fromkeys(by_name, 0)

    def has_room(self, tier: Tier, nbytes: int) -> bool:
        return self._used[tier.name] + nbytes <= tier.capacity

    def write_ends(self, buffer: int, tier: Tier, ready: float) -> float:
        return max(self._idle_from[tier.name], ready) + self._size[buffer] / tier.write_rate

    def store(self, buffer: int, tier: Tier, ready: float) -> int:
        """Returns the first slot from which the tier is sure to have room."""
        self._idle_from[tier.name] = self.write_ends(buffer, tier, ready)
        self._used[tier.name] += self._size[buffer]
        self._ever_used[tier.name] += self._size[buffer]
        self.copies[buffer] = tier
        return 0 if self._ever_used[tier.name] <= tier.capacity else self._last_discard[tier.name]

    def discard(self, buffer: int, slot: int) -> None:
        tier = self.copies.pop(buffer)
        self._used[tier.name] -= self._size[buffer]
        self._last_discard[tier.name] = slot


class DroppedRuns:
    """Connected runs of dropped buffers, as a union-find with the seconds to rebuild each run.

    Pricing a drop by its neighbours' runs spaces the kept buffers evenly (Kirisame et al.,
    Dynamic Tensor Rematerialization, ICLR 2021).
    """

    def __init__(self) -> None:
        self._run_of: dict[int, int] = {}
        self._own_seconds: dict[int, float] = {}
        self._dependents: dict[int, list[int]] = defaultdict(list)
        self._parent: list[int] = []
        self._seconds: list[float] = []

    def seconds_around(self, buffer: int, sources: tuple[int, ...]) -> float:
        return max(0.0, sum(map(self._seconds.__getitem__, self._runs_around(buffer, sources))))

    def drop(self, buffer: int, sources: tuple[int, ...], seconds: float) -> None:
        around = self._runs_around(buffer, sources)
        merged = self._run_of[buffer] = len(self._parent)
        self._own_seconds[buffer] = seconds
        self._parent.append(merged)
        self._seconds.append(seconds + sum(self._seconds[run] for run in around))
        for run in around:
            self._parent[run] = merged
        for source in sources:
            self._dependents[source].append(buffer)

    def depend_on(self, buffer: int) -> bool:
        """Returns whether a dropped buffer would be recomputed from this one."""
        return not self._run_of.keys().isdisjoint(self._dependents.get(buffer, ()))

    def rebuilt(self, buffer: int) -> None:
        if buffer in self._run_of:
            self._seconds[self._root(self._run_of.pop(buffer))] -= self._own_seconds[buffer]

    def _runs_around(self, buffer: int, sources: tuple[int, ...]) -> set[int]:
        neighbours = (*sources, *self._dependents.get(buffer, ()))
        return {self._root(self._run_of[b]) for b in neighbours if b in self._run_of}

    def _root(self, run: int) -> int:
        parent = self._parent
        while parent[run] != run:
            parent[run] = parent[parent[run]]
            run = parent[run]
        return run


class EvictionCosts:
    def __init__(self, problem: Problem, policy: Policy, resident: Container[int]) -> None:
        self._problem, self._policy, self._resident = problem, policy, resident
        self.tiers = TierUsage(problem)
        self.dropped = DroppedRuns()

    def offload(self, buffer: int, ready: float, now: float) -> Eviction:
        """Returns the price of offloading a buffer, whose store can have run since `ready`."""
        policy, nbytes = self._policy, self._problem.size[buffer]
        bias, exposure = policy.bias.get(buffer, _NEUTRAL)[0], policy.exposure
        if policy.reloading and self.dropped.depend_on(buffer):
            exposure += policy.reloading
        if copy := self.tiers.copies.get(buffer):
            return bias * _loading(copy, nbytes, exposure), None
        best = IMPOSSIBLE
        for tier in self._problem.device.tiers if policy.offload else ():
            if self.tiers.has_room(tier, nbytes):
                stall = max(0.0, self.tiers.write_ends(buffer, tier, ready) - now)
                storing = stall + nbytes * (tier.drag + tier.wear)
                if (seconds := bias * (storing + _loading(tier, nbytes, exposure))) < best[0]:
                    best = seconds, tier
        return best

    def drop(self, buffer: int, next_use: int, last_use: int) -> float:
        """Returns the price of recomputing a buffer for its next use."""
        return inf if buffer in self.tiers.copies else self.recompute(buffer, next_use, last_use)

    def recompute(self, buffer: int, next_use: int, last_use: int) -> float:
        """Returns that price as if the buffer had no copy."""
        if not self._policy.recompute or self._problem.rebuildable_until[buffer] < last_use:
            return inf
        seconds, sources = self._problem.recipe(buffer, next_use)
        seconds += self._policy.crowding * self.dropped.seconds_around(buffer, sources)
        for source in sources if self._policy.reloading else ():
            if source not in self._resident and (tier := self.tiers.copies.get(source)):
                seconds += self._policy.reloading * self._problem.size[source] / tier.read_rate
        return seconds * self._policy.bias.get(buffer, _NEUTRAL)[1]


def _loading(tier: Tier, nbytes: int, exposure: float) -> float:
    return tier.latency + nbytes * (tier.drag + exposure / tier.read_rate)

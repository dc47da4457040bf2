"""Walks the ops once, and evicts the cheapest buffers whenever memory runs out.

The result says only what must be in memory when. `transfers.py` then moves stores and loads as
early as they can go, and frees each buffer right after its last use.
"""

import heapq
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from snugfit.cost import Tier
from snugfit.planner.eviction import Eviction, EvictionCosts, Policy
from snugfit.planner.problem import FOREVER, Problem

_MOST_RUNS_PER_OP = 8  # a plan that recomputes more than this is thrashing
_STALE_SCORE = 1.1  # how far a score may have drifted from the best before it is queued again


@dataclass(slots=True)
class ResidentRange:
    """One unbroken stretch of a buffer in memory.

    Slot `k` is the moment just before run `k`. A range covers the runs `start` to `end - 1`.
    """

    buffer: int
    start: int
    end: int
    valid_from: int  # the first slot at which a store could read it
    made_at: float  # seconds, roughly
    loaded_from: Tier | None = None
    stored_to: Tier | None = None
    overwritten: bool = False
    outlives_plan: bool = False


@dataclass
class Schedule:
    budget: int
    runs: list[int] = field(default_factory=list)  # ops, with their recomputations
    intervals: list[ResidentRange] = field(default_factory=list)
    discards: list[tuple[int, int]] = field(default_factory=list)  # slot, buffer
    duplicates: dict[int, int] = field(default_factory=dict)  # run: bytes that it makes in vain


class _StuckError(Exception):
    pass


def sweep(problem: Problem, budget: int, policy: Policy, spare: float = inf) -> Schedule | None:
    """Returns None if this policy breaks the budget, or recomputes for over `spare` seconds."""
    try:
        return _Sweep(problem, budget, policy, spare).walk()
    except _StuckError:
        return None


class _Sweep:
    def __init__(self, problem: Problem, budget: int, policy: Policy, spare: float) -> None:
        self.problem, self.budget, self.policy = problem, budget, policy
        self.schedule = Schedule(budget)
        self.last_use = _with_checkpoints(problem, policy.checkpoints)
        self.position = 0
        self.now = 0.0
        self.spare = spare
        self.used = 0
        self.resident: dict[int, ResidentRange] = {}
        self.pricing = EvictionCosts(problem, policy, self.resident)
        self.wanted = [0] * len(problem.size)  # by so many ops that are gathering their inputs
        self.locked = [0] * len(problem.size)  # by so many of those, which have gathered it
        self.undroppable: set[int] = set()  # or two replays could evict each other's results
        # Buffers past their last use linger, oldest first, in case a recomputation wants them.
        self.lingering: dict[int, None] = {}
        self.left_at: dict[int, int] = {}  # the slot at which a buffer was last evicted
        self.unscored: set[int] = set()
        self.scores: dict[int, float] = {}
        self.candidates: list[tuple[float, int]] = []

    def walk(self) -> Schedule:
        problem = self.problem
        for buffer in problem.graph.resident:
            self._admit(buffer, start=0, valid_from=0)
        for buffer in {*problem.graph.resident, *self.pricing.tiers.copies}:
            self._touched(buffer)
        for self.position, op in enumerate(problem.order):
            if self.position in self.policy.early:
                self._rebuild_inputs(self.policy.early[self.position])
            self._gather_and_run(op)
        for buffer, interval in self.resident.items():
            interval.outlives_plan = problem.last_use[buffer] == FOREVER
        # An operand may be loaded, and be evicted again for a replay before anything has read it.
        self.schedule.intervals = [
            it
            for it in self.schedule.intervals
            if not it.loaded_from or it.end > it.start or it.outlives_plan
        ]
        return self.schedule

    def _rebuild_inputs(self, op: int) -> None:
        problem = self.problem
        for buffer in problem.reads[op]:
            was_made = problem.writer.get(buffer, -1) < problem.order[self.position]
            may_rebuild = was_made and problem.rebuildable_until[buffer] >= self.position
            if may_rebuild and self._is_lost(buffer):
                self._gather_and_run(problem.writer[buffer], is_replay=True)

    def _gather_and_run(self, goal: int, is_replay: bool = False) -> None:
        """Runs an op and the replays that it needs. Uses no recursion, as chains can be long."""
        problem = self.problem
        stack: list[tuple[int, list[int]]] = []

        def push(op: int) -> None:
            # The deepest recomputation goes first, so that little is held while it runs.
            missing = problem.reads[op]
            if len(missing) > 1:
                missing = sorted(
                    missing, key=lambda b: (self._is_lost(b), problem.writer.get(b, 0))
                )
            for buffer in missing:
                self.wanted[buffer] += 1
                if buffer in self.lingering:
                    del self.lingering[buffer]
                    self.unscored.add(buffer)
            stack.append((op, list(missing)))

        push(goal)
        while stack:
            op, missing = stack[-1]
            if missing and self._is_lost(missing[-1]):
                writer = problem.writer.get(missing[-1])
                if writer is None or not problem.graph.ops[writer].replayable:
                    raise _StuckError
                push(writer)
            elif not missing:
                self._make_room_under(stack, problem.growth[op])
                stack.pop()
                self._run(op, is_goal=not (stack or is_replay))
            else:
                if missing[-1] not in self.resident:
                    self._make_room_under(stack, problem.size[missing[-1]])
                    self._load(missing[-1])
                self.locked[missing.pop()] += 1

    def _make_room_under(self, stack: list[tuple[int, list[int]]], nbytes: int) -> None:
        """Makes room for the last op, if need be by offloading what the others have gathered."""
        try:
            self._make_room(nbytes)
        except _StuckError:
            if len(stack) == 1 or not self.policy.offload:
                raise
            for op, missing in stack[:-1]:
                gathered = [buffer for buffer in self.problem.reads[op] if buffer not in missing]
                missing[:0] = gathered
                for buffer in gathered:
                    self.locked[buffer] -= 1
                self.unscored.update(gathered)
                self.undroppable.update(gathered)
            self._make_room(nbytes)

    def _is_lost(self, buffer: int) -> bool:
        return buffer not in self.resident and buffer not in self.pricing.tiers.copies

    def _load(self, buffer: int) -> None:
        slot = len(self.schedule.runs)
        self._admit(buffer, slot, slot).loaded_from = self.pricing.tiers.copies[buffer]

    def _run(self, index: int, is_goal: bool) -> None:
        problem, runs = self.problem, self.schedule.runs
        self.spare -= 0 if is_goal else problem.seconds[index]
        if self.spare < 0 or len(runs) > _MOST_RUNS_PER_OP * len(problem.graph.ops):
            raise _StuckError
        run = len(runs)
        runs.append(index)
        self.now += problem.seconds[index]
        self.position += is_goal
        for buffer in problem.reads[index]:
            self.locked[buffer] -= 1
            self.wanted[buffer] -= 1
            self.resident[buffer].end = run + 1
        for buffer in problem.graph.ops[index].writes:
            old = problem.graph.buffers[buffer].overwrites
            if old is not None:
                self._remove(old).overwritten = True
            if buffer not in self.resident:
                self._admit(buffer, start=run + (old is not None), valid_from=run + 1)
                self.pricing.dropped.rebuilt(buffer)
                self._touched(buffer)
                continue
            self.resident[buffer].end = run + 1
            if old is None:
                wasted = self.schedule.duplicates.get(run, 0) + problem.size[buffer]
                self.schedule.duplicates[run] = wasted
        for buffer in problem.reads[index]:
            self._touched(buffer)

    def _admit(self, buffer: int, start: int, valid_from: int) -> ResidentRange:
        interval = ResidentRange(buffer, start, valid_from, valid_from, self.now)
        self.resident[buffer] = interval
        self.schedule.intervals.append(interval)
        self.used += self.problem.size[buffer]
        return interval

    def _remove(self, buffer: int) -> ResidentRange:
        self.used -= self.problem.size[buffer]
        self.lingering.pop(buffer, None)
        self.scores.pop(buffer, None)
        return self.resident.pop(buffer)

    def _touched(self, buffer: int) -> None:
        """Files a buffer as a candidate for eviction, or as dead."""
        if self.last_use[buffer] >= self.position or self.wanted[buffer]:
            if self.problem.movable[buffer]:
                self.unscored.add(buffer)
            return
        if buffer in self.pricing.tiers.copies:
            self.pricing.tiers.discard(buffer, len(self.schedule.runs))
            self.schedule.discards.append((len(self.schedule.runs), buffer))
        if buffer in self.resident:
            self.scores.pop(buffer, None)
            self.lingering[buffer] = None

    def _make_room(self, nbytes: int) -> None:
        if self.policy.slack:
            with suppress(_StuckError):
                self._shrink_to(int(self.budget * (1 - self.policy.slack)) - nbytes)
        while self.used + nbytes > self.budget:
            try:
                self._shrink_to(self.budget - nbytes)
            except _StuckError:
                if not (self.policy.discards and self._discard_a_copy()):
                    raise
                self.unscored.update(self.resident)

    def _discard_a_copy(self) -> bool:
        """Makes room in a tier, at the price of a recomputation. Returns whether it could."""
        problem, pricing, prices = self.problem, self.pricing, []
        for buffer in pricing.tiers.copies.keys() - self.resident.keys() - self.undroppable:
            is_stored = self.left_at.get(buffer, -1) < len(self.schedule.runs)
            if is_stored and problem.size[buffer] and not self.wanted[buffer]:
                next_use = self._next_use(buffer)
                seconds = pricing.recompute(buffer, next_use, max(next_use, self.last_use[buffer]))
                prices.append((seconds / problem.size[buffer], buffer, next_use))
        price, buffer, next_use = min(prices, default=(inf, 0, 0))
        if price == inf:
            return False
        pricing.tiers.discard(buffer, len(self.schedule.runs))
        self.schedule.discards.append((len(self.schedule.runs), buffer))
        own_seconds, sources = problem.recipe(buffer, next_use)
        pricing.dropped.drop(buffer, sources, own_seconds)
        return True

    def _shrink_to(self, limit: int) -> None:
        size = self.problem.size
        while self.lingering and self.used > limit:
            self._remove(next(iter(self.lingering)))
        while (excess := self.used - limit) > 0:
            victims: list[int] = []
            try:
                while excess > 0:
                    victims.append(self._cheapest())
                    excess -= size[victims[-1]]
            except _StuckError:
                self.unscored.update(victims)
                raise
            # A large victim can make the smaller ones before it unnecessary.
            evicted = False
            for victim in reversed(victims):
                if size[victim] <= -excess:
                    excess += size[victim]
                    self.unscored.add(victim)
                else:
                    evicted |= self._evict(victim)
            if not evicted:
                raise _StuckError

    def _cheapest(self) -> int:
        """Takes the candidate with the lowest score. Scores mostly rise, so they update lazily."""
        for buffer in self.unscored:
            if buffer in self.resident and not self.locked[buffer] and buffer not in self.lingering:
                self._queue(buffer, self._score(buffer))
        self.unscored.clear()
        while self.candidates:
            queued, buffer = heapq.heappop(self.candidates)
            if self.scores.get(buffer) != queued:
                continue
            del self.scores[buffer]
            if self.locked[buffer]:
                continue  # it is scored again once its op has run
            score = self._score(buffer)
            rival = self.candidates[0][0] if self.candidates else inf
            if score < inf and score <= max(queued, rival) * _STALE_SCORE:
                return buffer
            self._queue(buffer, score)
        raise _StuckError

    def _queue(self, buffer: int, score: float) -> None:
        if score < inf:
            self.scores[buffer] = score
            heapq.heappush(self.candidates, (score, buffer))

    def _next_use(self, buffer: int) -> int:
        if self.wanted[buffer]:
            return self.position
        uses = self.problem.uses[buffer]
        index = bisect_left(uses, self.position)
        return uses[index] if index < len(uses) else max(self.position, self.last_use[buffer])

    def _best_eviction(self, buffer: int, next_use: int) -> Eviction:
        offload = self.pricing.offload(buffer, self.resident[buffer].made_at, self.now)
        if buffer in self.undroppable:
            return offload
        drop = self.pricing.drop(buffer, next_use, max(next_use, self.last_use[buffer]))
        return (drop, None) if drop <= offload[0] else offload

    def _score(self, buffer: int) -> float:
        """Seconds lost for each byte freed and each op that it stays freed."""
        nbytes, next_use = self.problem.size[buffer], self._next_use(buffer)
        if not nbytes or not self.problem.movable[buffer]:
            return inf
        distance: float = (next_use - self.position + 0.1) ** self.policy.reach
        seconds, _ = self._best_eviction(buffer, next_use)
        return (seconds + 1e-12) / (nbytes * distance)

    def _evict(self, buffer: int) -> bool:
        next_use = self._next_use(buffer)
        seconds, tier = self._best_eviction(buffer, next_use)
        if seconds == inf:  # an earlier victim took the last room in a tier
            return False
        interval, self.left_at[buffer] = self._remove(buffer), len(self.schedule.runs)
        if tier:
            interval.stored_to, interval.end = tier, len(self.schedule.runs)
            has_room_from = self.pricing.tiers.store(buffer, tier, interval.made_at)
            interval.valid_from = max(interval.valid_from, has_room_from)
        elif buffer not in self.pricing.tiers.copies:
            own_seconds, sources = self.problem.recipe(buffer, next_use)
            self.pricing.dropped.drop(buffer, sources, own_seconds)
        return True


def _with_checkpoints(problem: Problem, checkpoints: frozenset[int]) -> list[int]:
    """Returns last uses, with each checkpoint alive for as long as anything made from it."""
    last_use = list(problem.last_use)
    for op in reversed(problem.graph.ops) if checkpoints else ():
        for source in checkpoints.intersection(op.reads) if op.replayable else ():
            last_use[source] = max([last_use[source], *(last_use[b] for b in op.writes)])
    return last_use

"""Tries policies of eviction on one order of ops, and keeps the plan with the lowest price."""

import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from math import ceil, inf
from operator import itemgetter

from snugfit.cost import Device, simulate
from snugfit.graph import Kind, Phase
from snugfit.planner.eviction import Policy
from snugfit.planner.layers import shortened
from snugfit.planner.plan import Plan
from snugfit.planner.problem import Problem
from snugfit.planner.sweep import sweep
from snugfit.planner.transfers import lower

METHODS = ("offload", "recompute")

# Effort is counted in ops swept and not by a clock, so that planning is deterministic.
_SECONDS_PER_OP = 40e-6
_GOOD_ENOUGH = 1.005  # times the price of the ops alone
_AS_PREDICTED = 1.0075  # times the price that a few layers predict for all
_SLACKS = 0.2, 0.4, 0.07  # paged buffers would fill memory, and leave no room to read ahead
_FOR_TIGHT_BUDGETS = (
    Policy(exposure=0.3),
    Policy(exposure=0.3, reloading=0.5),
    Policy(exposure=0.3, crowding=1.0, reach=0.3, reloading=0.5),
    Policy(exposure=1.0, crowding=1.0, reach=2.0, reloading=0.5),
    Policy(recompute=False, reach=2.0),
)
# Room in a tier is scarce for these, so they keep it for what is dearest to recompute.
_FOR_FULL_TIERS = tuple(
    Policy(exposure=64.0, crowding=crowding, reloading=0.5, discards=True) for crowding in (0.25, 1)
)


def best_plan(
    problem: Problem, budget: int, methods: Collection[str], effort: float
) -> Plan | None:
    """Returns the best plan that about `effort` seconds find."""
    search, attempts = _Search(problem, budget), _attempts_in(effort, problem)
    portfolio = search.portfolio(methods)
    # With pages, each policy has much to evict, so none is tried beyond the effort.
    tries = min(attempts, len(portfolio)) if search.is_paged else len(portfolio)
    if attempts > 1 or (_has_both(portfolio[0]) and not search.is_paged):
        search.start_on_few_layers(methods, tries)
    search.explore(methods, attempts)
    return search.plan


def best_tight_plan(
    problem: Problem, budget: int, effort: float, most_recomputed: float
) -> Plan | None:
    """Returns the best plan of a few policies for tight budgets, and of `effort` seconds of
    variations if any has one. `most_recomputed` is in times the seconds of the ops."""
    search = _Search(problem, budget, most_recomputed)
    search.explore_tight(_attempts_in(effort, problem))
    return search.plan


def attempt(
    problem: Problem, budget: int, policy: Policy, spare: float = inf
) -> tuple[float, Plan] | None:
    """Returns the price and the plan of one policy, which may recompute for `spare` seconds."""
    schedule = sweep(problem, budget, policy, spare)
    if schedule is None:
        return None
    steps, peak = lower(problem, schedule)
    outcome = simulate(problem.graph, steps, problem.device)
    return outcome.price, Plan(problem.graph, steps, peak, outcome.seconds)


def fixed_policies(device: Device, methods: Collection[str]) -> Iterator[Policy]:
    """Yields the fixed policies for these methods, the most promising first."""
    offload = "offload" in methods and bool(device.tiers)
    recompute = "recompute" in methods
    if offload and recompute:
        yield Policy(exposure=0.3)
    if offload:
        yield Policy(recompute=False, reach=2.0)
    if offload and recompute:
        yield from (Policy(exposure=x, reach=r) for r in (1.0, 0.3) for x in (0.0, 1.0))
        yield Policy(exposure=0.3, reach=2.0, crowding=1.0)
    if recompute:
        for crowding, reach in (0.25, 1.0), (1.0, 1.0), (0.05, 0.3), (1.0, 0.3), (0.25, 2.0):
            yield Policy(offload=False, crowding=crowding, reach=reach)
    if not recompute:
        yield Policy(offload, recompute)


def _attempts_in(seconds: float, problem: Problem) -> float:
    return seconds / (_SECONDS_PER_OP * (len(problem.graph.ops) + 10))


def _has_both(policy: Policy) -> bool:
    return policy.offload and policy.recompute


class _Search:
    def __init__(self, problem: Problem, budget: int, most_recomputed: float = inf) -> None:
        self._problem, self._budget = problem, budget
        self._ideal = sum(problem.seconds[op] for op in problem.order)
        self._enough = _GOOD_ENOUGH * self._ideal  # a price that ends the search
        self._spare = most_recomputed * self._ideal if self._ideal else inf
        self.is_paged = any(buffer.kind is Kind.PAGED for buffer in problem.graph.buffers)
        self._fixed: list[tuple[Policy, float]] = []  # tried, and the price of each
        self._price, self._policy = inf, Policy()
        self.plan: Plan | None = None

    def portfolio(self, methods: Collection[str]) -> list[Policy]:
        policies = list(fixed_policies(self._problem.device, methods))
        slacks = _SLACKS if self.is_paged else ()
        return [*(replace(policies[0], slack=slack) for slack in slacks), *policies]

    def start_on_few_layers(self, methods: Collection[str], attempts: float) -> None:
        """Compares policies on a few of many identical layers, and tries the winner on them all.

        The search is over as soon as a plan is about as good as those few layers predict.
        """
        if not (short := shortened(self._problem, self._budget)):
            return
        trial = _Search(short.problem, short.budget)
        trial.explore(methods, attempts)
        if trial.plan:
            self._run(trial._winners(), inf)
            predicted = self._ideal + (trial._price - trial._ideal) / short.scale
            if predicted <= _AS_PREDICTED * self._price:  # or depth helps, and others may gain more
                self._enough = _AS_PREDICTED * predicted

    def explore(self, methods: Collection[str], attempts: float) -> None:
        """Tries the portfolio and its mutations. With both methods, also each one's own."""
        portfolio = self.portfolio(methods)
        self._run(chain(portfolio, self._mutations(portfolio, attempts - len(portfolio))), attempts)
        if _has_both(portfolio[0]) and self.plan:
            for method in ("offload",) if self.is_paged else METHODS:
                self._run(self.portfolio([method]), attempts)

    def explore_tight(self, attempts: float) -> None:
        """Tries the policies for tight budgets, then random ones, and then mutations."""
        self._run(_FOR_TIGHT_BUDGETS, inf)
        if not self.plan:
            self._run(_FOR_FULL_TIERS, inf)
        if self.plan:
            rng = random.Random(0)
            self._run((_random_policy(rng) for _ in range(int(attempts / 2))), inf)
            self._run(self._mutations(_FOR_TIGHT_BUDGETS, attempts / 2), inf)

    def _winners(self) -> list[Policy]:
        """Returns the best policy, and any with other methods that is about as good: more methods
        must never give a slower plan."""
        found: dict[tuple[bool, bool], Policy] = {}
        for policy, price in sorted(self._fixed, key=itemgetter(1)):
            if price <= _AS_PREDICTED * self._price:
                found.setdefault((policy.offload, policy.recompute), policy)
        return list(found.values())

    def _run(self, policies: Iterable[Policy], attempts: float) -> None:
        """Tries that many policies, and then more until one has given a plan."""
        has_plan = False
        for tried, policy in enumerate(policies, 1):
            if self._price <= self._enough:
                return
            has_plan |= self._try(policy)
            if has_plan and tried >= attempts:
                return

    def _try(self, policy: Policy) -> bool:
        if known := [price < inf for other, price in self._fixed if other == policy]:
            return known[0]
        spare = min(self._spare, _GOOD_ENOUGH * self._price - self._ideal)  # or it cannot win
        found = attempt(self._problem, self._budget, policy, spare)
        if not (policy.bias or policy.checkpoints):
            self._fixed.append((policy, found[0] if found else inf))
        if found and found[0] <= self._price:
            (self._price, self.plan), self._policy = found, policy
        return bool(found)

    def _mutations(self, portfolio: Sequence[Policy], count: float) -> Iterator[Policy]:
        """Yields seeded variations, mostly of the best policy so far."""
        problem, rng, ops = self._problem, random.Random(0), self._problem.graph.ops
        buffers = enumerate(problem.graph.buffers)  # a streamed one must not outlive its uses
        movable = [at for at, buffer in buffers if buffer.kind.movable and not buffer.tier]
        backward = [p for p, op in enumerate(problem.order[:-1]) if ops[op].phase is Phase.BACKWARD]
        backward = [p for p in backward if not ops[problem.order[p]].ordered]
        offload, recompute = portfolio[0].offload, portfolio[0].recompute
        for _ in range(ceil(count) if movable else 0):
            start = self._policy if self.plan and rng.random() < 0.8 else rng.choice(portfolio)
            policy = _mutated(replace(start, offload=offload, recompute=recompute), movable, rng)
            if backward and recompute and rng.random() < (0.1 if self.plan else 0.5):
                position = rng.choice(backward)
                later = rng.choice(problem.order[position + 1 : position + 4])
                policy = replace(policy, early={**policy.early, position: later})
            yield policy


def _random_policy(rng: random.Random) -> Policy:
    """Returns random weights: in a tight budget, small changes give very different plans."""
    exposure, crowding, reach, reloading = (2 ** rng.uniform(-2, 1) for _ in range(4))
    return Policy(exposure=exposure / 2, crowding=crowding, reach=reach, reloading=reloading / 2)


def _mutated(policy: Policy, movable: list[int], rng: random.Random) -> Policy:
    bias, checkpoints = dict(policy.bias), policy.checkpoints
    for buffer in rng.choices(movable, k=rng.randint(1, 3 + len(movable) // 20)):
        if rng.random() < 0.2:
            checkpoints ^= {buffer}
        else:
            bias[buffer] = (10 ** rng.uniform(-2, 2), 10 ** rng.uniform(-2, 2))
    return replace(policy, bias=bias, checkpoints=checkpoints)

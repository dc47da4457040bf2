"""From a graph and a budget to a proved plan: chooses the order of ops, and the least budget."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial

from snugfit.cost import Device, simulate
from snugfit.graph import Graph
from snugfit.graph.lifetimes import least_peak, live_bytes, peak_without_evictions
from snugfit.graph.occupancy import MEMORY, levels, live_ranges
from snugfit.planner.checker import PlanError, check
from snugfit.planner.eviction import Policy
from snugfit.planner.order import choose_order
from snugfit.planner.plan import Plan
from snugfit.planner.policies import METHODS, attempt, best_plan, best_tight_plan, fixed_policies
from snugfit.planner.problem import Problem

_WORTH_REORDERING = 1.03  # a warm step can run forward ops at once only in eager's order
_MOST_RECOMPUTED = 1.0  # times the seconds of a step's loops; past that, streaming does better
_LEAST_PRECISION = 256  # the least budget is found to one part in this many


def plan_within(
    graph: Graph,
    budget: int,
    device: Device,
    methods: Collection[str] = METHODS,
    effort: float = 1.0,
) -> Plan | None:
    """Returns a checked plan within `budget` bytes, or None if none was found.

    `effort` is roughly the seconds to spend on a better plan once there is one.
    """
    if peak_without_evictions(graph) <= budget:
        nothing = Policy(offload=False, recompute=False)
        found = attempt(Problem(graph, list(graph.pending), device), budget, nothing)
        if found and found[1].planned_peak <= budget:  # it also counts what is dead at its start
            return _proved(found[1], budget, device)
    lean = cache(partial(choose_order, graph))
    plan = _best_order(graph, lean, budget, device, methods, effort)
    if plan is None and least_peak(graph, lean()) <= budget:
        # A greedy search can miss at one budget and succeed at a smaller one.
        plan = _tightest(graph, lean(), device, methods)
    return _proved(plan, budget, device) if plan and plan.planned_peak <= budget else None


def plan_in_order(graph: Graph, budget: int, device: Device, effort: float = 0.0) -> Plan | None:
    """Returns a checked plan from a few policies for tight budgets, and `effort` seconds of
    variations on them. Gives up if none of those policies has a plan."""
    problem = Problem(graph, list(graph.pending), device)
    plan = best_tight_plan(problem, budget, effort, _MOST_RECOMPUTED)
    return _proved(plan, budget, device) if plan and plan.planned_peak <= budget else None


def least_plan(
    graph: Graph, device: Device, methods: Collection[str] = METHODS, effort: float = 1.0
) -> Plan:
    """Returns a checked plan with the lowest peak found. `plan_within` succeeds from that peak
    up."""
    order = choose_order(graph)
    tightest = _tightest(graph, order, device, methods)
    budget = tightest.planned_peak
    quicker = _best_order(graph, lambda: order, budget, device, methods, effort) or tightest
    seconds = simulate(graph, quicker.steps, device).seconds
    return _proved(replace(quicker, planned_peak=budget, seconds=seconds), budget, device)


def faster(old: Plan, new: Plan, budget: int, device: Device) -> Plan:
    """Returns `new` if it is faster than `old`, which is for the same ops at other costs."""
    kept = carried_over(old, new.graph, budget, device)
    if not kept:
        return new
    return min(kept, new, key=lambda plan: simulate(new.graph, plan.steps, device).price)


def carried_over(old: Plan, graph: Graph, budget: int, device: Device) -> Plan | None:
    """Returns the steps of `old` for the same ops at other costs or sizes, if they are within
    `budget`."""
    if (len(old.graph.ops), *old.graph[2:]) != (len(graph.ops), *graph[2:]):
        return None
    if [b[1:3] for b in old.graph.buffers] != [b[1:3] for b in graph.buffers]:
        return None
    if any(a[1:4] != b[1:4] for a, b in zip(old.graph.ops, graph.ops, strict=True)):
        return None
    peak = max(levels(live_ranges(graph, old.steps), len(old.steps))[MEMORY], default=0)
    seconds = simulate(graph, old.steps, device).seconds
    try:
        return _proved(Plan(graph, old.steps, peak, seconds), budget, device)
    except PlanError:  # a workspace has turned out larger
        return None


def bottleneck(graph: Graph) -> int:
    """Returns the op that needs the most memory when everything that can move is out of its way."""
    needs = live_bytes(graph, graph.pending, evict_idle=True)
    return graph.pending[needs.index(max(needs))]


def _proved(plan: Plan, budget: int, device: Device) -> Plan:
    # A tier that has shrunk keeps what an earlier plan put there.
    held: Counter[str] = Counter()
    for buffer, name in plan.graph.stored:
        held[name] += plan.graph.buffers[buffer].nbytes
    for present in map(plan.graph.buffers.__getitem__, plan.graph.resident):
        held[present.tier or ""] += present.streamed
    check(plan, budget, {tier.name: max(tier.capacity, held[tier.name]) for tier in device.tiers})
    return plan


def _best_order(
    graph: Graph,
    lean: Callable[[], list[int]],
    budget: int,
    device: Device,
    methods: Collection[str],
    effort: float,
) -> Plan | None:
    """Returns a plan in eager's order, unless only the `lean` one fits or it is clearly faster."""

    def plan_in(order: list[int]) -> Plan | None:
        fits = least_peak(graph, order) <= budget
        return best_plan(Problem(graph, order, device), budget, methods, effort) if fits else None

    kept = plan_in(eager := list(graph.pending))
    ideal = sum(map(device.seconds, graph.ops[graph.done :]))
    if (kept and kept.seconds <= _WORTH_REORDERING * ideal) or lean() == eager:
        return kept
    other = plan_in(lean())
    is_better = other and (not kept or _WORTH_REORDERING * other.seconds < kept.seconds)
    return other if is_better else kept


def _tightest(graph: Graph, order: list[int], device: Device, methods: Collection[str]) -> Plan:
    """Bisects on the budget. Uses no measured time, so that its answer holds in any process."""
    unmeasured = graph._replace(ops=tuple(op._replace(seconds=None) for op in graph.ops))
    tiers = tuple(
        replace(tier, write_rate=1e9, read_rate=1e9, latency=1e-4, drag=0.0, wear=0.0)
        for tier in device.tiers
    )
    problem = Problem(unmeasured, order, Device(1e11, 1e10, 1e-5, tiers))

    def within(budget: int) -> Plan | None:
        attempts = (attempt(problem, budget, policy) for policy in fixed_policies(device, methods))
        return next((found[1] for found in attempts if found), None)

    low = least_peak(graph, order)
    best = within(low) or within(2 * sum(problem.size) + max(problem.growth))
    if best is None:
        raise ValueError("the graph reads a buffer that is neither kept nor recomputable")
    high = best.planned_peak
    while high - low > max(1, high // _LEAST_PRECISION):
        middle = (low + high) // 2
        if plan := within(middle):
            best, high = plan, plan.planned_peak
        else:
            low = middle
    return replace(best, graph=graph, seconds=simulate(graph, best.steps, device).seconds)

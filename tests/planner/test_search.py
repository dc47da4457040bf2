"""Properties of plans, on seeded random graphs."""

import random
from dataclasses import replace

import pytest
from graphs import (
    INSTANT,
    best_possible_seconds,
    budget_between,
    device,
    paged_graph,
    training_graph,
)

from snugfit.cost import Device, Tier, simulate
from snugfit.graph import Buffer, Graph, Kind, Load, Op, Phase, Run, Store, Wait
from snugfit.graph.lifetimes import plain_peak
from snugfit.planner import bottleneck, check, least_plan, plan_within, with_headroom
from snugfit.planner.eviction import Policy
from snugfit.planner.policies import attempt
from snugfit.planner.problem import Problem

METHODS = [("offload", "recompute"), ("offload",), ("recompute",)]


@pytest.mark.parametrize("seed", range(120))
def test_every_plan_passes_the_checker(seed):
    rng = random.Random(seed)
    graph, methods = training_graph(seed, rng.randint(2, 40)), rng.choice(METHODS)
    room = rng.choice([10**9, 10**9, 60, 15])
    machine = device(room, rng.choice([2, 20, 200]), latency=rng.choice([0, 0.05, 1]))
    least = least_plan(graph, machine, methods, effort=0)
    budget = rng.randint(least.planned_peak, max(least.planned_peak, plain_peak(graph)))

    plan = plan_within(graph, budget, machine, methods, effort=0.01)

    check(least, least.planned_peak, {"disk": room})
    check(plan, budget, {"disk": room})
    assert "offload" in methods or not plan.bytes_offloaded
    assert "recompute" in methods or not plan.ops_recomputed


@pytest.mark.parametrize("seconds_per_byte", [0.05, None], ids=["with a disk", "recompute only"])
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(s, marks=pytest.mark.slow) for s in range(12, 150))]
)
def test_plans_are_within_a_tenth_of_the_best_possible(seed, seconds_per_byte):
    graph = training_graph(seed, 6 if seconds_per_byte else 8, odd_ops=False)
    budget = budget_between(graph, random.Random(seed).uniform(0, 0.8))
    machine = device(rate=INSTANT, drag=seconds_per_byte) if seconds_per_byte else Device(1, 1)

    best = best_possible_seconds(graph, budget, seconds_per_byte)
    plan = plan_within(graph, budget, machine, effort=0.3)

    if best is not None:
        assert plan.seconds <= 1.1 * best
    elif plan:  # the solver does not reorder ops
        check(plan, budget)


@pytest.mark.parametrize("seed", range(10))
def test_a_graph_that_fits_is_left_alone(seed):
    graph = training_graph(seed, 20)
    plan = plan_within(graph, plain_peak(graph), device())
    assert [step.op for step in plan.steps if isinstance(step, Run)] == [*range(len(graph.ops))]
    assert not plan.bytes_offloaded


@pytest.mark.parametrize("seed", range(10))
def test_there_is_no_plan_below_the_largest_op(seed):
    graph = training_graph(seed, 20, odd_ops=False)
    op = graph.ops[bottleneck(graph)]
    own = op.workspace + sum(graph.buffers[b].nbytes for b in {0, *op.reads, *op.writes})
    assert plan_within(graph, own - 1, device()) is None


def test_planning_is_deterministic():
    graph = training_graph(1, 60)
    first, second = (
        plan_within(graph, budget_between(graph, 0.3), device(), effort=0.1) for _ in "12"
    )
    assert first.steps == second.steps


def chain(layers, nbytes, seconds):
    """Each layer saves its result."""
    buffers = [Buffer(0, Kind.INPUT), *(Buffer(nbytes) for _ in range(layers))]
    ops = [Op("layer", (n,), (n + 1,), seconds=seconds, replayable=True) for n in range(layers)]
    ops.append(Op("loss", (layers,), phase=Phase.RETURN, seconds=0))
    ops += [Op("back", (n,), phase=Phase.BACKWARD, seconds=seconds) for n in range(layers, 0, -1)]
    return Graph(tuple(buffers), tuple(ops), resident=(0,))


def test_transfers_hide_behind_compute():
    graph, machine = chain(30, 10, seconds=1), device(rate=20, drag=0)
    plan = plan_within(graph, 60, machine)
    assert plan.bytes_offloaded >= 240
    assert simulate(graph, plan.steps, machine).seconds == 60


@pytest.mark.parametrize(("rate", "offloads"), [(1000, True), (0.1, False)])
def test_the_cheaper_method_is_chosen(rate, offloads):
    plan = plan_within(chain(30, 10, seconds=1), 120, device(rate=rate, drag=0))
    assert (bool(plan.bytes_offloaded), bool(plan.ops_recomputed)) == (offloads, not offloads)


def test_small_transfers_are_grouped():
    plan = plan_within(chain(200, 1, seconds=1), 100, device(rate=4, latency=1), ("offload",))
    stores = [step for step in plan.steps if isinstance(step, Store)]
    assert len(stores) * 10 <= sum(len(store.buffers) for store in stores)


def test_the_faster_tier_fills_first():
    tiers = Tier("host", 100, 100, 100, drag=0.001), Tier("disk", 1000, 20, 20, drag=0.01)
    plan = plan_within(chain(30, 10, seconds=1), 50, Device(1, 1, tiers=tiers), ("offload",))
    peaks = check(plan, 50, {"host": 100, "disk": 1000})
    assert peaks["host"] == 100
    assert peaks["disk"] >= 150


def test_ops_are_reordered_to_shorten_lifetimes():
    buffers = [Buffer(1, Kind.INPUT), *[Buffer(100)] * 3, *[Buffer(1, Kind.OUTPUT)] * 3]
    ops = [Op("widen", (0,), (n,)) for n in (1, 2, 3)] + [
        Op("sum", (n,), (n + 3,)) for n in (1, 2, 3)
    ]
    graph = Graph(tuple(buffers), tuple(ops), resident=(0,))
    assert plain_peak(graph) == 302
    assert least_plan(graph, Device(1, 1), methods=()).planned_peak == 104


def test_headroom_takes_at_most_half_of_what_is_spare():
    graph = with_headroom(chain(4, 10, seconds=1), {1: 3, 2: 1000}, budget=60)
    assert [op.workspace for op in graph.ops[:4]] == [0, 3, 20, 0]


def test_the_simulator_queues_transfers_and_charges_stalls():
    graph = chain(2, 10, seconds=1)
    steps = [Run(0), Run(1), Store(0, "disk", (1,)), Store(1, "disk", (2,)), Wait(0), Wait(1)]
    steps += [Load(2, "disk", (2,)), Run(3), Wait(2)]
    outcome = simulate(graph, steps, device(rate=5, drag=0, latency=0.5))
    assert (outcome.seconds, outcome.stalled) == (9.5, 6.5)


@pytest.mark.parametrize(("rate", "is_reordered"), [(INSTANT, False), (1, True)])
def test_ops_keep_their_order_unless_another_is_clearly_faster(rate, is_reordered):
    buffers = [Buffer(1, Kind.INPUT), *[Buffer(100)] * 3, *[Buffer(1, Kind.OUTPUT)] * 3]
    ops = [Op("widen", (0,), (n,), seconds=1) for n in (1, 2, 3)]
    ops += [Op("sum", (n,), (n + 3,), seconds=1) for n in (1, 2, 3)]
    graph = Graph(tuple(buffers), tuple(ops), resident=(0,))
    plan = plan_within(graph, 210, device(rate=rate, drag=0))
    order = [step.op for step in plan.steps if isinstance(step, Run)]
    assert (order != sorted(order)) == is_reordered


@pytest.mark.parametrize("seed", range(40))
def test_a_second_method_never_makes_a_plan_slower(seed):
    graph, rng = training_graph(seed, 30, odd_ops=False), random.Random(seed)
    graph = graph._replace(ops=tuple(op._replace(ordered=True) for op in graph.ops))
    budget, machine = budget_between(graph, rng.random()), device(rate=rng.choice([2, 20, 200]))
    both, *single = (plan_within(graph, budget, machine, methods, effort=0) for methods in METHODS)
    assert all(both.seconds <= 1.005 * plan.seconds for plan in single if plan)


def wide_graph(seed):
    """Ops that read several earlier results, which the backward pass reads again in any order."""
    rng, ops = random.Random(seed), []
    buffers = [Buffer(1, Kind.INPUT)]
    for made in range(1, 13):
        buffers.append(Buffer(rng.choice([4, 8, 16])))
        reads = tuple(rng.sample(range(made), min(made, rng.randint(1, 3))))
        ops.append(Op("op", reads, (made,), seconds=rng.choice([0.01, 10.0]), replayable=True))
    for _ in range(8):
        ops.append(Op("node", tuple(rng.sample(range(1, 13), 3)), (), Phase.BACKWARD, seconds=1.0))
    return Graph(tuple(buffers), tuple(ops), (0,))


@pytest.mark.parametrize("seed", [282, 349])
def test_an_operand_that_is_loaded_and_then_makes_way_for_a_replay(seed):
    plan = plan_within(wide_graph(seed), 65, device(), effort=0)
    assert plan
    check(plan, 65)


def test_a_full_tier_gives_up_copies_that_can_be_recomputed():
    rescued = 0
    for seed in range(150):
        rng = random.Random(seed)
        graph = rng.choice([training_graph, paged_graph])(seed, rng.randint(8, 30))
        room = rng.randint(20, 120) + sum(graph.buffers[b].nbytes for b, _ in graph.stored)
        problem = Problem(graph, list(graph.pending), device(room, rng.choice([2, 20, 200])))
        budget, policy = budget_between(graph, rng.uniform(0, 0.3)), Policy(exposure=0.3)
        if found := attempt(problem, budget, replace(policy, discards=True)):
            check(found[1], max(budget, found[1].planned_peak), {"disk": room})
            rescued += found[1].planned_peak <= budget and not attempt(problem, budget, policy)
    assert rescued >= 5

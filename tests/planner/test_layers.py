"""Identical layers are searched as a few, with plans as fast as those of a search over all."""

import random
from statistics import mean

import pytest
from graphs import budget_between, device

from snugfit.graph import Buffer, Graph, Kind, Op, Phase
from snugfit.planner import check, layers, plan_within, policies
from snugfit.planner.problem import Problem


def stack(depth, seed=0):
    """A random residual layer with weights and an op in place, `depth` times, and its gradients."""
    rng, buffers, forward, backward = random.Random(seed), [Buffer(8, Kind.INPUT)], [], []
    widths = [*(rng.choice([8, 16, 32]) for _ in range(5)), 8]
    seconds = [rng.choice([0.1, 0.3, 2.0]) for _ in widths]

    def new(*buffer):
        buffers.append(Buffer(*buffer))
        return len(buffers) - 1

    last = 0
    for _ in range(depth):
        skip = last
        for at, (width, cost) in enumerate(zip(widths, seconds, strict=True)):
            reads = (last, new(1, Kind.WEIGHT), *[skip] * (at == 5))
            last = new(widths[1], Kind.ACTIVATION, last) if at == 2 else new(width)
            forward.append(Op(f"op {at}", reads, (last,), seconds=cost, replayable=True))
            backward.append((f"gradient {at}", (last if at == 2 else reads[0], reads[1]), 2 * cost))
    gradient = new(8, Kind.GRADIENT)
    ops = [*forward, Op("loss", (last,), (gradient,), Phase.RETURN, seconds=0)]
    for name, saved, cost in reversed(backward):
        reads, gradient = (gradient, *saved), new(8, Kind.GRADIENT)
        ops.append(Op(name, reads, (gradient,), Phase.BACKWARD, seconds=cost))
    given = (at for at, buffer in enumerate(buffers) if buffer.kind in (Kind.INPUT, Kind.WEIGHT))
    return Graph(tuple(buffers), tuple(ops), tuple(given))


def wiring(graph):
    """Each op, with the makers and sizes of what it reads, however the buffers are numbered."""
    makers = {buffer: at for at, op in enumerate(graph.ops) for buffer in op.writes}
    return [
        (op.name, [(makers.get(b), graph.buffers[b].nbytes) for b in op.reads]) for op in graph.ops
    ]


@pytest.mark.parametrize("depth", [24, 33, 80])
def test_the_short_graph_is_that_of_a_shallow_model(depth):
    graph = stack(depth)
    problem = Problem(graph, list(graph.pending), device())
    short = layers.shortened(problem, budget_between(graph, 0.5)).problem.graph
    assert wiring(short) == wiring(stack(8))


def test_layers_that_differ_are_not_shortened():
    graph = stack(40)
    graph = graph._replace(
        ops=tuple(op._replace(flops=at // 60) for at, op in enumerate(graph.ops))
    )
    assert not layers.shortened(Problem(graph, list(graph.pending), device()), 1000)


@pytest.mark.parametrize("depth", [32, 80, 128])
def test_only_the_winning_policies_sweep_a_deep_model(monkeypatch, depth):
    graph, swept, sweep = stack(depth), [], policies.sweep

    def counted(problem, *args):
        swept.append(len(problem.order))
        return sweep(problem, *args)

    monkeypatch.setattr(policies, "sweep", counted)
    plan = plan_within(graph, budget_between(graph, 0.3), device(rate=100, drag=0.002), effort=3)

    assert not plan.is_plain
    assert swept.count(len(graph.ops)) <= 2  # offloading alone ties with both methods
    assert set(swept) == {len(graph.ops), len(stack(8).ops)}
    assert len(swept) <= 15


@pytest.mark.parametrize("seeds", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_plans_are_about_as_fast_as_with_all_layers_searched(monkeypatch, seeds):
    def seconds(seed):
        rng, graph = random.Random(seed), stack(24, seed)
        budget = budget_between(graph, rng.uniform(0.1, 0.8))
        machine = device(rate=rng.choice([5, 20, 100]), drag=0.002)
        check(plan := plan_within(graph, budget, machine, effort=0.15), budget)
        return plan.seconds

    quick = [seconds(seed) for seed in range(seeds)]
    monkeypatch.setattr(policies, "shortened", lambda *_: None)
    ratios = [quick[seed] / seconds(seed) for seed in range(seeds)]

    assert mean(ratios) <= 1.003
    assert max(ratios) <= 1.02


@pytest.mark.parametrize("seed", range(6))
def test_a_second_method_never_makes_a_deep_plan_slower(seed):
    rng, graph = random.Random(seed), stack(24, seed)
    budget, machine = budget_between(graph, rng.uniform(0.1, 0.8)), device(rate=20, drag=0.002)
    both = plan_within(graph, budget, machine, effort=0)
    single = (plan_within(graph, budget, machine, [method], 0) for method in policies.METHODS)
    assert all(both.seconds <= 1.01 * plan.seconds for plan in single if plan)

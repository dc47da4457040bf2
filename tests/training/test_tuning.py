"""Measured costs replace estimates. The clock here is made up, so no test depends on speed."""

import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from graphs import budget_between, device, training_graph
from tiles import close_when_fitted
from torch import nn
from twins import WAYS, Net, batch, same_when_fitted, stack, state_of, train

import snugfit
from snugfit.capture.guards import Guards
from snugfit.capture.kernel import Kernel
from snugfit.capture.tile_kernel import TileKernel
from snugfit.cost import simulate
from snugfit.engine import planning, tiler
from snugfit.planner import check, faster, plan_within
from snugfit.runtime.machine import Machine
from snugfit.units import GiB, MiB, TiB

pytestmark = pytest.mark.usefixtures("earlier_garbage_stays")


@pytest.fixture
def seconds_of(monkeypatch, steady_disk):
    """Makes each kernel seem to take what a function of its name and its share says."""

    def install(function):
        now, run, compute = [0.0], Kernel.run, TileKernel.compute

        def whole(kernel):
            now[0] += function(kernel.operator.name, 1)
            return run(kernel)

        def tile(kernel, tile, operands):
            now[0] += function(kernel.operator.name, kernel.access.share(tile))
            return compute(kernel, tile, operands)

        monkeypatch.setattr(Kernel, "run", whole)
        monkeypatch.setattr(TileKernel, "compute", tile)
        monkeypatch.setattr(Machine, "clock", lambda _: now.__setitem__(0, now[0] + 1e-9) or now[0])

    return install


def steps_of(model, x, count, fitted):
    results, reports = [], []
    for _ in range(count):
        results.append(train(model, x))
        reports += [snugfit.report(model)] if "forward" in vars(model) else []
    fitted += reports
    return results


@pytest.mark.parametrize("slow", [False, True])
def test_an_untiled_plan_follows_measured_times_and_keeps_its_results(seconds_of, slow):
    seconds_of(lambda name, share: 10.0 if slow else 1e-7)
    reports = []

    def program(fit):
        return steps_of(fit(stack(nn.Dropout(), depth=10, width=256)), batch(2048, 256), 4, reports)

    same_when_fitted(program, "40MiB", **WAYS["both"])
    first, last = reports[0], reports[-1]
    assert first.ops_recomputed or first.bytes_offloaded
    offloads = last.bytes_offloaded > Guards.CHEAP_TO_STORE  # so much may be copies of inputs
    assert (offloads, bool(last.ops_recomputed)) == (slow, not slow)
    assert last.planned_peak <= first.planned_peak


@pytest.mark.parametrize("seed", range(30))
def test_a_new_plan_is_taken_only_if_it_gains_time(seed):
    graph, machine = training_graph(seed, 14, odd_ops=False), device()
    budget = budget_between(graph, 0.6)
    costs = (
        {"seconds": op.seconds * (1 + at % 3), "workspace": at % 2}
        for at, op in enumerate(graph.ops)
    )
    changed = graph._replace(
        ops=tuple(op._replace(**c) for op, c in zip(graph.ops, costs, strict=True))
    )
    old, new = (
        plan_within(it, budget, machine, effort=e) for it, e in ((graph, 0.02), (changed, 0))
    )

    chosen = faster(old, new, budget, machine)

    check(chosen, budget)
    assert chosen.graph == changed
    prices = [simulate(changed, plan.steps, machine).price for plan in (chosen, old, new)]
    assert prices[0] <= prices[2]
    assert chosen.steps == old.steps or chosen is new


def stalled(graph, seed):
    """As a busy machine would measure it."""
    rng = random.Random(seed)
    ops = (op._replace(seconds=op.seconds * rng.choice((1, 1, 1, 50))) for op in graph.ops)
    return graph._replace(ops=tuple(ops))


def planning_of(budget):
    meter = SimpleNamespace(margin_share=0, least_margin=0, can_refuse=False)
    return planning.Planning(budget, ["recompute"], meter)


def test_no_measured_times_make_an_untiled_plan_fill_more_than_the_first(monkeypatch):
    monkeypatch.setattr(planning, "_MOST_EFFORT", 0)
    tempted = 0
    for seed in range(60):
        graph = training_graph(seed, 14, odd_ops=False)
        budget = budget_between(graph, 0.7)
        plans = planning_of(budget)
        first = plans.plan(graph, device())
        for noisy in (stalled(graph, step) for step in range(4) if first):
            assert plans.plan(noisy, device()).planned_peak <= first.planned_peak
            afresh = planning_of(budget).plan(noisy, device())
            tempted += bool(afresh and afresh.planned_peak > first.planned_peak)
    assert tempted > 5


def test_a_plan_that_the_search_no_longer_finds_is_kept(monkeypatch):
    graph = training_graph(0, 14, odd_ops=False)
    plans = planning_of(budget_between(graph, 0.9))
    first = plans.plan(graph, device())
    monkeypatch.setattr(planning, "plan_within", lambda *_: None)
    assert first.ops_recomputed
    assert plans.plan(stalled(graph, 0), device()).steps == first.steps


def convolutions():
    layers = (layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 5, padding=2), nn.Tanh()))
    return nn.Sequential(nn.Conv2d(1, 16, 1), *layers, nn.AdaptiveAvgPool2d(1))


@pytest.mark.slow
def test_no_measured_times_make_a_tiled_plan_fill_more_than_predicted(seconds_of, monkeypatch):
    def tempting(flow, room, *args, real=tiler.tile_within):
        """Estimates leave most of the room free, and times make it seem worth a lot."""
        if not any(op.seconds for op in flow.graph.ops):
            return real(flow, min(room, 24 * MiB), *args)
        found = real(flow, room, *args)
        return found and found._replace(plan=replace(found.plan, seconds=1 / room))

    monkeypatch.setattr(tiler, "tile_within", tempting)
    model, x, reports = convolutions(), torch.randn(1, 1, 640, 640), []
    predicted = snugfit.plan(model, x, budget="64MiB").planned_peak
    seconds_of(lambda name, share: share * 1e-4)
    snugfit.fit(model, "64MiB")
    for _ in range(4):
        model.zero_grad()
        steps_of(model, x, 1, reports)
    snugfit.release(model)
    assert reports[-1].tiles > 1
    assert max(report.planned_peak for report in reports) <= predicted


@pytest.mark.slow
def test_a_tiled_plan_writes_less_once_its_kernels_have_turned_out_fast(seconds_of):
    seconds_of(lambda name, share: share * 1e-4)
    reports = []

    def program(fit):
        return steps_of(fit(convolutions()), torch.randn(1, 1, 640, 640), 5, reports)

    close_when_fitted(program, "40MiB", tolerance=1e-3)
    written = [report.bytes_offloaded for report in reports]
    assert written[0] == written[2] > written[3] == written[4]
    assert all(report.measured_peak <= 40 * MiB for report in reports)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_room_for_outputs_that_the_user_drops_is_used_and_given_back(seconds_of, way):
    seconds_of(lambda name, share: 1e-3)

    def run(net, x):
        logits = net.head(net.body(x))
        return -logits.log_softmax(1).mean(), logits

    reports = []

    def program(fit):
        model = fit(Net(run, body=stack(depth=12, width=256), head=nn.Linear(256, 1024)))
        kept = []
        for keeps in False, False, False, True, False:
            model.zero_grad()
            loss, *spare = model(batch(2048, 256))[: 1 + keeps]
            loss.backward()
            kept.append([loss.detach(), [it.sum() for it in spare]])
            del loss, spare
            reports.extend([snugfit.report(model)] if "forward" in vars(model) else [])
        return kept, state_of(model)

    same_when_fitted(program, "56MiB", **WAYS[way])
    assert all(report.measured_peak <= report.planned_peak <= 56 * MiB for report in reports)
    assert reports[0].planned_peak - reports[0].measured_peak > 4 * MiB
    assert reports[2].planned_peak - reports[2].measured_peak < 1 * MiB


@pytest.fixture
def searches(monkeypatch):
    """Grows by one with each search for a tiled plan."""
    made = []

    def counted(search):
        return lambda *args: made.append(search) or search(*args)

    for name in "tile_within", "least_tiling":
        monkeypatch.setattr(tiler, name, counted(getattr(tiler, name)))
    return made


@pytest.mark.parametrize(("budget", "free"), [("16MiB", TiB), ("min", TiB), ("16MiB", GiB)])
def test_a_warm_peak_is_known_however_other_programs_fill_the_disk(
    budget, free, searches, monkeypatch
):
    usage = shutil.disk_usage(".")
    # No convolution, whose workspace depends on the CPU.
    model = Net(lambda net, x: net.body(x.repeat(1, 16)).mean(), body=stack(depth=3, width=64))
    model, x = snugfit.fit(model, budget), batch(2**15, 4)
    reports, searched = [], []
    for share in 2, 4, 1:
        now = usage._replace(free=free // share)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, now=now: now)
        model.zero_grad()
        steps_of(model, x, 1, reports)
        searched.append(len(searches))
    snugfit.release(model)

    first, *warm = reports
    assert first.tiles > 1
    assert first.planned_peak > 1.01 * first.measured_peak
    assert all(it.measured_peak <= it.planned_peak <= 1.01 * it.measured_peak for it in warm)
    # With little space, a new plan may be better. Here the search ends in the same one.
    assert (searched[-1] > searched[0]) == (free == GiB)

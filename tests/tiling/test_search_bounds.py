"""The shortcuts of the search for a tiling, against the same search without them."""

from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import snugfit
from snugfit.cost import Device
from snugfit.engine import tiler
from snugfit.graph import Phase
from snugfit.graph.loops import Loop
from snugfit.planner.tiling import may_beat, search, tile_within
from snugfit.planner.tiling.tile_costs import TileCosts


@pytest.fixture(scope="module")
def problem():
    """The dataflow, budget, device and grain of a small network on an accelerator."""
    with torch.device("meta"):
        layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)]
        model = nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1))
    stop = mock.patch.object(tiler, "tile_within", side_effect=KeyboardInterrupt)
    with stop as called, suppress(KeyboardInterrupt):
        snugfit.plan(model, "22x3x256x256", budget="220MiB", device="t4", host_budget="1TiB")
    return called.call_args.args[:4]


def calls(tiling):
    return sum(it.tiles * len(it.ops) for it in tiling.items if isinstance(it, Loop))


def test_dropping_slow_tilings_early_loses_nothing(problem, monkeypatch):
    monkeypatch.setattr(search, "_POLISH", 0)
    seconds = tile_within(*problem).plan.seconds
    assert may_beat(*problem, 1.0, 1.001 * seconds)
    assert not may_beat(*problem, 1.0, 0.9 * seconds)

    monkeypatch.setattr(search._Search, "_unless_slower", lambda _, items: list(items))
    monkeypatch.setattr(search._Search, "_is_slower", lambda *_: False)
    assert seconds == tile_within(*problem).plan.seconds


def test_a_device_that_waits_for_its_host_gets_fewer_tiles(problem, monkeypatch):
    flow, budget, device, grain = problem
    tiers = tuple(replace(tier, write_rate=1e13, read_rate=1e13) for tier in device.tiers)
    fast = replace(device, memory_rate=1e14, tiers=tiers)
    monkeypatch.setattr(search, "_IN_MEMORY", ())
    first, chosen = (tile_within(flow, budget, fast, grain, effort) for effort in (0, 1e-9))
    assert calls(chosen) < calls(first)
    assert chosen.plan.seconds < first.plan.seconds


def test_a_forward_loop_uses_the_room_of_gradients_that_are_still_to_come():
    with torch.device("meta"):
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2048), nn.Linear(2048, 8192)]
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), *head)
    stop = mock.patch.object(tiler, "tile_within", side_effect=KeyboardInterrupt)
    with stop as called, suppress(KeyboardInterrupt):
        snugfit.plan(model, "2x3x1024x1024", budget="200MiB", device="t4", host_budget="1TiB")
    flow, _, device, grain = called.call_args.args[:4]
    weights, spare = sum(p.nbytes for p in model.parameters()), 12 * 2**20
    budget = 2 * weights + 2 * 3 * 1024 * 1024 * 4 + spare
    plan = tile_within(flow, budget, replace(device, asynchronous=False), grain).plan
    assert plan.planned_peak <= budget
    assert max(op.workspace for op in plan.graph.ops if op.phase is Phase.FORWARD) > spare


def test_a_cpu_gets_fewer_tiles_where_the_simulator_sees_little_difference(problem, monkeypatch):
    (flow, _, device, grain), budget = problem, 180 * 2**20
    tiers = tuple(replace(tier, write_rate=1e10, read_rate=1e10) for tier in device.tiers)
    cpu = Device(1e11, 1e10, device.launch, tiers)
    chosen = tile_within(flow, budget, cpu, grain)
    monkeypatch.setattr(search, "_CALL_ON_CPU", 0)
    fastest = tile_within(flow, budget, cpu, grain)
    assert calls(chosen) < calls(fastest)
    assert chosen.plan.seconds < 1.1 * fastest.plan.seconds


def test_no_tile_of_a_regular_loop_is_larger_than_its_first(problem):
    flow, _, device, _ = problem
    costs, regular = TileCosts(flow, device), 0
    for loop in (it for it in tile_within(*problem, 0).items if isinstance(it, Loop)):
        first, *others = (costs.of(loop, index, {}) for index in loop.indices())
        for other in others if first.is_regular else ():
            regular += 1
            assert max(other.levels) <= max(first.levels)
    assert regular

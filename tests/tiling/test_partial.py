"""On an accelerator, kernels that fit stay whole, and the planner may run a loop again."""

from dataclasses import replace

import pytest
import torch
from tiles import close_when_fitted
from torch import nn
from twins import Net, state_of

import snugfit
from snugfit.engine import driver, tiler
from snugfit.engine.costs import Costs
from snugfit.graph import Run
from snugfit.graph.loops import Loop
from snugfit.planner.tiling import search, tile_costs
from snugfit.units import GiB, MiB


@pytest.fixture
def tilings(monkeypatch):
    """Plans as for an accelerator, with tensors in memory. Grows by each plan that starts."""
    started, device, install = [], Costs.device, tiler.Tiler.install

    speeds = {"flop_rate": 5e10, "memory_rate": 5e9, "asynchronous": True}

    def noted(self, tiled, tiling):
        started.append((tiled, tiling))
        install(self, tiled, tiling)

    monkeypatch.setattr(Costs, "device", lambda *args: replace(device(*args), **speeds))
    monkeypatch.setattr(search._Search, "try_streaming", lambda *_: None)
    monkeypatch.setattr("snugfit.planner.search._MOST_RECOMPUTED", 100)
    monkeypatch.setattr(driver, "choose_untiled", lambda _: None)
    monkeypatch.setattr(tiler.Tiler, "install", noted)
    return started


def block(width):
    def run(net, x):
        return net.body(x).add_(x).relu_()

    layers = nn.Conv2d(width, width, 1), nn.BatchNorm2d(width), nn.Tanh()
    return Net(run, body=nn.Sequential(*layers, nn.Conv2d(width, width, 1)))


def network(head):
    wide = nn.Conv2d(1, 8, 3, padding=1), *(block(8) for _ in range(6)), nn.MaxPool2d(2)
    narrow = block(8), nn.Dropout(0.1), nn.MaxPool2d(3, 1, 1), block(8)
    return Net(lambda net, x: head(net.body(x)), body=nn.Sequential(*wide, *narrow)).double()


HEADS = {"mean": lambda x: x.mean((2, 3)), "maximum": lambda x: x.tanh().amax((2, 3))}


@pytest.mark.parametrize(
    ("head", "budget", "write_price"),
    [
        pytest.param("maximum", 46, 1000, marks=pytest.mark.slow),
        ("mean", 52, 1000),
        pytest.param("mean", 24, 0, marks=pytest.mark.slow),
    ],
)
def test_results_and_the_budget_hold(tilings, head, budget, write_price):
    def program(fit):
        model, x = fit(network(HEADS[head])), torch.randn(2, 1, 256, 256, dtype=torch.float64)
        model(x).square().sum().backward()
        return state_of(model)

    report = close_when_fitted(program, budget * MiB, write_price=write_price)

    assert report.measured_peak <= budget * MiB
    tiled, tiling = tilings[-1]
    whole = (tiled.flow.graph.ops[it] for it in tiling.items if isinstance(it, int))
    assert any(op.traffic > 2 * MiB for op in whole)
    loops = [s for s in tiling.plan.steps if type(s) is Run and type(tiling.items[s.op]) is Loop]
    assert len(loops) > len(set(loops)) or write_price < 1000


@pytest.mark.slow
def test_there_is_no_cliff_where_tiling_begins():
    def planned(budget, **options):
        options |= {"budget": budget, "device": "h100", "host_budget": "256GiB"}
        return snugfit.plan("timm:resnet50", "8x3x2048x2048", **options)

    untiled = planned("min", methods=["offload", "recompute"])
    tiled = planned(untiled.budget - GiB)
    assert tiled.tiles > 1
    assert tiled.step_seconds < 1.2 * untiled.step_seconds


@pytest.mark.slow
def test_identical_layers_are_priced_once(monkeypatch):
    counts, price = [], tile_costs.round_of

    def counted(*args):
        counts[-1] += 1
        return price(*args)

    monkeypatch.setattr(tile_costs, "round_of", counted)
    for depth in 6, 24:
        counts.append(0)
        with torch.device("meta"):
            model = nn.Sequential(nn.Conv2d(1, 8, 1), *(block(8) for _ in range(depth)))
        model.append(nn.AdaptiveAvgPool2d(1))
        snugfit.plan(model, "1x1x8192x8192", budget="256MiB", device="t4", host_budget="1TiB")
    assert 0 < counts[1] < 2 * counts[0]

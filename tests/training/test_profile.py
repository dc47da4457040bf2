"""Traces of chosen steps."""

import json
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn
from twins import WAYS, Net, assert_same, batch, same_when_fitted, stack, train

import snugfit
from snugfit.backends.log import Log


def read(path):
    """By process and thread, the slices; and the trace's own figures."""
    trace = json.loads(path.read_text())
    events = trace["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    lanes = {}
    for event in (event for event in events if event["ph"] == "X"):
        lane = names[event["pid"], None], names[event["pid"], event["tid"]]
        lanes.setdefault(lane, []).append(event)
    for lane in lanes.values():  # Perfetto drops slices that overlap
        lane.sort(key=lambda event: (event["ts"], event["dur"]))
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(lane))
    return lanes, trace["otherData"]


def run(model, steps, x):
    for _ in range(steps):
        model.zero_grad()
        model(x).sum().backward()


@pytest.mark.parametrize("steps", [[1, 3], range(1, 4, 2), (n for n in (3, 1, 99))])
def test_only_the_chosen_steps_are_logged(steps, tmp_path):
    model = snugfit.fit(stack(depth=12), "min")
    snugfit.profile(model, tmp_path / "new" / "folder", steps=steps)
    with mock.patch.object(Log, "__init__", autospec=True, side_effect=Log.__init__) as logs:
        run(model, 2, batch())
        with torch.no_grad():
            model(batch())
        run(model, 3, batch())
    names = sorted(path.name for path in tmp_path.rglob("step-*"))
    assert names == ["step-1.json", "step-1.txt", "step-3.json", "step-3.txt"]
    assert logs.call_count == 2
    snugfit.release(model)


@pytest.mark.slow
@pytest.mark.parametrize("way", [*WAYS, "tile"])
def test_a_trace_has_what_the_step_did_beside_what_was_predicted(way, tmp_path):
    model = stack(nn.LayerNorm(256), depth=8, width=256)
    if way == "tile":
        model = nn.Sequential(nn.Linear(8, 256), *model[:6], nn.Linear(256, 1))
    x = batch(65536, 8) if way == "tile" else batch(2048, 256)
    snugfit.fit(model, "24MiB", **WAYS.get(way, {}))
    snugfit.profile(model, tmp_path, [2])
    run(model, 3, x)
    report = snugfit.report(model)
    snugfit.release(model)

    lanes, figures = read(tmp_path / "step-2.json")
    measured, predicted = (
        [(e["name"], e["cat"], e["args"]) for e in lanes[side, "compute"] if e["cat"] != "stall"]
        for side in ("measured", "predicted")
    )
    assert sorted(it[:2] for it in measured) == sorted(it[:2] for it in predicted)
    assert {"0", "3"} <= {details["module"] for _, _, details in measured} or way == "tile"
    assert max(details["tiles"] for _, _, details in measured) == report.tiles
    if way != "tile":
        assert sum(kind == "recompute" for _, kind, _ in measured) == report.ops_recomputed
    written = sum(event["args"]["bytes"] for event in lanes.get(("measured", "to disk"), ()))
    assert written == report.bytes_offloaded
    assert figures["predicted_peak"] == report.planned_peak
    assert 0 < figures["measured_seconds"] <= figures["step_seconds"]
    assert "predicted    measured" in (tmp_path / "step-2.txt").read_text()


def test_a_step_that_fits_or_branches_is_traced_too_and_has_the_same_results(tmp_path):
    def branching(net, x):
        x = net.first(x)
        return net.second(x) if x.sum() > -1e9 else x

    def program(fit):
        model = fit(Net(branching, first=stack(nn.Dropout()), second=stack()))
        if "forward" in vars(model):
            snugfit.profile(model, tmp_path, range(2, 10**18))
        return [train(model, batch()) for _ in range(3)]

    same_when_fitted(program, "1GiB")
    lanes, _ = read(tmp_path / "step-2.json")
    assert sum(event["name"] == "addmm" for event in lanes["measured", "compute"]) == 8


def test_a_failed_step_does_not_count(tmp_path):
    model = snugfit.fit(stack(), "min")
    snugfit.profile(model, tmp_path, 0)
    with pytest.raises(RuntimeError):
        model(batch(width=5))
    run(model, 1, batch())
    lanes, _ = read(tmp_path / "step-0.json")
    assert (
        sum(e["name"] == "addmm" and e["cat"] == "run" for e in lanes["measured", "compute"]) == 4
    )
    snugfit.release(model)


def test_a_profile_that_cannot_be_written_does_not_lose_the_step(tmp_path):
    model, x = snugfit.fit(stack(), "min"), batch()
    snugfit.profile(model, tmp_path, [0])
    (tmp_path / "step-0.json").mkdir()
    with pytest.warns(UserWarning, match="step 0 was not written"):
        run(model, 1, x)
    gradients = [p.grad for p in model.parameters()]
    snugfit.release(model)
    run(model, 1, x)
    assert_same(gradients, [p.grad for p in model.parameters()])


@pytest.mark.parametrize("steps", ["1,2", [-1], [1.5], [True], range(-2, 2), None])
def test_bad_steps_are_refused(steps, tmp_path):
    model = snugfit.fit(stack(), "min")
    with pytest.raises((TypeError, ValueError), match="whole numbers from 0"):
        snugfit.profile(model, tmp_path, steps)
    snugfit.release(model)
    with pytest.raises(ValueError, match="not fitted"):
        snugfit.profile(model, tmp_path, [0])


def test_a_profile_outlasts_a_new_fit_and_a_step_under_way_does_not_count(tmp_path):
    model = snugfit.fit(stack(), "min")
    output = model(batch())
    snugfit.profile(model, tmp_path, [0])
    output.sum().backward()
    run(snugfit.fit(model, "64MiB"), 1, batch())
    assert read(tmp_path / "step-0.json")[0]["measured", "compute"]
    snugfit.release(model)

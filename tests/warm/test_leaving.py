"""A warm step that takes another path is still exact, and inside its budget."""

import ctypes
import os
import signal
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
import torch
from devices import room_of
from other_paths import MIDDLES, build, finish, same
from torch import nn
from traces import watched_traces
from twins import WAYS, Net, assert_same, batch, same_when_fitted, stack, state_of

import snugfit
from snugfit.engine.memory_tracker import MemoryTracker
from snugfit.engine.steps import Steps
from snugfit.engine.warm.planning import TracePlanner
from snugfit.runtime.disk import Disk

pytestmark = pytest.mark.any_device


def after_warm_steps(middle=same, then=finish, budget="3.5MiB", **options):
    """The fourth of five steps has its own `middle`, and does `then` with the output."""

    def program(fit):
        model, seen = fit(build()), []
        for step in range(5):
            model.zero_grad()
            model.middle[0] = middle if step == 3 else same
            with suppress(ZeroDivisionError):
                seen.append((then if step == 3 else finish)(model, model(batch())))
            seen.append([state_of(model), [tensor.detach().clone() for tensor in model.kept]])
            model.kept.clear()
        return seen

    with watched_traces() as traces:
        same_when_fitted(program, budget, **options)
    return traces


@pytest.mark.parametrize("way", ["offload", "recompute"])
@pytest.mark.parametrize("middle", MIDDLES)
def test_another_path_in_the_middle_of_a_call(middle, way):
    traces = after_warm_steps(MIDDLES[middle], **WAYS[way])
    assert (traces.followed, len(traces.left)) == (2, 1)


def twice(model, output):
    loss = output.cos().mean()
    loss.backward(retain_graph=True)
    loss.backward()


def only_some(model, output):
    return torch.autograd.grad(output.cos().mean(), [*model.second.parameters()])


def another_call(model, output):
    (output.cos().mean() + model(batch(256)).sin().mean()).backward()


def changing_a_bias(model, output):
    model.first[0].bias.data.add_(1)
    finish(model, output)


def changing_a_bias_in_a_hook(model, output):
    output.register_hook(lambda _: model.first[0].bias.data.add_(1).sum() and None)
    finish(model, output)


def releasing(model, output):
    snugfit.release(model)
    finish(model, output)


@pytest.mark.parametrize("way", ["offload", "recompute"])
@pytest.mark.parametrize(
    "then", [twice, only_some, another_call, changing_a_bias, changing_a_bias_in_a_hook]
)
def test_another_way_to_the_backward_pass(then, way):
    traces = after_warm_steps(then=then, **WAYS[way])
    assert (traces.followed, len(traces.left)) == (2, 1)


def warm_twins(budget="3.5MiB", **options):
    twins = []
    for is_fitted in False, True:
        torch.manual_seed(0)
        twins.append(model := build())
        if is_fitted:
            snugfit.fit(model, room_of(budget), **options)
        for _ in range(3):
            model.zero_grad()
            finish(model, model(batch()))
        model.zero_grad()
    return twins


def test_a_graph_outlives_release():
    states = []
    for model in warm_twins():
        torch.manual_seed(1)
        releasing(model, model(batch()))
        states.append(state_of(model))
    assert_same(*states)


def test_a_saved_weight_that_was_changed_gives_autograds_error():
    _, model = warm_twins()
    output = model(batch())
    with torch.no_grad():
        model.second[0].weight.add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        finish(model, output)
    snugfit.release(model)


def test_a_disk_that_has_become_slow_does_not_cost_a_call_its_trace():
    def slow(disk, describe=Disk.describe):
        return replace(describe(disk), write_rate=1e7, read_rate=1e7)

    def trace(planner, options, plain=TracePlanner.trace):
        with mock.patch.object(Disk, "describe", slow):
            return plain(planner, options)

    with mock.patch.object(TracePlanner, "trace", trace):
        assert after_warm_steps(methods=["offload"]).followed == 3


def interrupting(net, hidden):
    os.kill(os.getpid(), signal.SIGINT)
    return hidden


@pytest.mark.parametrize(
    ("middle", "error"),
    [
        (lambda net, hidden: hidden.repeat(64, 1).sin()[::64], snugfit.BudgetError),
        (interrupting, KeyboardInterrupt),
    ],
    ids=["refused", "interrupted"],
)
def test_a_call_that_fails_half_way_has_changed_nothing(middle, error):
    _, model = warm_twins(methods=["recompute"])
    x = batch()
    model.middle[0], before = middle, state_of(model)
    with watched_traces() as traces, pytest.raises(error):
        model(x)
    assert len(traces.left) == 1
    assert_same(state_of(model), before)
    snugfit.release(model)


def test_a_trace_that_is_left_again_and_again_is_seldom_tried():
    _, model = warm_twins()
    with watched_traces() as traces:
        for _ in range(16):
            model.zero_grad()
            twice(model, model(batch()))
    assert 2 <= len(traces.left) <= 5
    snugfit.release(model)


def test_a_gradient_that_is_no_longer_detached_is_planned_for():
    def run(net, x):
        kept = [x := layer(x).tanh() for layer in net.layers]
        for hidden in kept:
            x = x + (hidden.detach() if net.detaches[0] else hidden).sum(1, keepdim=True)
        return x

    def program(fit):
        layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))
        model, seen = fit(Net(run, layers=layers, detaches=[True])), []
        for step in range(4):
            model.zero_grad()
            model.detaches[0] = step < 3
            finish(model, model(batch()))
            seen.append(state_of(model))
        return seen

    with watched_traces() as traces:
        report = same_when_fitted(program, "3MiB")
    assert traces.left == ["its autograd graph differs from the trace"]
    assert report.measured_peak <= report.budget


def test_a_second_call_leaves_the_first_in_the_step():
    _, model = warm_twins()
    output = model(batch())
    with mock.patch.object(Steps, "discard", side_effect=AssertionError):
        other = model(batch(256))
    finish(model, output.sum() + other.sum())
    assert all(weight.grad is not None for weight in model.parameters())
    snugfit.release(model)


def test_a_refused_call_takes_back_its_change_of_a_large_buffer():
    def run(net, x):
        net.total.add_(1)
        return net.middle[0](net, net.layers(x))

    model = Net(run, layers=stack(depth=8), middle=[same])
    snugfit.fit(model, room_of("5.5MiB"), methods=["recompute"])
    model.register_buffer("total", torch.zeros(2**19))  # now it leaves no hole in torch's memory
    for _ in range(4):
        model.zero_grad()
        finish(model, model(batch()))
    model.middle[0] = lambda net, hidden: hidden.repeat(64, 1).sin()[::64]
    with pytest.raises(snugfit.BudgetError):
        model(batch())
    assert model.total.unique().tolist() == [4]
    snugfit.release(model)


def test_an_error_in_the_first_of_two_warm_models_ends_its_measuring():
    (_, first), (_, second) = warm_twins(), warm_twins()
    with watched_traces() as traces:
        for _ in range(3):  # its input now needs a gradient
            first.zero_grad(), second.zero_grad()
            finish(second, second(first(batch())))
        assert traces.followed >= 4
    first.zero_grad(), second.zero_grad()
    first.first[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        finish(second, second(first(batch())))
    assert not MemoryTracker._open
    snugfit.release(first), snugfit.release(second)


def test_ctrl_c_in_a_warm_backward_pass_is_raised():
    _, model = warm_twins(methods=["recompute"])
    loss = model(batch()).sum()
    # This hook is no Python, so the signal's handler has not run when it returns.
    interrupt = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyErr_SetInterrupt", ctypes.pythonapi))
    model.first[4].weight.register_post_accumulate_grad_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    snugfit.release(model)

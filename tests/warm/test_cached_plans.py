"""Steps that C++ cannot follow reuse their plans, and run them while they are being recorded."""

from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import room_of
from other_paths import MIDDLES, build, finish, same
from pages import BUDGET, UNTILED, heavy, loss_of, same_when_paged
from tiles import close_when_fitted, close_when_tiled
from torch import nn
from traces import watched_traces, without_compiler
from twins import Net, batch, same_when_fitted, stack, state_of, train

import snugfit
from snugfit.capture import program
from snugfit.capture.formulas import Formulas
from snugfit.runtime.loops import LoopRunner

pytestmark = pytest.mark.any_device


@pytest.fixture(autouse=True)
def torch_can_follow_traces(steady_disk):
    """Replaces the folder's fixture: none of this needs C++."""
    with without_compiler():
        yield


@contextmanager
def counted(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


def convolutions():
    layers = (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.2))
    return nn.Sequential(nn.Conv2d(3, 4, 1), *layers, nn.Conv2d(4, 4, 3), nn.Tanh())


def test_a_warm_tile_loop_runs_before_the_call_has_ended():
    loops = []

    def run(fit):
        model = fit(convolutions())
        model[-1].register_forward_pre_hook(lambda *_: loops.append(runs.call_count))
        found = []
        for _ in range(6):
            runs.reset_mock()
            model.zero_grad()
            found.append(train(model, torch.randn(2, 3, 20, 20)))
        return found

    with counted(LoopRunner, "run") as runs:
        close_when_tiled(run)
    assert loops[6] == 0
    assert loops[-1] > 0


def test_warm_paged_steps_build_no_graph_and_infer_no_node():
    counts = []

    def run(fit):
        model = heavy()
        optimizer = torch.optim.Adam(model.parameters())
        fit(model, optimizer=optimizer)
        for _ in range(8):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            counts.append((graphs.call_count, nodes.call_count))
        return state_of(model)

    with counted(program.Builder, "finish") as graphs, counted(Formulas, "_inferred") as nodes:
        same_when_paged(run, **UNTILED)
    assert counts[-1] == counts[-4]
    assert 0 < counts[-1][1] < 12  # fewer than it has layers


def test_a_shorter_batch_reuses_the_plan_of_a_paged_call():
    model, rows = snugfit.fit(heavy(), BUDGET, **UNTILED), [64] * 5 + [63, 60, 57]
    with watched_traces() as traces:
        for count in rows:
            before = traces.speculations["confirmed"]
            model.zero_grad()
            model(torch.randn(count, 256)).sum().backward()
            assert count == 64 or traces.speculations["confirmed"] == before + 1
    assert snugfit.report(model).measured_peak <= snugfit.report(model).budget
    snugfit.release(model)


def test_a_criterion_and_a_sync_point_are_warm_too():
    def forward(net, x):
        return net.second(net.first(x * x.abs().mean().item()))

    def run(fit):
        loss = Net(lambda _, x: x.cos().sin().mean())
        model = fit(Net(forward, first=stack(), second=stack()), criterion=loss)
        for step in range(6):
            if step == 5:
                graphs.reset_mock()
            model.zero_grad()
            loss(model(batch())).backward()
        return state_of(model)

    with counted(program.Builder, "finish") as graphs, watched_traces() as traces:
        same_when_fitted(run, "3MiB", **UNTILED)
    assert not graphs.call_count
    assert traces.speculations["confirmed"]


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_call_that_takes_another_path_takes_back_what_has_run(middle):
    def run(fit):
        model, seen = fit(build()), []
        for step in range(7):
            model.zero_grad()
            model.middle[0] = MIDDLES[middle] if step == 5 else same
            with suppress(ZeroDivisionError):
                finish(model, model(batch()))
            seen.append([state_of(model), [tensor.detach().clone() for tensor in model.kept]])
            model.kept.clear()
        return seen

    with watched_traces() as traces:
        report = same_when_fitted(run, room_of("3.5MiB"), **UNTILED)
    assert traces.speculations["confirmed"]
    assert traces.speculations["squashed"]
    assert report.measured_peak <= report.budget


def reseeding(net, x):
    hidden = x * F.dropout(net.scale).detach().sum().item()
    torch.manual_seed(net.step[0])
    return F.dropout(hidden)


def naming_the_default_generator(net, x):
    noise = F.dropout(x)
    return noise + torch.randn(x.shape, generator=torch.default_generator, device="cpu").to(x)


@pytest.mark.parametrize("first", [reseeding, naming_the_default_generator])
def test_the_random_state_is_taken_back_to_where_the_call_had_it(first):
    def forward(net, x):
        hidden = net.layers(first(net, x))
        return hidden.tanh() if net.step[0] == 6 else hidden.sin()

    def run(fit):
        model = fit(
            Net(forward, layers=stack(depth=8), scale=nn.Parameter(torch.ones(32)), step=[0])
        )
        return [train(model, batch()) for model.step[0] in range(7)]

    with watched_traces() as traces:
        same_when_fitted(run, room_of("4MiB"), **UNTILED)
    assert traces.speculations["squashed"]


@pytest.mark.cpu_only("numpy shares only the host's memory")
def test_a_loop_does_not_read_an_array_while_that_has_other_values():
    def run(fit):
        array = np.ones((8192, 64), "f")

        def forward(net, x, shared):
            hidden = (x * net.scale).view(8192, 1, 8, 1) + shared.view(8192, 1, 1, 64)
            array[:] *= 2
            loss = (hidden.tanh().mean() * net.scale).sum().sin()
            array[:] /= 2
            return loss

        model, shared = (
            fit(Net(forward, scale=nn.Parameter(torch.ones(8)))),
            torch.from_numpy(array),
        )
        return [train(model, torch.randn(8192, 8), shared) for _ in range(7)]

    assert close_when_fitted(run, "14MiB", tolerance=1e-4).tiles > 1


@torch.library.custom_op("snugfit_tests::mean_of_copies", mutates_args=())
def mean_of_copies(x: torch.Tensor, count: int) -> torch.Tensor:
    return x.expand(count, *x.shape).clone().mean(0)


mean_of_copies.register_fake(lambda x, count: torch.empty_like(x))


@pytest.mark.cpu_only("a GPU's allocator would refuse the first such op")
@pytest.mark.filterwarnings("ignore::snugfit.BudgetWarning")
def test_a_plan_is_not_reused_for_an_op_that_was_seen_to_need_more():
    def forward(net, x):
        return ((hidden := net.layers(x)) * mean_of_copies(hidden.detach(), net.count[0])).mean()

    model = snugfit.fit(
        Net(forward, layers=stack(depth=8, width=64), count=[1]), "14MiB", **UNTILED
    )
    for model.count[0] in [1] * 4 + [6, 1] * 3 + [6]:
        model(batch(4096, 64)).backward()
    assert snugfit.report(model).measured_peak <= snugfit.report(model).budget
    snugfit.release(model)


def test_a_shape_that_cannot_be_tiled_does_not_get_another_refused():
    def forward(net, x):
        return (x * x.t() * net.scale).view(net.shape[0]).softmax(1).square().mean()

    model = snugfit.fit(
        Net(forward, scale=nn.Parameter(torch.ones(())), shape=[(1, -1)]), room_of("10MiB")
    )
    with pytest.raises(snugfit.BudgetError):
        model(torch.randn(2048, 1))
    model.shape[0] = 2048, -1
    model(torch.randn(2048, 1)).backward()
    assert snugfit.report(model).tiles > 1
    snugfit.release(model)

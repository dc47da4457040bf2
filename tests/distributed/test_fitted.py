"""`fit` with each way to average gradients, beside the same way without `fit`."""

import copy
import os
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank
from tiles import assert_close, float64
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import snugfit
from snugfit import system
from snugfit.distributed import RankError, no_sync, parallelize
from snugfit.distributed.parallel import buckets
from snugfit.errors import UnsupportedError
from snugfit.fitting.fitted import fitting_of

MiB = 2**20


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 8, 3)]
        for _ in range(4):
            layers += [nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 8, (3, 1))]
        self.body, self.sometimes, self.never = (
            nn.Sequential(*layers),
            *map(nn.Linear, [8] * 2, [8] * 2),
        )

    def forward(self, x):
        pooled = self.body(x).mean((2, 3))
        return self.sometimes(pooled) if rank() else pooled

    def sample(self):
        return torch.randn(1, 3, 200 + 60 * rank(), 256)


class Products(nn.Module):
    """16 MiB of weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))

    def forward(self, x):
        return self.layers(x)

    def sample(self):
        return torch.randn(3 + rank(), 512)


def wrapped(model, **options):
    options = {"find_unused_parameters": isinstance(model, Convolutions), **options}
    return DistributedDataParallel(
        model, bucket_cap_mb=1e-3 if options["find_unused_parameters"] else 4, **options
    )


def train(kind, share, budget=None, fit_first=False, **options):
    torch.manual_seed(rank())
    model = kind()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    fit = (
        partial(snugfit.fit, budget=budget, optimizer=optimizer, **options)
        if budget
        else lambda m: m
    )
    outer = share(fit(model)) if fit_first else fit(share(model))
    for step in range(3):
        if step == 1:
            with outer.no_sync() if outer is not model else no_sync(model):
                outer(model.sample()).square().sum().backward()
        outer(model.sample()).square().sum().backward()
        report = budget and snugfit.report(outer)
        had_none = [name for name, p in model.named_parameters() if p.grad is None]
        optimizer.step()
        optimizer.zero_grad()
    return (copy.deepcopy(model.state_dict()), had_none), report


def every_method(way):
    dist.init_process_group("gloo")
    share = {
        "ddp": wrapped,
        "views": partial(wrapped, gradient_as_bucket_view=True),
        "parallelize": parallelize,
    }[way]
    with float64(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET", 3000)
        expected, _ = train(Convolutions, share)
        found, report = train(Convolutions, share, 36 * MiB, fit_first=True)
        assert report.tiles == 1
        assert report.bytes_offloaded or report.ops_recomputed
        assert_close(found, expected, tolerance=0)
        found, report = train(Convolutions, share, 10 * MiB)
        assert report.tiles > 1
        assert_close(found, expected)

        patch.setattr(buckets, "BUCKET", 2 * MiB)
        expected, _ = train(Products, share)
        alone = train(Products, share, "1GiB")[1]
        for fit_first in True, False:
            with (
                pytest.raises(UnsupportedError, match="bucket_view")
                if way == "views"
                else nullcontext()
            ):
                found, report = train(Products, share, 44 * MiB, fit_first)
                assert report.bytes_offloaded
                assert_close(found, expected, tolerance=0)
    return alone.planned_peak


@pytest.mark.parametrize("way", ["ddp", "views", "parallelize"])
@pytest.mark.slow
def test_offloaded_tiled_and_paged_steps_give_the_same_weights(way):
    # Weights, gradients and two moments; then a copy of the gradients, or three buckets.
    least = (64 + (6 if way == "parallelize" else 16)) * MiB
    for peak in on_ranks(2, every_method, way):
        assert least <= peak < least + 8 * MiB


def one_rank_too_large(way):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = snugfit.fit(Convolutions(), "8MiB", methods=["recompute"])
    outer = wrapped(model) if way == "ddp" else parallelize(model)
    needed = []

    def step(context):
        with context:
            outer(torch.ones(1, 3, 20 + 500 * rank(), 500)).sum().backward()
        outer(torch.ones(1, 3, 20, 20))

    for accumulating in False, True, False:
        outer(torch.ones(1, 3, 20, 20)).sum().backward()
        before = copy.deepcopy(dict(model.named_parameters()))
        quietly = outer.no_sync() if way == "ddp" else no_sync(model)
        text = "^A budget" if rank() else "^on rank 1: A budget"
        with pytest.raises(snugfit.BudgetError, match=text) as caught:
            step(quietly if accumulating else nullcontext())
        assert_close(dict(model.named_parameters()), before, tolerance=0)
        needed.append(caught.value.needed)
    snugfit.fit(model, needed[0], methods=["recompute"])
    outer(torch.ones(1, 3, 20 + 500 * rank(), 500)).sum().backward()
    return needed


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ddp", "parallelize"])
def test_a_budget_error_on_one_rank_is_raised_on_all_and_the_job_can_go_on(way):
    first, second = on_ranks(2, one_rank_too_large, way)
    assert first == second


def order_of_events():
    events, all_reduce = [], dist.all_reduce
    with float64(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET", 2000)
        patch.setattr(
            dist, "all_reduce", lambda *a, **k: events.append("sent") or all_reduce(*a, **k)
        )
        model = Convolutions()
        del model.sometimes, model.never
        model = snugfit.fit(parallelize(model.body), "10MiB")
        model[0].weight.register_post_accumulate_grad_hook(lambda _: events.append("first layer"))
        model(torch.ones(1, 3, 256, 256)).mean().backward()
    return events, snugfit.report(model).tiles


def test_gradients_are_sent_before_a_tiled_pass_has_reached_the_first_layer():
    for events, tiles in on_ranks(2, order_of_events):
        assert tiles > 1
        assert events.index("first layer") >= 3


def mistakes():
    layers = [nn.Linear(4, 4), nn.Linear(4, 4 + rank())]
    with pytest.raises(ValueError, match=r"'1.weight' is .*\(4, 4\).* rank 0, .*\(5, 4\).* rank 1"):
        parallelize(nn.Sequential(*layers))
    with pytest.raises(ValueError, match=r"'1.weight' is missing on rank 0"):
        parallelize(nn.Sequential(*layers[: 1 + rank()]))
    with pytest.raises(ValueError, match="different values of split"):
        parallelize(layers[0], split=["batch", "space"][rank()])
    system.available_bytes = lambda: 10 * 2**30  # the real figure changes with other tests
    model = snugfit.fit(parallelize(layers[0]))
    with pytest.raises(ValueError, match="parallelized already"):
        parallelize(model)
    with pytest.raises(RankError, match=r"out of step.*rank 1 is exchanging their settings"):
        parallelize(nn.Linear(1, 1)) if rank() else model(torch.ones(4))
    return fitting_of(model).session().planning.budget / system.available_bytes()


def test_mistakes_are_named_and_ranks_share_the_machine():
    for share in on_ranks(2, mistakes):
        assert share == pytest.approx(0.9 / 2, rel=1e-3)


def losing_a_rank(split):
    model = parallelize(Convolutions().body, split=split, timeout=60)
    x = torch.ones(1, 3, 64, 64, requires_grad=True)
    if rank() == 1:
        model[4].weight.register_hook(lambda _: os.kill(os.getpid(), 9))
    with pytest.raises(RankError, match="lost touch"):
        model(x).sum().backward()
    return True


@pytest.mark.parametrize("split", ["batch", "space"])
def test_a_rank_that_is_killed_in_mid_step_ends_the_other(split):
    assert on_ranks(2, losing_a_rank, split, killed=[1]) == [True, None]


def test_a_single_process_is_left_as_it_is():
    model = nn.Linear(2, 2)
    before = copy.deepcopy(vars(model)).keys()
    for split in "batch", "space":
        assert parallelize(model, split=split) is model
    assert vars(model).keys() == before
    assert not model._forward_hooks
    assert not dist.is_initialized()
    for wrong in {"split": "rows"}, {"partitions": 0}, {"partitions": True}, {"timeout": -1}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            parallelize(model, **wrong)

"""An update that runs within the next forward pass, against plain PyTorch, bit for bit."""

import copy
from contextlib import nullcontext, suppress
from functools import partial
from itertools import groupby

import pytest
import random_programs
import torch
from devices import room_of
from pages import UNTILED, heavy, loss_of, same_when_paged, steps
from torch import nn, optim
from twins import assert_same, state_of

import snugfit
from snugfit.capture.kernel import Kernel
from snugfit.checkpoint.streaming import is_paged
from snugfit.distributed.parallel.pieces import pages_of
from snugfit.fitting import active, deferral

pytestmark = pytest.mark.any_device
BUDGET = room_of("4MiB")  # the update of a layer takes 1.5 MiB


@pytest.fixture(autouse=True)
def however_short_the_call(monkeypatch):
    monkeypatch.setattr(deferral, "_RECORDING", 0.0)


def is_deferred(model):
    with active.suspended():
        pages = pages_of(model[0].weight)
    return bool(pages and pages.tape.update)


def warmed_up(fit, model, make=optim.AdamW):
    """Returns the optimizer after its second step, which is the first that can wait."""
    optimizer = make(model.parameters())
    fit(model, optimizer=optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    assert is_deferred(model) == is_paged(model[0].weight)
    return optimizer


def fitted(model, **options):
    return snugfit.fit(model, BUDGET, **options)


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels that have run for the first time."""
    names, run = [], Kernel.run

    def watched(kernel):
        names.extend([kernel.operator.name] * (not kernel.done))
        run(kernel)

    monkeypatch.setattr(Kernel, "run", watched)
    return names


@pytest.mark.parametrize("in_a_block", [False, True])
def test_each_weight_is_updated_just_before_its_layer(in_a_block, ran):
    model = heavy()
    with snugfit.budget(BUDGET, model) if in_a_block else nullcontext():
        fit = (lambda *_, **__: None) if in_a_block else fitted
        optimizer = warmed_up(fit, model, partial(optim.AdamW, foreach=False))
        optimizer.zero_grad()
        ran.clear()
        loss_of(model)
        order = [name for name, _ in groupby(it for it in ran if it in ("addmm", "addcdiv_"))]
    assert order == ["addcdiv_", "addmm"] * 12


def look(name, weight):
    match name:
        case "an op":
            return weight.sum()
        case "a list":
            return weight[0].tolist()
        case "a copy":
            return copy.deepcopy(weight)
        case "a write":
            return weight.detach().mul_(0.5).clone()
        case "the gradient":
            return weight.grad.clone()
        case "new data":
            weight.data = torch.ones(256, 256) / 256
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["an op", "a list", "a copy", "a write", "the gradient", "new data"]
)
@pytest.mark.parametrize("inside", [False, True])
def test_whatever_looks_at_a_weight_sees_it_updated(name, inside):
    def program(fit):
        model, seen = heavy(), []
        optimizer, weight = warmed_up(fit, model), [*model.parameters()][-2]
        if inside:
            model[2].register_forward_hook(lambda *_: seen.append(look(name, weight)))
        else:
            seen.append(look(name, weight))
        return loss_of(model).detach(), seen, steps(model, optimizer, 0)

    same_when_paged(program, BUDGET, **UNTILED)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("fused", [False, True])
def test_a_learning_rate_in_a_tensor_may_change_after_the_step(kind, fused):
    def program(fit):
        model = heavy()
        make = partial(kind, lr=torch.tensor(0.01), fused=fused, foreach=False)
        optimizer = warmed_up(fit, model, make)
        optimizer.param_groups[0]["lr"].fill_(1.0)
        return steps(model, optimizer, 1)

    same_when_paged(program, BUDGET, **UNTILED)


class Watchful(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_model_that_branches_or_skips_a_layer():
    def program(fit):
        model = heavy(Watchful())
        optimizer = warmed_up(fit, model)
        model[-3].forward = lambda x: x
        return steps(model, optimizer, 2)

    same_when_paged(program, BUDGET, **UNTILED)


def test_a_call_that_needs_tiles_after_a_sync_point():
    class Widening(nn.Module):
        copies = 1

        def forward(self, x):
            return x.repeat(self.copies, 1) if x.isfinite().all() else x

    def program(fit):
        model = heavy()
        model.insert(3, widening := Widening())
        model.append(nn.Linear(256, 1))
        optimizer = warmed_up(fit, model, partial(optim.SGD, lr=0.1))
        widening.copies = 256
        return steps(model, optimizer, 1)[1]

    report = same_when_paged(program, room_of("5MiB"), compare=torch.testing.assert_close)
    assert report.tiles > 1


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 3, 20, 41])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_call_that_fails_loses_nothing_of_the_update(error, at, monkeypatch):
    def program(fit):
        model, call, count = heavy(), Kernel._call, iter(range(at, -(10**6), -1))
        optimizer = warmed_up(fit, model)

        def failing(*args):
            if not next(count):
                raise error
            return call(*args)

        with monkeypatch.context() as patch, suppress(error):
            patch.setattr(Kernel, "_call", failing)
            model(torch.ones(16, 256))
        return steps(model, optimizer, 1)

    same_when_paged(program, BUDGET, **UNTILED)


def test_a_refused_call_loses_nothing_of_the_update():
    def program(fit):
        model = heavy()
        optimizer = warmed_up(fit, model)
        hook = model[4].register_forward_hook(lambda *args: args[-1].repeat(2**10, 1))
        with suppress(snugfit.BudgetError):
            model(torch.ones(16, 256))
        hook.remove()
        return steps(model, optimizer, 1)

    same_when_paged(program, BUDGET, **UNTILED)


def test_a_kernel_that_cannot_run_leaves_a_model_that_can_be_read(monkeypatch):
    warmed_up(fitted, model := heavy())
    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "_call", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError, match="only some"):
            model[0].weight.sum()
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_save_and_release_finish_it(tmp_path):
    torch.manual_seed(0)
    warmed_up(lambda *_, **__: None, plain := heavy())
    for finish in snugfit.release, lambda it: snugfit.load(it, saved(it, tmp_path)):
        torch.manual_seed(0)
        warmed_up(fitted, model := heavy())
        finish(model)
        assert_same(state_of(model), state_of(plain))


def saved(model, folder):
    snugfit.save(model, folder / "saved")
    return folder / "saved"


def test_it_does_not_wait_for_a_call_that_takes_longer_to_record_than_to_run(monkeypatch):
    monkeypatch.setattr(deferral, "_RECORDING", 60.0)
    optimizer = optim.AdamW((model := fitted(heavy())).parameters())
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
    assert is_paged(model[0].weight)
    assert not is_deferred(model)


@pytest.mark.cpu_only("the programs use numpy's aliases")
@pytest.mark.parametrize("end", [30, pytest.param(150, marks=pytest.mark.slow)])
def test_random_programs_see_what_plain_pytorch_does(end, earlier_garbage_stays):
    modes = random_programs.MODES
    seeds = [seed for seed in range(end) if modes[seed % len(modes)] == "paged"]
    assert not any(random_programs.check(seed).went_over for seed in seeds)

"""How a block begins and ends, what it refuses, and what happens to budgets inside it."""

import copy
import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from blocks import weights
from kernel_counters import linux_only, open_files
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader, Dataset
from twins import assert_same, batch, stack

import snugfit
from snugfit.capture import paged
from snugfit.units import MiB


def train(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def state_of_torch():
    gc.collect()
    owners = torch.Tensor, nn.Module, nn.Parameter, torch.Generator, torch._functorch.apis
    return (
        [dict(vars(owner)) for owner in (*owners, torch.utils.data.dataloader._BaseDataLoaderIter)],
        torch.overrides._get_current_function_mode_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.autograd.Variable._execution_engine,
        torch._dynamo.eval_frame._stance,
        threading.active_count(),
    )


@linux_only
@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_nothing_outlasts_a_block(error, tmp_path):
    plain, x = stack(depth=8, width=512), batch(8, 512)
    model = copy.deepcopy(plain)
    train(plain, x)
    before, hooks = state_of_torch(), set(optimizers._global_optimizer_pre_hooks)
    with (
        pytest.raises(error) if error else nullcontext(),
        snugfit.budget("7MiB", model, spill_dir=tmp_path),
    ):
        train(model, x)
        assert open_files(tmp_path)
        large = torch.ones(2000, 2000) + 1
        if error:
            raise error
    assert_same(weights(model), weights(plain))
    assert {type(it) for it in model.parameters()} == {nn.Parameter}
    assert (type(large), large.sum()) == (torch.Tensor, 8_000_000)
    assert state_of_torch() == before
    assert set(optimizers._global_optimizer_pre_hooks) <= hooks
    assert not open_files(tmp_path)


def test_a_call_that_cannot_fit_is_refused_with_its_line_and_earlier_steps_stand():
    plain = stack()
    model, x = copy.deepcopy(plain), batch(64)
    train(plain, x)

    def program(size):
        with snugfit.budget(size, methods=["recompute"]):
            train(model, x)
            torch.ones(1500, 1500).exp().sum().item()

    with pytest.raises(snugfit.BudgetError) as caught:
        program("4MiB")
    assert f"{__file__}:{inspect.getsourcelines(program)[1] + 3}" in str(caught.value)
    assert_same(weights(model), weights(plain))
    program(caught.value.needed)


def test_an_update_that_cannot_fit_is_refused_before_it_changes_anything():
    model = stack(depth=4, width=512)
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(weights(model))

    def program(size):
        with snugfit.budget(size, disk_budget=0):
            model.zero_grad()
            model(batch(8, 512)).sum().backward()
            optimizer.step()

    with pytest.raises(snugfit.BudgetError, match=r"Adam\.step \(.*test_blocks\.py") as caught:
        program("12MiB")
    assert_same(weights(model), before)
    assert not optimizer.state
    program(caught.value.needed)


@pytest.mark.parametrize("disk_budget", [0, "4MiB"])
def test_a_growing_list_of_outputs_is_refused_with_the_line_that_made_them(disk_budget):
    model, kept = stack(depth=2), []

    def program():
        with torch.no_grad(), snugfit.budget("4MiB", disk_budget=disk_budget):
            while len(kept) < 100:
                kept.append(model(batch()).tanh())

    with pytest.raises(snugfit.BudgetError, match="The program itself keeps") as caught:
        program()
    assert f"{__file__}:{inspect.getsourcelines(program)[1] + 3}" in str(caught.value)
    assert all(output.isfinite().all() for output in kept)


def test_an_inner_block_lowers_the_budget_and_never_raises_it():
    model = stack(depth=12)
    with snugfit.budget("64MiB") as outer:
        train(model, batch())
        with snugfit.budget("4MiB") as lower:
            train(model, batch())
        with snugfit.budget("1GiB") as higher:
            train(model, batch())
    reports = [snugfit.report(scope) for scope in (outer, lower, higher)]
    assert [report.budget for report in reports] == [64 * MiB, 4 * MiB, 64 * MiB]
    assert reports[1].measured_peak <= 4 * MiB < reports[2].measured_peak
    assert reports[0].ops_recomputed == reports[1].ops_recomputed


def test_a_fitted_model_runs_within_the_blocks_budget_and_then_within_its_own_again():
    plain, x = stack(depth=8, width=512), batch(8, 512)
    model = snugfit.fit(copy.deepcopy(plain), "6MiB")
    for _ in range(3):
        train(plain, x)
    train(model, x)
    with snugfit.budget("10MiB") as scope:
        train(model, x)
    assert 6 * MiB < snugfit.report(scope).measured_peak <= 10 * MiB
    assert all(paged.owner_of(layer.weight) for layer in model[::2])
    train(model, x)
    assert snugfit.report(model).measured_peak <= 6 * MiB
    snugfit.release(model)
    assert_same(weights(model), weights(plain))


def test_weights_that_the_device_cannot_hold_stay_paged_until_release(monkeypatch):
    plain = stack(depth=8, width=512)
    model = copy.deepcopy(plain)
    with monkeypatch.context() as patch, snugfit.budget("6MiB", model):
        patch.setattr("snugfit.system.available_bytes", lambda: MiB)
    assert paged.owner_of(model[0].weight)
    assert_same(model(x := batch(8, 512)).detach(), plain(x).detach())
    snugfit.release(model)
    assert_same(weights(model), weights(plain))


def test_blocks_in_two_threads_each_keep_their_own_budget():
    plain, x, together = stack(depth=12), batch(), threading.Barrier(2, timeout=60)
    models = [copy.deepcopy(plain) for _ in range(2)]

    def program(model, size):
        model[0].register_forward_hook(lambda *_: [together.wait(), None][1])
        with snugfit.budget(size, methods=["offload", "recompute"]) as scope:
            for _ in range(4):
                train(model, x)
        return snugfit.report(scope)

    before = state_of_torch()
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(program, models, [3 * MiB, 5 * MiB]))
    for _ in range(4):
        train(plain, x)
    assert_same(weights(*models), weights(plain, plain))
    assert 0 < reports[0].planned_peak <= 3 * MiB < reports[1].planned_peak <= 5 * MiB
    assert state_of_torch() == before


class _Large(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        whole = torch.full((2000, 2000), float(index))
        assert type(whole) is torch.Tensor
        return whole[0, :32].clone()


@pytest.mark.parametrize("workers", [0, 1])
def test_data_sets_and_their_workers_stay_outside(workers):
    with snugfit.budget("2MiB") as scope:
        sums = [x.sum().item() for x in DataLoader(_Large(), 2, num_workers=workers)]
    assert (sums, snugfit.report(scope).tiles) == ([32, 160], 1)


def test_an_object_that_holds_models_stands_for_them():
    holder = SimpleNamespace(name="a pipeline", parts=[stack(depth=4, width=512) for _ in range(2)])
    with snugfit.budget("4MiB", holder):
        assert all(paged.owner_of(part[0].weight) for part in holder.parts)
    with pytest.raises(TypeError, match=r"str holds no torch\.nn\.Module"):
        snugfit.budget("4MiB", "a name")


def test_a_budget_is_checked_at_once_and_has_no_report_before_it_is_entered():
    with pytest.raises(ValueError, match="8G"):
        snugfit.budget("8G")
    with pytest.raises(RuntimeError, match="has not been entered"):
        snugfit.report(snugfit.budget("8GiB"))


@pytest.mark.parametrize("size", ["3MiB", "1GiB"])
def test_the_bookkeeping_of_a_long_run_stays_flat(size):
    model, used = stack(depth=6), []
    optimizer = torch.optim.AdamW(model.parameters())
    with snugfit.budget(size):
        for step in range(91):
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(model(batch()), torch.randint(32, (2048,))).backward()
            optimizer.step()
            if step in (30, 90):
                gc.collect()
                used.append(len(gc.get_objects()))
    assert used[1] - used[0] < 30

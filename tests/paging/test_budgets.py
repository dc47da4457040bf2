"""When a model is paged, and what that takes of memory and of a disk."""

import copy
import errno
import os

import pytest
import torch
from devices import fixed_bytes, room_of
from kernel_counters import in_a_new_process, linux_only
from pages import BUDGET, UNTILED, heavy, loss_of, same_when_paged, steps
from torch import nn, optim
from twins import Net, assert_same, same_when_fitted, stack, state_of

import snugfit
from snugfit.checkpoint.streaming import is_paged

pytestmark = pytest.mark.any_device


def trained(fit, make=heavy):
    model = make()
    optimizer = optim.AdamW(model.parameters())
    return steps(fit(model, optimizer=optimizer), optimizer)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-12)


def test_a_model_that_fits_is_not_paged():
    model = heavy()
    optimizer = optim.AdamW(model.parameters())
    steps(snugfit.fit(model, room_of("16MiB"), optimizer=optimizer), optimizer)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("branches", [False, True])
def test_paging_starts_within_a_call_that_needs_the_room(branches):
    calls = []

    def run(net, x):
        calls.append(1)
        x = net.body(x)
        return x.sum() if branches and x.sum() > 1e9 else x.square().mean()

    def program(fit):
        model = fit(Net(run, body=heavy().requires_grad_(False)))
        assert not is_paged(model.body[0].weight)
        model(x := torch.randn(256, 256, requires_grad=True)).backward()
        return x.grad

    same_when_paged(program, "3.6MiB", **UNTILED)
    assert len(calls) == 2


def test_min_pages_heavy_weights():
    report = same_when_paged(lambda fit: trained(fit, lambda: stack(depth=24, width=256)), "min")
    assert report.budget - fixed_bytes() < report.plain_peak / 8


@pytest.mark.parametrize("options", [{}, UNTILED])
def test_the_budget_that_a_refusal_names_works(options):
    model = heavy()
    before, optimizer = copy.deepcopy(model.state_dict()), optim.AdamW(model.parameters())
    snugfit.fit(model, "100KiB", optimizer=optimizer, **options)
    with pytest.raises(snugfit.BudgetError) as refused:
        loss_of(model)
    assert_same(model.state_dict(), before)
    assert refused.value.needed < BUDGET
    same_when_paged(trained, refused.value.needed, **options)


@pytest.mark.parametrize("options", [{"disk_budget": "1MiB"}, {"methods": ["recompute"]}])
@pytest.mark.cpu_only("a GPU pages to the host's memory first")
def test_with_too_little_disk_the_refusal_says_how_much(options):
    model = snugfit.fit(heavy(), BUDGET, **options)
    with pytest.raises(snugfit.BudgetError, match=r"disk_budget of 6.00 MiB"):
        loss_of(model)
    assert not is_paged(model[0].weight)


def test_a_subclass_that_cannot_be_paged_is_named():
    class Packed(nn.Parameter):
        pass

    model = heavy()
    for layer in model[::2]:
        layer.weight = Packed(layer.weight.data)
    with pytest.raises(snugfit.BudgetError, match="Packed, which cannot be paged"):
        loss_of(snugfit.fit(model, BUDGET))


@linux_only
@pytest.mark.cpu_only("a GPU pages to the host's memory first")
def test_a_full_disk_is_found_before_anything_changes(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    model = heavy()
    with pytest.raises(OSError, match="cannot be reserved: No space"):
        snugfit.fit(model, BUDGET, optimizer=optim.AdamW(model.parameters()))
    assert not is_paged(model[0].weight)


@linux_only
@pytest.mark.cpu_only("a GPU pages to the host's memory first")
def test_steps_write_only_to_what_was_reserved(monkeypatch):
    reserved, written, fallocate, pwrite = [], [], os.posix_fallocate, os.pwrite
    monkeypatch.setattr(
        os, "posix_fallocate", lambda f, at, n: reserved.append(at + n) or fallocate(f, at, n)
    )
    monkeypatch.setattr(
        os, "pwrite", lambda f, data, at: written.append(at + len(data)) or pwrite(f, data, at)
    )
    same_when_paged(trained)
    assert max(written) <= reserved[0]


@pytest.mark.filterwarnings("ignore::snugfit.BudgetWarning")  # that meter sees Python's own memory
def test_the_portable_paths(monkeypatch):
    monkeypatch.setattr("snugfit.system.LINUX", False)
    same_when_fitted(trained, "6MiB")


@pytest.mark.slow
@pytest.mark.parametrize("foreach", [False, True])
def test_a_layer_larger_than_the_budget_is_tiled(foreach):
    def program(fit):
        model = nn.Sequential(nn.Linear(256, 16384), nn.GELU(), nn.Linear(16384, 256)).double()
        optimizer = optim.AdamW(model.parameters(), foreach=foreach)
        fit(model, optimizer=optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                model(torch.randn(8, 256).double()).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return state_of(model)

    assert same_when_paged(program, "24MiB", compare=close).tiles > 1


@pytest.mark.slow
def test_a_layer_and_its_activations_are_both_larger_than_the_budget():
    """With 128 tokens in each of two samples, they have as many elements as the weights."""

    def run(net, x):
        return net.down(net.gate(x).relu() * net.up(x)).square().mean()

    def program(fit):
        wide = {name: nn.Linear(256, 16384) for name in ("gate", "up")}
        model = Net(run, **wide, down=nn.Linear(16384, 256)).double()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        fit(model, optimizer=optimizer)
        for _ in range(2):  # the second adds to gradients that were written in blocks
            model(torch.randn(2, 128, 256).double()).backward()
        optimizer.step()
        return state_of(model)

    assert same_when_paged(program, "28MiB", compare=close).tiles > 1


def test_a_tied_table_larger_than_the_budget_is_tiled():
    def run(net, tokens):
        logits = nn.functional.linear(net.table(tokens).tanh(), net.table.weight) / 16
        return nn.functional.cross_entropy(logits, tokens.roll(1))

    def program(fit):
        model = Net(run, table=nn.Embedding(16384, 256, padding_idx=3)).double()
        optimizer = optim.AdamW(model.parameters())
        fit(model, optimizer=optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.tensor([3, 3, 9, 9, 16383, 8000, 0, 12001])).backward()
            optimizer.step()
        return state_of(model)

    assert same_when_paged(program, "24MiB", compare=close).tiles > 1


@linux_only
@pytest.mark.slow
@pytest.mark.cpu_only("it measures the host's memory")
def test_the_kernel_agrees_through_steps_saving_and_loading(tmp_path):
    in_a_new_process(f"""
        import torch, snugfit
        from kernel_counters import reset_high_water_mark, status
        from twins import stack

        def run(depth, width, budget):
            model = stack(depth=depth, width=width)
            optimizer = torch.optim.AdamW(model.parameters())
            snugfit.fit(model, budget, optimizer=optimizer)
            reset_high_water_mark()
            for _ in range(2):
                for _ in range(2):
                    model(torch.randn(64, width)).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                model.zero_grad()
            torch.save([model.state_dict(), optimizer.state_dict()], {str(tmp_path / "file")!r})
            model.load_state_dict(model.state_dict())
            weights, state = torch.load({str(tmp_path / "file")!r}, mmap=True)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            return status("VmHWM")

        run(12, 256, "2MiB")
        before = status("VmRSS")
        taken = run(10, 3000, "160MiB") - before  # plain PyTorch takes 1.4 GiB
        assert taken < 190 * 2**20, taken
    """)


def test_a_tiled_forward_plan_counts_the_kernel_that_makes_a_paged_gradient():
    def report_in(budget):
        front = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 288, 1)
        head = nn.Conv2d(288, 1024, 1), nn.Flatten(), nn.Linear(1024, 256)
        tail = [nn.Linear(256, 256) for _ in range(6)]
        model = snugfit.fit(nn.Sequential(*front, *head, *tail).double(), room_of(budget))
        try:
            model(torch.randn(1, 3, 256, 256).double()).mean().backward()
            return snugfit.report(model)
        except snugfit.BudgetError:
            return None
        finally:
            snugfit.release(model)

    reports = [report for mib in (14, 15, 17) if (report := report_in(f"{mib}MiB"))]
    assert reports[-1].tiles > 1
    assert all(report.planned_peak <= report.budget for report in reports)

"""Bad input and faults: a clear error or none, intact weights, and a next step that runs."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from kernel_counters import linux_only, open_files
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from twins import WAYS, Net, assert_same, batch, same_when_fitted, stack, state_of, train

import snugfit
from snugfit import system
from snugfit._torch.modes import ThreadMode
from snugfit.capture.kernel import Kernel
from snugfit.errors import SpillError, UnsupportedError


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"budget": "lots"}, ValueError, "budget='lots'.*8GiB"),
        ({"budget": 0}, ValueError, "above zero"),
        ({"budget": -5}, ValueError, "not a number of bytes"),
        ({"budget": 0.8}, ValueError, "not a number of bytes"),
        ({"budget": float("nan")}, ValueError, "not a number of bytes"),
        ({"budget": None}, TypeError, "not a size"),
        ({"budget": True}, TypeError, "not a size"),
        ({"disk_budget": "4G"}, ValueError, "disk_budget='4G'"),
        ({"methods": ["swap"]}, ValueError, "'swap' is not one of"),
        ({"optimizer": "adam"}, TypeError, "Optimizer"),
        ({"criterion": torch.nn.functional.mse_loss}, TypeError, "criterion must be"),
        ({"device": "mps"}, UnsupportedError, "no runtime.*'mps'.*cpu"),
        ({"device": "xla:0"}, UnsupportedError, "no runtime.*'xla'.*cpu"),
        ({"spill_dir": "/no/such/folder"}, SpillError, "No such file.*spill_dir"),
        ({"spill_dir": __file__}, SpillError, "Not a directory.*spill_dir"),
        pytest.param({"spill_dir": "/proc"}, SpillError, "writable", marks=linux_only),
        pytest.param({"spill_dir": "/dev/shm"}, SpillError, "tmpfs.*RAM", marks=linux_only),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(options, error, cause):
    model = snugfit.fit(stack(), "1GiB")
    with pytest.raises(error, match=cause):
        snugfit.fit(model, **options)
    train(model, batch(8))
    assert snugfit.report(model).budget == 2**30


def stateful():
    def run(net, x):
        net.calls += 1
        return net.body(x)

    return Net(run, body=stack(nn.BatchNorm1d(32), nn.Dropout()), calls=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("budget", [1, "500KiB"])
def test_an_impossible_budget_changes_nothing_and_names_one_that_works(budget, way):
    model, x = snugfit.fit(stateful(), budget, **WAYS[way]), batch()
    before = state_of(model)
    with pytest.raises(
        snugfit.BudgetError, match=r"(?s)layer 'body.\d+' \(.*\.py:\d+\).*raise the"
    ) as caught:
        model(x)
    assert_same(state_of(model), before)
    assert (model.calls, caught.value.lower_bound) == (0, False)

    def program(fit):
        model = fit(stateful())
        for _ in range(3):  # a loss that needs room of its own is no part of what a call names
            model(batch()).sum().backward()
        return state_of(model)

    same_when_fitted(program, caught.value.needed, **WAYS[way])


def test_a_smaller_batch_runs_after_a_budget_error():
    def program(fit):
        model, large = fit(stateful()), batch(50_000)
        if "forward" not in vars(model):
            return train(model, batch())
        with pytest.raises(snugfit.BudgetError) as caught:
            model(large)
        assert caught.tb  # a retry in an `except` block has the failed call's tensors alive too
        return train(model, batch())

    same_when_fitted(program, "4MiB")


def test_past_a_branch_on_data_the_need_is_a_lower_bound():
    def run(net, x):
        x = net.small(x)
        return net.large(x) if x.sum() else x

    model = Net(run, small=stack(nn.BatchNorm1d(32), nn.Dropout()), large=nn.Linear(32, 4096))
    x, budget, needs = batch(), 1, []
    before = state_of(model)
    for _ in range(2):
        with pytest.raises(snugfit.BudgetError, match="lower bound") as caught:
            snugfit.fit(model, budget)(x)
        assert_same(state_of(model), before)
        assert caught.value.lower_bound
        needs.append(budget := caught.value.needed)
    assert needs[0] < needs[1]
    train(snugfit.fit(model, budget), x)


def test_a_saved_tensor_changed_in_place_is_an_error_as_in_plain():
    model = snugfit.fit(Net(lambda net, x: net.body(x).exp().mul_(2), body=stack()), "min")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(model, batch())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["raise", "shape", "index", "hook"])
def test_the_next_step_runs_after_the_users_exception(fault, way):
    def run(net, x, fault=None):
        x = net.first(x)
        if fault == "raise":
            raise RuntimeError("mine")
        if fault == "hook":
            x.register_hook(lambda _: torch.ones(2) @ torch.ones(3))
        x = x[:, 1:] if fault == "shape" else x[torch.tensor([10**6])] if fault == "index" else x
        return net.second(x)

    def program(fit):
        model = fit(Net(run, first=stack(nn.Dropout()), second=stack()))
        with pytest.raises((RuntimeError, IndexError)) as caught:
            train(model, batch(), fault)
        model.zero_grad()
        torch.manual_seed(1)
        return caught.type, str(caught.value), train(model, batch())

    same_when_fitted(program, **WAYS[way])


def survives(fault, **options):
    """`fault` takes a step that must fail. Afterwards the model trains as if nothing had been."""

    def program(fit):
        model, x = fit(stack(nn.LayerNorm(32), nn.Dropout(), depth=8)), batch()
        if "forward" in vars(model):
            fault(lambda: train(model, x))
        model.zero_grad()
        torch.manual_seed(1)
        return train(model, x)

    return same_when_fitted(program, **options)


@pytest.mark.parametrize("after", [0, 5, 39, 52, 70])
def test_the_next_step_runs_after_ctrl_c(monkeypatch, after):
    calls, run = count(), Kernel.run

    def interrupted(kernel):
        run(kernel)
        if next(calls) == after:
            signal.raise_signal(signal.SIGINT)

    def fault(step):
        with pytest.raises(KeyboardInterrupt):
            step()

    monkeypatch.setattr(Kernel, "run", interrupted)
    survives(fault, disk_budget="3MiB")


@pytest.mark.parametrize("manager", [ThreadMode, torch.no_grad, torch.inference_mode])
def test_ctrl_c_does_not_leave_a_mode_on(manager):
    leave = manager.__exit__

    def fault(step):
        with pytest.MonkeyPatch.context() as patch:

            def interrupted(*args):
                patch.undo()
                signal.raise_signal(signal.SIGINT)
                return leave(*args)

            patch.setattr(manager, "__exit__", interrupted)
            with pytest.raises(KeyboardInterrupt):
                step()
        assert torch.is_grad_enabled()
        assert not _get_current_dispatch_mode()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    survives(fault)


def test_a_second_ctrl_c_does_not_wait_for_an_op():
    presses = []

    def stuck(net, x):
        for press in range(5):
            presses.append(press)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        snugfit.fit(Net(stuck, body=stack()), "min")(batch())
    assert presses == [0, 1]


@linux_only
def test_a_full_disk_is_named_and_planned_around(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fault(step):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        with pytest.raises(SpillError, match=r"disk is full.*spill_dir"):
            step()

    try:
        report = survives(fault, spill_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert report.bytes_offloaded <= 2**20
    assert not open_files(tmp_path)


@linux_only
@pytest.mark.parametrize(("call", "code"), [("pwrite", errno.ENOSPC), ("preadv", errno.EIO)])
def test_the_next_step_runs_once_the_disk_works_again(call, code):
    def broken(*_):
        raise OSError(code, os.strerror(code))

    def fault(step):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, call, broken)
            with pytest.raises(SpillError, match=os.strerror(code)):
                step()

    assert survives(fault, budget="3MiB", methods="offload").bytes_offloaded


@pytest.mark.slow
@linux_only
def test_a_killed_job_leaves_no_file_and_does_not_disturb_another(tmp_path):
    code = """if True:
        import sys, snugfit, twins
        model = snugfit.fit(twins.stack(), "min", methods="offload", spill_dir=sys.argv[1])
        while True:
            twins.train(model, twins.batch())
            if not hasattr(model, "told"):
                model.told = print("spilling", flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"spilling\n"
            assert open_files(tmp_path, job.pid)
            survives(lambda step: step(), methods="offload", spill_dir=tmp_path)
        finally:
            job.kill()
    assert not list(tmp_path.iterdir())


def test_models_train_in_threads_of_their_own():
    models, x = [stack() for _ in range(3)], batch()
    want = [train(model, x)[1][0] for model in models]

    def job(model):
        snugfit.fit(model, "min")
        for _ in range(4):
            model.zero_grad()
            gradients = train(model, x)[1][0]
        return gradients

    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(job, models)), want)


@linux_only
@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/job/step\n", "job/memory.max": "5000",
         "job/memory.current": "3000", "job/memory.stat": "anon 1\ninactive_file 1000\n",
         "job/step/memory.max": "max"},
        {"proc/self/cgroup": "0::/outside\n", "memory.high": "4000", "memory.current": "1000"},
        {"proc/self/cgroup": "5:cpu:/\n4:memory:/a\n", "memory/a/memory.limit_in_bytes": "3500",
         "memory/a/memory.usage_in_bytes": "500"},
    ],
    ids=["a job", "a container", "version 1"],
)  # fmt: skip
def test_free_memory_is_within_the_cgroups_limit(tmp_path, files):
    for name, text in {"proc/meminfo": "MemAvailable: 1000 kB\n", **files}.items():
        file = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    assert system.available_bytes(tmp_path) == 3000


def test_auto_leaves_headroom_in_what_is_free(monkeypatch):
    monkeypatch.setattr(system, "available_bytes", lambda: 10 * 2**30)
    model = snugfit.fit(stack())
    train(model, batch())
    assert snugfit.report(model).budget == pytest.approx(9 * 2**30, rel=1e-3)


def test_unique_has_room_for_its_indices():
    def run(net, x):
        for layer in net.layers:
            x = layer(x).tanh()
            x = x * x.detach().unique(return_inverse=True, return_counts=True)[1].cos()
        return x

    def program(fit):
        model = fit(Net(run, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(8))))
        return train(model, batch(10_000))

    report = same_when_fitted(program, "28MiB")
    assert report.measured_peak <= report.budget < report.plain_peak

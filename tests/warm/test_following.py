"""Steps that follow a trace give plain PyTorch's bits, and do none of the work of recording."""

import gc
import logging
import weakref
from unittest import mock

import devices
import pytest
import torch
import transformers
from torch import nn
from traces import watched_traces
from twins import WAYS, Net, assert_saved_memory, batch, same_when_fitted, stack, state_of, train

import snugfit
from snugfit._torch import engine_proxy
from snugfit.capture.recorder import Recorder
from snugfit.engine.warm import extension

pytestmark = pytest.mark.any_device
BUDGET = "3MiB"  # 12 activations of `stack` on `batch`, which has some 20


def deep(*extra):
    return stack(*extra, depth=8)


def steps(build, inputs, budget=BUDGET, step=train, **options):
    """Trains on each input, with and without snugfit. Returns the report and the traces."""

    def program(fit):
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        fit(model, optimizer=optimizer)
        seen = []
        for given in inputs():
            optimizer.zero_grad()
            seen.append(step(model, given))
            optimizer.step()
        return seen

    with watched_traces() as traces:
        return same_when_fitted(program, budget, **options), traces


def batches(*rows):
    return lambda: map(batch, rows or [2048] * 5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_state", [False, True])
def test_the_third_step_and_all_after_it_follow_the_trace(way, has_state):
    extra = (nn.Dropout(0.3), nn.BatchNorm1d(32), nn.ReLU(True)) * has_state
    report, traces = steps(lambda: deep(*extra), batches(), **WAYS[way])
    assert (traces.followed, traces.left) == (3, [])
    assert_saved_memory(report)
    assert report.measured_peak <= report.budget


def test_a_warm_step_runs_each_op_at_once_and_records_none():
    def run(net, x):
        hidden = net.layers(x)
        with torch._C.DisableTorchFunction():
            real.append(has_data(hidden))
        return hidden * 2

    def has_data(tensor):
        try:
            return bool(torch._C.TensorBase.data_ptr(tensor))
        except RuntimeError:
            return False

    real = []
    model = snugfit.fit(Net(run, layers=deep()), devices.room_of(BUDGET))
    for _ in range(3):
        model.zero_grad()
        model(batch()).sum().backward()
    with mock.patch.object(Recorder, "__torch_dispatch__", side_effect=AssertionError):
        model.zero_grad()
        model(batch()).sum().backward()
    assert real == [False, False, True, True]
    snugfit.release(model)


def test_shorter_inputs_follow_the_trace_of_a_longer_one():
    _, traces = steps(deep, batches(2048, 2000, 1990, 1700, 1999, 1500))
    assert (traces.followed, traces.left) == (4, [])


def test_growing_inputs_follow_a_trace_that_has_room_for_them():
    _, traces = steps(deep, batches(*range(2000, 2016, 2)))
    assert (traces.followed, traces.left) == (5, [])


def test_padding_that_aligns_a_growing_length_keeps_to_the_trace():
    def run(net, x):
        return net.layers(nn.functional.pad(x, (0, 0, 0, -len(x) % 8))[: len(x)])

    _, traces = steps(lambda: Net(run, layers=deep()), batches(*range(2003, 2019, 2)))
    assert (traces.followed, traces.left) == (5, [])


def test_a_much_longer_or_shorter_input_is_planned_for_itself():
    report, traces = steps(deep, batches(2048, 2048, 2048, 1300, 2048, 2600))
    assert (traces.followed, traces.left) == (2, [])
    assert report.measured_peak <= report.budget


def test_numbers_may_differ_from_step_to_step():
    def build():
        return Net(lambda net, x, heat, count: net.layers(x / heat) + count, layers=deep())

    def step(model, number):
        return train(model, batch(), 1 + number / 7, number)

    _, traces = steps(build, lambda: range(5), step=step)
    assert (traces.followed, traces.left) == (3, [])


def test_a_skip_connection_that_python_holds_is_evicted_and_brought_back():
    def run(net, x):
        kept = [x := layer(x).tanh() for layer in net.layers]
        while kept:
            x = x + kept.pop()
        return x

    def build():
        return Net(run, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(16)))

    for way in "offload", "recompute":
        report, traces = steps(build, batches(), **WAYS[way])
        assert (traces.followed, traces.left) == (3, [])
        assert report.measured_peak <= report.budget < report.plain_peak + devices.fixed_bytes()


def test_under_autocast():
    def step(model, x):
        with torch.autocast(devices.DEVICE, torch.bfloat16):
            output = model(x)
        output.cos().mean().backward()
        return output.detach(), state_of(model)

    _, traces = steps(deep, batches(), "1.75MiB", step)
    assert (traces.followed, traces.left) == (3, [])


def test_a_transformer_with_dropout_and_a_padding_mask():
    def build():
        config = transformers.GPT2Config(n_layer=4, n_embd=32, n_head=2, vocab_size=64)
        return transformers.GPT2LMHeadModel(config).to(devices.DEVICE).train()

    def step(model, length):
        ids = torch.randint(64, (4, length))
        mask = (torch.arange(length) < length - 3).long().expand(4, -1)
        loss = model(input_ids=ids, labels=ids, attention_mask=mask, use_cache=False).loss
        loss.backward()
        return loss.detach(), state_of(model)

    report, traces = steps(build, lambda: [64, 64, 64, 56, 48], "3.25MiB", step)
    assert (traces.followed, traces.left) == (3, [])
    assert_saved_memory(report)


def test_gradients_that_accumulate_have_a_trace_of_their_own():
    def step(model, x):
        return [train(model, x), train(model, x + 1)]

    _, traces = steps(deep, batches(), step=step)
    assert (traces.followed, traces.left) == (6, [])


def test_the_gradient_goes_on_to_the_users_own_nodes():
    def step(model, x):
        return train(model, x.requires_grad_().sin()), x.grad

    _, traces = steps(deep, batches(), step=step)
    assert (traces.followed, traces.left) == (3, [])


def test_a_dropped_graph_gives_its_memory_back_at_once():
    model = snugfit.fit(deep(), devices.room_of(BUDGET))
    for _ in range(2):
        train(model, batch())
        model.zero_grad()
    with watched_traces() as traces:
        output = model(x := batch())
        storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
        del x, output
        assert (traces.followed, storage.expired()) == (1, True)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert torch.autograd.Variable._execution_engine is engine_proxy._ENGINE


def test_without_the_compiled_code_each_step_is_recorded(monkeypatch, caplog):
    monkeypatch.setattr(extension, "_loaded", [])
    monkeypatch.setattr(extension, "SOURCE", extension.SOURCE.with_name("trace.h"))
    monkeypatch.setenv("CXX", "false")
    report, traces = steps(deep, batches())
    assert not traces.followed
    assert_saved_memory(report)
    assert sum("has to be recorded" in record.message for record in caplog.records) == 1


def test_the_log_says_what_is_followed_and_why_not(caplog):
    def run(net, x):
        hidden = net.layers(x)
        return hidden * hidden.sum().item() if looks else hidden * 2

    model = snugfit.fit(Net(run, layers=deep()), devices.room_of(BUDGET))
    with caplog.at_level(logging.INFO, "snugfit"):
        for looks in False, False, False, True, True, True:  # noqa: B007
            model.zero_grad()
            train(model, batch())
    assert "now follow a trace of 17 ops" in caplog.text
    assert "leaves its trace after 16 of 17 ops, since it calls aten::sum" in caplog.text
    assert "recorded each time, since it needs data in the middle of the call" in caplog.text
    snugfit.release(model)


def test_under_a_default_device():
    def step(model, x):
        with torch.device(devices.DEVICE):
            return train(model, x)

    _, traces = steps(deep, batches(), step=step)
    assert (traces.followed, traces.left) == (3, [])

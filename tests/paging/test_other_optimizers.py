"""Optimizers whose state is factored or quantised, or that read their data in a step."""

import copy
from importlib import import_module

import pytest
import torch
from torch import nn
from twins import Net, assert_same, same_when_fitted

import snugfit
from snugfit.backends import backend_for
from snugfit.capture.quantised import parts_of
from snugfit.capture.tensors import tensors_in
from snugfit.checkpoint.streaming import is_paged
from snugfit.engine.optimizer_state import state_of

slow = pytest.mark.slow


def named(name, weights, **settings):
    module, _, kind = name.rpartition(".")
    pytest.importorskip(module)
    return getattr(import_module(module), kind)(weights, **settings)


def residual(depth, width=256):
    layers = (nn.Linear(width, width, bias=False) for _ in range(depth))
    return nn.Sequential(*(Net(lambda net, x: x + net.it(x).sin(), it=it) for it in layers))


def tensors_of(optimizer):
    tables = optimizer.state.values()
    return parts_of(it for table in tables for it in table.values() if torch.is_tensor(it))


def stepping(name, settings, depth, was_paged):
    def program(fit):
        model = residual(depth)
        fit(model, optimizer=(optimizer := named(name, model.parameters(), **settings)))
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(8, 256)).square().mean().backward()
            optimizer.step()
        large = [it for it in tensors_of(optimizer) if it.nbytes > 2**15]
        was_paged.append(all(map(is_paged, [*model.parameters(), *large])))
        return copy.deepcopy((model.state_dict(), tensors_of(optimizer)))

    return program


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("torch.optim.Adafactor", {"weight_decay": 0.1}),
        ("torch.optim.Muon", {}),
        pytest.param("torch.optim.Adafactor", {"foreach": True}, marks=slow),
        pytest.param("transformers.Adafactor", {}, marks=slow),
        pytest.param("transformers.Adafactor", {"beta1": 0.9, "weight_decay": 0.1}, marks=slow),
    ],
)
def test_an_optimizer_is_paged(name, settings):
    report = same_when_fitted(stepping(name, settings, 8, was_paged := []), "3MiB")
    assert was_paged == [False, True]
    assert report.measured_peak <= report.budget


@slow
@pytest.mark.filterwarnings("ignore:.*does not implement _stable_hash_for_caching")
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchaos_state_is_paged_with_its_compiled_results(name):
    same_when_fitted(stepping(f"torchao.optim.{name}", {}, 12, was_paged := []), "6MiB")
    assert was_paged == [False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        *(f"bitsandbytes.optim.{it}" for it in ("AdamW8bit", "AdamW", "Lion8bit", "AdEMAMix8bit")),
        *(f"torchao.optim.{it}" for it in ("AdamW8bit", "Adam4bit", "AdamWFp8")),
        *("torch.optim.Muon", "torch.optim.Adafactor"),
    ],
)
def test_state_is_estimated_before_it_exists(name, dtype):
    weights = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in [(256, 512), (8, 32)]]
    optimizer = named(name, weights)
    estimate = state_of(optimizer, optimizer.param_groups[0], backend_for(torch.device("cpu")))
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    real = sum(it.nbytes for it in dict.fromkeys(tensors_of(optimizer)))
    assert 0 <= real - sum(map(estimate.nbytes, weights)) <= 4096  # tables, rows and columns


def test_a_weight_that_is_given_32_bits_is_estimated_so():
    bnb = pytest.importorskip("bitsandbytes")
    table, manager = nn.Embedding(256, 64), bnb.optim.GlobalOptimManager.get_instance()
    optimizer = bnb.optim.AdamW8bit(table.parameters())
    manager.register_module_override(table, "weight", {"optim_bits": 32})
    try:
        estimate = state_of(optimizer, optimizer.param_groups[0], backend_for(table.weight.device))
        table.weight.grad = torch.ones_like(table.weight)
        optimizer.step()
    finally:
        manager.initialize()
    assert estimate.nbytes(table.weight) == sum(it.nbytes for it in tensors_in(optimizer.state))


class Sorting(torch.optim.Optimizer):
    """Reads each gradient from Python, and then needs all of it at once, several times over."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad.norm().item():
                weight.sub_(weight.grad.flatten().sort().values.view_as(weight))


def test_an_update_that_would_stop_half_way_is_refused_before_it_starts():
    model = nn.Sequential(residual(6), nn.Linear(256, 1024, bias=False))
    before, optimizer = copy.deepcopy(model.state_dict()), Sorting(model.parameters())
    snugfit.fit(model, "4MiB", optimizer=optimizer)(torch.randn(8, 256)).sum().backward()
    with pytest.raises(snugfit.BudgetError, match=r"(?s)Sorting\.step.*Nothing has been updated"):
        optimizer.step()
    snugfit.release(model)
    assert_same(model.state_dict(), before)

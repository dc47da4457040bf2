"""Predictions of paged steps, against fitted runs."""

import json

import pytest
import torch
import transformers
from pages import BUDGET, UNTILED, heavy
from torch import nn, optim
from twins import Net, assert_same, stack

import snugfit
from snugfit.checkpoint.streaming import is_paged
from snugfit.graph import Kind
from snugfit.reports import Analysis
from snugfit.runtime.disk import Disk
from snugfit.runtime.extents import Extents
from snugfit.units import GiB, MiB

X = torch.randn(16, 256)


def with_loss(body):
    return Net(lambda net, x: net.body(x).square().mean(), body=body)


def wide():
    return nn.Sequential(nn.Linear(256, 14336), nn.GELU(), nn.Linear(14336, 256))


def has_pages(analysis):
    return any(buffer.kind is Kind.PAGED for buffer in analysis.graph.buffers)


def momentum(weights):
    return optim.SGD(weights, momentum=0.9)


@pytest.mark.parametrize(
    ("make", "kind", "options"),
    [
        (heavy, optim.AdamW, {"budget": BUDGET}),
        (heavy, optim.SGD, {"budget": BUDGET, **UNTILED}),
        (heavy, momentum, {"budget": "3MiB"}),
        (lambda: stack(depth=18, width=256), optim.AdamW, {"budget": "min"}),
        (wide, optim.AdamW, {"budget": "13MiB"}),
    ],
)
def test_a_fitted_step_is_as_predicted(make, kind, options, monkeypatch):
    model = with_loss(make())
    optimizer = kind(model.parameters())
    analysis, ends, take = snugfit.plan(model, X, optimizer=optimizer, **options), [], Extents.take
    assert not optimizer.state
    assert not any(map(is_paged, model.parameters()))
    monkeypatch.setattr(Extents, "take", lambda it, n: (take(it, n), ends.append(it.end))[0])
    snugfit.fit(model, optimizer=optimizer, **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(X).backward()
        optimizer.step()
        assert (report := snugfit.report(model)).measured_peak <= analysis.planned_peak
    assert analysis.planned_peak <= report.budget
    assert (analysis.tiles > 1) == (report.tiles > 1) == (make is wide)
    assert analysis.bytes_offloaded == pytest.approx(report.bytes_offloaded, rel=0.1)
    assert analysis.disk_peak == pytest.approx(max(ends), rel=0.1)


class Counting(nn.Module):
    """Has what a recorder changes at once: a counter, and a weight that is a single number."""

    def __init__(self):
        super().__init__()
        self.calls, self.scale = torch.zeros((), dtype=torch.long), nn.Parameter(torch.ones(()))

    def forward(self, x):
        self.calls += 1
        return x * self.scale


def looks_at_its_gradient(net, x):
    (y := net.body(x)).register_hook(lambda gradient: gradient / gradient.norm().item())
    return y.square().mean()


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        (lambda net, x: net.body(x).square().mean(), optim.AdamW),
        (lambda net, x: net.body(x), optim.Adafactor),  # it reads the norm of each weight
        (looks_at_its_gradient, optim.AdamW),
    ],
)
def test_planning_an_update_changes_nothing_of_the_users(forward, kind):
    model = Net(forward, body=nn.Sequential(heavy(), nn.BatchNorm1d(256), Counting()))
    optimizer = kind(model.parameters())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    analysis = snugfit.plan(model, X, optimizer=optimizer, budget=BUDGET)
    assert_same(dict(model.state_dict()), before)
    assert (len(optimizer.state), model.body[2].calls) == (0, 0)
    assert all(weight.grad is None for weight in model.parameters())
    snugfit.fit(model, BUDGET, optimizer=optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        model(X).sum().backward()
        optimizer.step()
    written = snugfit.report(model).bytes_offloaded
    assert analysis.bytes_offloaded == pytest.approx(written, rel=0.1)


@pytest.mark.parametrize(
    ("budget", "rows", "is_expected"),
    [("2MiB", 16, True), ("3.6MiB", 16, False), ("3.6MiB", 256, True), ("min", 16, False)],
)
def test_it_pages_where_fit_does(budget, rows, is_expected):
    model, x = with_loss(heavy().requires_grad_(False)), torch.ones(rows, 256, requires_grad=True)
    analysis = snugfit.plan(model, x, budget=budget, **UNTILED)
    snugfit.fit(model, budget, **UNTILED)(x).backward()
    assert has_pages(analysis) == is_paged(model.body[0].weight) == is_expected


def test_a_model_that_reads_its_own_files_is_planned_without_them(tmp_path, monkeypatch):
    snugfit.save(plain := heavy(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = heavy()
    snugfit.load(snugfit.fit(model, BUDGET), tmp_path / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.delattr("snugfit.runtime.files.Files.load")
        patch.delattr(Disk, "secure")
        analysis = snugfit.plan(model, X, budget=BUDGET, inference=True)
    assert (analysis.peaks["files"].nbytes, analysis.bytes_offloaded) == (3 * MiB, 0)
    assert analysis.planned_peak <= 2 * MiB < analysis.plain_peak
    assert_same(model(X), plain(X))


def test_too_small_a_disk_is_named():
    with pytest.raises(snugfit.BudgetError, match=r"disk_budget of 12.0\d MiB") as refused:
        snugfit.plan(heavy(), X, budget=BUDGET, optimizer="adamw", disk_budget="4MiB")
    assert refused.value.plain_peak > 12 * MiB


@pytest.mark.slow
def test_with_a_small_host_a_refusal_names_nearly_the_least_budget():
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4}
    config = transformers.LlamaConfig(use_cache=False, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.empty(1, 2**17, dtype=torch.long)

    def plan(budget):
        options = {"budget": budget, "device": "h100", "host_budget": "64MiB"}
        return snugfit.plan(model, tokens, {"labels": tokens}, **options)

    with pytest.raises(snugfit.BudgetError) as refused:
        plan("400MiB")
    needed = refused.value.needed
    assert plan(needed).planned_peak <= needed
    with pytest.raises(snugfit.BudgetError):
        plan(needed * 4 // 5)


def test_a_virtual_gpu_with_no_disk_is_told_to_use_its_host():
    options = {"budget": "1GiB", "device": "t4", "optimizer": "adamw", "methods": ["offload"]}
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(8)))
    with pytest.raises(snugfit.BudgetError, match="t4 has no disk: give that room as host_budget"):
        snugfit.plan(model, "1x4096", host_budget="1GiB", **options)
    assert has_pages(snugfit.plan(model, "1x4096", host_budget="2.1GiB", **options))


def test_the_largest_batch_counts_on_paging():
    options = {"budget": BUDGET, "optimizer": "sgd", "largest": "batch", **UNTILED}
    analysis = snugfit.plan(with_loss(heavy()[:12]), "64x256", **options)
    assert has_pages(analysis)
    assert analysis.largest.plain == 0 < analysis.largest.size


def test_a_llama_far_larger_than_a_virtual_gpu_has_its_update_in_every_report(tmp_path):
    with torch.device("meta"):
        config = transformers.LlamaConfig(use_cache=False, num_hidden_layers=6)
        model, tokens = transformers.LlamaForCausalLM(config), torch.empty(1, 256, dtype=torch.long)
    weights = sum(weight.nbytes for weight in model.parameters())
    options = {"budget": "4GiB", "device": "h100", "optimizer": "adamw"}
    analysis = snugfit.plan(model, tokens, {"labels": tokens}, **options)
    assert analysis.planned_peak <= 4 * GiB
    assert analysis.bytes_offloaded == pytest.approx(4 * weights, rel=0.1)
    assert analysis.peaks["host"].nbytes == pytest.approx(4 * weights, rel=0.1)
    assert analysis.step_seconds > 4 * weights / analysis.hardware.speeds.tiers[0].read_rate
    ran = {analysis.graph.ops[span.op].name for span in analysis.timeline if span.op is not None}
    assert "update" in ran
    assert next(iter(analysis.peaks["memory"].by("kind"))) == "paged"
    analysis.save_html(tmp_path / "page.html")
    analysis.save_dot(tmp_path / "graph.dot")
    assert ", paged" in (tmp_path / "graph.dot").read_text()
    assert "superseded" not in f"{analysis}{(tmp_path / 'page.html').read_text()}"
    analysis.save(tmp_path / "plan.json")
    assert Analysis.load(tmp_path / "plan.json").summary() == analysis.summary()


def test_a_profile_of_a_paged_step_has_its_transfers(tmp_path):
    optimizer = optim.AdamW((model := with_loss(heavy())).parameters())
    snugfit.profile(snugfit.fit(model, BUDGET, optimizer=optimizer), tmp_path, steps=[0, 1])
    for _ in range(2):
        model(X).backward()
        optimizer.step()
    for step in "01":
        events = json.loads((tmp_path / f"step-{step}.json").read_text())["traceEvents"]
        assert {"load", "store", "run"} <= {event.get("cat") for event in events}


def test_frozen_weights_that_are_paged_in_mid_call_leave_memory():
    with torch.device("meta"):
        layers = (layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.Tanh()))
        model = with_loss(nn.Sequential(nn.LayerNorm(1024), nn.Sequential(*layers)))
    model.body[1].requires_grad_(False)
    analysis = snugfit.plan(model, "8192x1024", budget="32MiB", disk_budget="1GiB")
    assert has_pages(analysis)
    inputs = (buffer for buffer in analysis.graph.buffers if buffer.kind is Kind.INPUT)
    assert sum(buffer.nbytes for buffer in inputs) < 4 * MiB

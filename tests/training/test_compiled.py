"""A program that compiles gets its compiled kernels, and so their bits."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import Net, assert_same, assert_saved_memory, batch, stack, state_of, train

import snugfit
from snugfit.capture import compiled_regions

DEPTH = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(64), nn.Linear(64, 192)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(-1, 32, 3, 4, 16).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).reshape(x.shape)
        return x + F.dropout(self.down(F.gelu(self.up(x))), 0.1, self.training)


class Blocks(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = block(x)
        return x


def blocks():
    return Blocks(Block() for _ in range(DEPTH))


def on_blocks(model, fit, compile):
    return fit(Blocks(map(compile, model)))


def then_fitted(model, fit, compile):
    return fit(compile(model))


def after_fitting(model, fit, compile):
    return compile(fit(model))


WAYS = [on_blocks, then_fitted, after_fitting]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def trained(model, call, shapes):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for shape in shapes:
        optimizer.zero_grad()
        (loss := call(torch.randn(shape)).square().mean()).backward()
        optimizer.step()
        found += [loss.item()]
    return found, state_of(model)


def compared(build, way, budget, shapes, compile=torch.compile, **options):
    """Returns the last report. The fitted program runs first, so it has to compile."""
    fitted, results = [], []

    def fit(model):
        fitted.append(model)
        return snugfit.fit(model, budget, **options)

    for wrap in fit, lambda model: model:
        torch.manual_seed(0)
        results.append(trained(model := build(), way(model, wrap, compile), shapes))
        torch.compiler.reset()
    report = snugfit.report(fitted[0])
    snugfit.release(fitted[0])
    assert_same(*results)
    return report


def marking(graphs):
    """Returns a compiler whose results are not eager's, and which counts its graphs."""

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: [it * 1.25 for it in graph(*args)]

    return lambda model: torch.compile(model, backend=backend)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("budget", ["min", "1GiB"])
def test_the_same_graphs_are_compiled_and_run(way, budget):
    graphs = []
    methods = {"methods": ("offload", "recompute")}
    compared(lambda: stack(depth=2), way, budget, [(512, 32)] * 5, marking(graphs), **methods)
    sizes = [len(graph.graph.nodes) for graph in graphs]
    assert sizes[: len(sizes) // 2] == sizes[len(sizes) // 2 :] != []


def test_code_between_two_graphs_is_planned_and_none_of_snugfit_is_compiled():
    class Broken(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            x = x * (2 if x.sum() > 0 else 3)
            return torch.compiler.disable(torch.tanh)(x).sin()

    graphs = []
    methods = {"methods": ("offload", "recompute")}
    args = after_fitting, "min", [(2048, 32)] * 3, marking(graphs)
    assert_saved_memory(compared(lambda: Broken(*stack()), *args, **methods))
    assert len(graphs) % 2 == 0


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_inductors_kernels_run_in_half_their_memory(way):
    report = compared(blocks, way, "64MiB", [(256, 32, 64)] * 3)
    assert report.measured_peak <= report.budget < report.plain_peak / 2
    assert report.split_regions == (DEPTH if way is on_blocks else 1)
    assert "compiled regions split" in str(report)


@pytest.mark.slow
def test_inductors_kernels_are_recomputed_with_their_random_numbers():
    report = compared(blocks, on_blocks, "80MiB", [(256, 32, 64)] * 3, methods=["recompute"])
    assert_saved_memory(report)
    assert report.measured_peak <= report.budget


@pytest.mark.slow
def test_regions_run_whole_where_there_is_room():
    assert not compared(blocks, on_blocks, "2GiB", [(256, 32, 64)] * 4).split_regions


@pytest.mark.slow
def test_dynamic_shapes_running_statistics_and_pages():
    def build():
        return Blocks(stack(nn.BatchNorm1d(768), depth=1, width=768) for _ in range(8))

    report = compared(build, on_blocks, "24MiB", [(rows, 768) for rows in (64, 48, 56, 64)])
    assert report.measured_peak <= report.budget < report.plain_peak / 2


@pytest.mark.slow
@pytest.mark.parametrize("is_function", [False, True])
def test_a_block_runs_compiled_models_and_functions(is_function):
    results = []
    for budget in snugfit.budget("64MiB"), contextlib.nullcontext():
        torch.manual_seed(0)
        model = blocks()
        call = torch.compile((lambda x, model=model: model(x)) if is_function else model)
        with budget as scope:
            results.append(trained(model, call, [(256, 32, 64)] * 3))
        if scope:
            report = snugfit.report(scope)
        torch.compiler.reset()
    assert_same(*results)
    assert report.measured_peak <= report.budget
    assert report.split_regions


def same_with_and_without(program):
    results = []
    for fit in snugfit.fit, lambda model, *_, **__: model:
        torch.manual_seed(0)
        results.append(program(fit))
        torch.compiler.reset()
    assert_same(*results)


@pytest.mark.slow
def test_kernels_that_write_to_parts_of_buffers_are_recomputed():
    def run(net, ids):
        x = net.table(ids)
        for _ in range(2):
            x = net.layer(torch.cat([x.sin(), x.cos()], 1))
            sums = torch.zeros_like(x).index_add(0, ids, x)
            sums[:5] = 1
            x = x + sums
        net.seen.data[1].add_(x.detach().mean(0))
        return x

    def program(fit):
        seen = nn.Parameter(torch.zeros(8, 64), requires_grad=False)
        net = Net(run, table=nn.Embedding(100, 64), layer=nn.Linear(128, 64), seen=seen)
        model = fit(torch.compile(net), "min", methods=["recompute"])
        return [train(model, torch.randint(100, (2048,))) for _ in range(2)]

    same_with_and_without(program)


@pytest.mark.slow
def test_a_region_that_cannot_be_read_runs_whole(monkeypatch):
    monkeypatch.setattr(compiled_regions, "_KINDS", ())
    methods = {"methods": ("offload", "recompute")}
    build = lambda: Blocks(stack(depth=1) for _ in range(3))  # noqa: E731
    assert not compared(build, on_blocks, "min", [(512, 32)] * 2, **methods).split_regions


@pytest.mark.slow
def test_a_warm_step_may_meet_a_region():
    def program(fit):
        model, region, is_due = stack(), torch.compile(lambda x: x.sin().cos()), []
        model[2].register_forward_hook(lambda _, __, output: region(output) if is_due else output)
        fit(model, "min", methods=["recompute", "offload"])
        steps = [train(model, batch()) for _ in range(5)]
        is_due.append(True)
        return steps, train(model, batch())

    same_with_and_without(program)


def test_a_prediction_compiles_nothing():
    graphs = []
    assert snugfit.plan(marking(graphs)(stack()), (batch(),), budget="min").planned_peak
    assert not graphs

"""What the planner does with a budget, a disk and a price; and what it says if nothing fits."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tiles import close_when_fitted
from torch import Tensor, nn
from twins import Net, assert_same, state_of

import snugfit
from snugfit.backends import backend_for
from snugfit.capture.rules import RULES
from snugfit.capture.tile_kernel import TileKernel
from snugfit.planner import from_json, to_json
from snugfit.planner.tiling import repricing
from snugfit.units import GiB, MiB


def classifier(*middle, width=8, depth=3):
    def block(inputs):
        return nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()

    layers = (layer for _ in range(depth - 1) for layer in block(width))
    return nn.Sequential(*block(1), *middle, *layers, nn.AdaptiveAvgPool2d(1))


def step(model, side=512):
    model(torch.randn(1, 1, side, side, dtype=model[0].weight.dtype)).square().sum().backward()
    return state_of(model)


def planned(side, *middle, **options):
    with torch.device("meta"):
        model, x = classifier(*middle, width=32), torch.empty(1, 1, side, side)
    return snugfit.plan(model, x, **options)


@pytest.mark.slow
@pytest.mark.any_device
def test_a_layer_larger_than_the_budget_is_tiled_and_only_then():
    def program(fit):
        return step(fit(classifier().double()))

    assert close_when_fitted(program, "12MiB").tiles > 1  # a layer's result is 16 MiB
    assert close_when_fitted(program, "256MiB", tolerance=0).tiles == 1
    with pytest.raises(snugfit.BudgetError, match="add 'tile' to methods"):
        close_when_fitted(program, "12MiB", methods=["offload", "recompute"])


@pytest.mark.any_device
def test_no_kernel_sees_more_elements_than_the_device_can_index(monkeypatch):
    seen, compute = [], TileKernel.compute

    def watched(self, tile, operands):
        results = compute(self, tile, operands)
        seen.extend(tensor.numel() for tensor in (*operands, *results))
        return results

    monkeypatch.setattr(TileKernel, "compute", watched)
    backend = type(backend_for(torch.empty(0).device))
    monkeypatch.setattr(backend, "most_elements", 2**19)  # a quarter of a layer's result
    assert close_when_fitted(lambda fit: step(fit(classifier().double())), "1GiB").tiles > 4
    assert max(seen) <= 2**19


@pytest.mark.slow
def test_a_tile_that_takes_more_than_its_estimate_corrects_it(monkeypatch):
    def wasteful(*args, real=torch.convolution):
        return real(*args), torch.empty(24 * args[0].numel()).fill_(0)

    model = snugfit.fit(classifier(), "24MiB")
    monkeypatch.setattr(torch, "convolution", lambda *args: wasteful(*args)[0])
    with pytest.warns(snugfit.BudgetWarning):
        step(model, 1024)
    step(model, 1024)
    report = snugfit.report(model)
    snugfit.release(model)
    assert report.measured_peak <= report.planned_peak <= report.budget


def test_with_less_disk_it_recomputes_more():
    plans = [planned(4096, budget="256MiB", disk_budget=size) for size in (64 * GiB, 7 * GiB, 0)]
    assert plans[0].disk_peak > 7 * GiB >= plans[1].disk_peak > plans[2].disk_peak == 0
    assert plans[0].ops_recomputed < plans[1].ops_recomputed < plans[2].ops_recomputed
    assert all(plan.planned_peak <= 256 * MiB for plan in plans)


def test_a_higher_price_writes_less(tmp_path):
    """Not on this machine, whose disk may be so slow that to write less is also faster."""
    (device := tmp_path / "cpu.toml").write_text("""
        chip = "cpu"
        memory = "256 MiB"
        memory_rate = "5 GB/s"
        compute.float32 = "50 GFLOP/s"
        disk = { capacity = "1 TB", read_rate = "1 GB/s", write_rate = "1 GB/s" }
    """)
    cheap, dear = (planned(4096, device=device, write_price=price) for price in (0, 30))
    assert dear.bytes_offloaded < cheap.bytes_offloaded / 2
    assert dear.seconds > cheap.seconds


@pytest.mark.parametrize("price", [-1, float("nan"), float("inf"), "high", True])
def test_a_price_is_a_number(price):
    with pytest.raises((TypeError, ValueError), match=r"write_price=.*seconds"):
        snugfit.fit(classifier(), write_price=price)


def test_it_says_how_much_disk_would_do():
    pool = nn.MaxPool2d(2)  # its choices have to be kept
    with pytest.raises(snugfit.BudgetError, match="of disk") as caught:
        planned(16384, pool, budget="256MiB", disk_budget=0)
    enough = int(re.search(r"disk_budget=(\d+)", str(caught.value))[1])
    assert planned(16384, pool, budget="256MiB", disk_budget=enough).disk_peak <= enough


def test_a_plan_does_not_grow_with_the_image_and_can_be_saved():
    small, large = (planned(n, budget="256MiB", disk_budget="16TiB") for n in (4096, 65536))
    assert len(large.steps) < 1.5 * len(small.steps)
    assert large.tiles > 50 * small.tiles
    assert vars(from_json(to_json(large))).items() <= vars(large).items()
    assert re.search(r"peak .*MiB\n.*\ndisk peak .*[GT]iB\nwritten in a step .*TiB", repr(large))


def test_a_small_meta_input_counts_as_a_tensor_in_memory():
    inputs = [b for b in planned(1024, budget="64MiB").graph.buffers if b.kind == "input"]
    assert sum(buffer.nbytes for buffer in inputs) >= 4 * MiB


@torch.library.custom_op("snugfit_tests::blur", mutates_args=())
def blur(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, (5, 3), 1, (2, 1)).contiguous()


blur.register_fake(lambda x: x.new_empty(x.shape))
blur.register_autograd(lambda ctx, gradient: blur(gradient))


@pytest.fixture
def blurring():
    yield Net(lambda net, x: blur(x))
    RULES.pop("snugfit_tests::blur", None)


@pytest.mark.slow
def test_a_large_op_with_no_rule_is_named_with_the_remedy(blurring):
    model = snugfit.fit(classifier(blurring).double(), "12MiB")
    x, before = torch.randn(1, 1, 512, 512, dtype=torch.float64), state_of(model)
    with pytest.raises(snugfit.BudgetError) as caught:
        model(x)
    text = str(caught.value)
    assert re.search(r"blur in layer '3' \(.*test_choices.py:\d+\) has no access rule", text)
    assert re.search(r"whole, on \d+(\.\d+)? MiB.*snugfit.register_rule", text)
    assert_same(state_of(model), before)
    snugfit.fit(model, caught.value.needed)(x).sum().backward()
    snugfit.release(model)


@pytest.mark.slow
@pytest.mark.any_device
def test_a_registered_rule_tiles_an_op_of_the_users(blurring):
    snugfit.register_rule(blur, halo={-2: 2, -1: 1})
    assert (
        close_when_fitted(lambda fit: step(fit(classifier(blurring).double())), "12MiB").tiles > 1
    )


@pytest.mark.parametrize(
    ("op", "halo", "words"),
    [
        (print, {0: 1}, "custom_op"),
        (blur, {}, "each axis"),
        (blur, {2: -1}, "0 or more"),
        (blur, [1, 2], "each axis"),
        (torch.ops.aten.relu_, {0: 0}, "changes its arguments"),
    ],
)
def test_a_rule_that_cannot_be_is_refused(op, halo, words):
    with pytest.raises((TypeError, ValueError), match=words):
        snugfit.register_rule(op, halo=halo)


def test_a_volume_is_cut_in_slabs_where_they_fit_since_blocks_are_slow_to_gather():
    def block(inputs):
        return nn.Conv3d(inputs, 16, 3, padding=1), nn.InstanceNorm3d(16), nn.LeakyReLU()

    model = nn.Sequential(*block(1), *block(16), *block(16), nn.AdaptiveAvgPool3d(1))
    with mock.patch.object(repricing, "loop_seconds", wraps=repricing.loop_seconds) as priced:
        snugfit.plan(model, "1x1x160x160x160", budget="384MiB", disk_budget="1TiB")
    grids = [call.args[1].grid for call in priced.mock_calls]
    assert max(map(max, grids)) > 1
    assert all(sum(count > 1 for count in grid) <= 1 for grid in grids)

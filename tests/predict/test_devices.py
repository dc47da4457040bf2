"""Real devices and their cache, and plans for virtual ones."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import Net, assert_same, stack

import snugfit
from snugfit.analysis import calibration, stopwatch
from snugfit.errors import InputError
from snugfit.units import GiB, MiB


def rows(count=65536, width=1024):
    return torch.empty(count, width, device="meta")


def deep(width=1024):
    with torch.device("meta"):
        return stack(nn.LayerNorm(width), depth=12, width=width)


def test_the_cpu_has_measured_rates():
    cpu = snugfit.devices()[0]
    speeds = cpu.speeds
    assert (cpu.name, cpu.virtual) == ("cpu", False)
    assert min(speeds.memory_rate, speeds.launch, *speeds.flop_rates.values(), cpu.memory) > 0
    assert {"convolution backward", "product", "attention", "random"} <= speeds.slowdown.keys()
    assert [tier.name for tier in speeds.tiers] == ["disk"]


@pytest.fixture
def probes(monkeypatch, tmp_path):
    """An empty cache, and a stand-in for the slow measurement that counts its calls."""
    snugfit.devices()
    known = {
        kind: calibration._figures(kind, torch.device("cpu"), "", False) for kind in ["device"]
    }
    counter = mock.Mock(side_effect=lambda kind, *_: known.get(kind, {"tiers": []}))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "_probed", counter)
    monkeypatch.setattr(calibration, "_found", mock.MagicMock(get=lambda _: None))
    return counter


def test_a_calibration_is_kept_for_this_hardware_and_version(probes, monkeypatch):
    first = snugfit.devices()[0]
    calls = probes.call_count
    assert snugfit.devices()[0] == first
    assert probes.call_count == calls
    snugfit.devices(recalibrate=True)
    assert probes.call_count == 2 * calls
    monkeypatch.setattr(torch, "__version__", "99")
    snugfit.devices()
    assert probes.call_count == 3 * calls


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[: len(text) // 2],
        lambda text: b"\xff\xfe" + text,
        lambda text: b"[1, 2]",
        lambda text: b"[" * 100_000,
        lambda text: text.replace(b'"memory_rate": ', b'"memory_rate": -'),
    ],
)
def test_a_damaged_calibration_is_made_again(probes, tmp_path, damage):
    first = snugfit.devices()[0]
    calls = probes.call_count
    for path in tmp_path.rglob("device-*.json"):
        path.write_bytes(damage(path.read_bytes()))
    assert snugfit.devices()[0] == first
    assert probes.call_count > calls
    assert all(json.loads(path.read_bytes()) for path in tmp_path.rglob("*.json"))


def test_timed_kernels_are_cached_and_a_damaged_cache_is_rebuilt(probes, tmp_path):
    model, x = stack(), torch.randn(64, 32)
    timing = stopwatch.Stopwatch._timing
    with mock.patch.object(
        stopwatch.Stopwatch, "_timing", autospec=True, side_effect=timing
    ) as spy:
        first = snugfit.plan(model, x, measure=True)
        kernels = spy.call_count
        assert snugfit.plan(model, x, measure=True).step_seconds == first.step_seconds
        assert spy.call_count == kernels > 0
        (cache,) = tmp_path.rglob("kernels-*.json")
        cache.write_text("{")
        snugfit.plan(model, x, measure=True)
        assert spy.call_count == 2 * kernels


def test_a_virtual_device_is_labelled_and_measures_nothing(probes):
    analysis = snugfit.plan(deep(), rows(), device="h100", budget="2GiB")
    assert not probes.called
    assert "estimates for a virtual device" in repr(analysis)
    assert analysis.summary()["virtual"]
    assert analysis.planned_peak <= 2 * GiB < analysis.plain_peak
    assert "disk" not in analysis.peaks
    with pytest.raises(InputError, match="virtual"):
        snugfit.plan(deep(), rows(), device="h100", measure=True)


def test_a_large_product_takes_its_flops_over_the_rate_of_its_precision(tmp_path):
    (tmp_path / "card.toml").write_text('base = "h100"')
    with torch.device("meta"):
        model = nn.Linear(8192, 8192, bias=False)
    for dtype in "float32", "bfloat16":
        options = {"device": tmp_path / "card.toml", "dtype": dtype, "inference": True}
        analysis = snugfit.plan(model, rows(8192, 8192), **options)
        speeds = analysis.hardware.speeds
        seconds = 2 * 8192**3 / speeds.flop_rates[dtype] * speeds.slowdown.get("product", 1)
        assert analysis.step_seconds == pytest.approx(seconds, rel=0.01)
        assert analysis.plain_peak == pytest.approx(
            3 * 8192**2 * getattr(torch, dtype).itemsize, rel=0.01
        )
    assert model.weight.dtype is torch.float32


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_virtual_gpu_fuses_attention_and_dropout_as_cuda_does(dtype):
    def attend(net, x):
        q = x * net.scale
        return F.dropout(F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True))

    model, x = Net(attend, scale=nn.Parameter(torch.ones(1))), torch.randn(1, 4, 4096, 16)
    options = {"dtype": dtype, "budget": "64GiB"}
    on_gpu, on_cpu = (snugfit.plan(model, x, device=it, **options) for it in ("a100", "cpu"))
    scores = 4 * 4096**2
    assert on_gpu.plain_peak < scores / 4 < scores < on_cpu.plain_peak
    assert "native_dropout" in {op.name for op in on_gpu.plain.ops}

    torch.manual_seed(0)
    after = F.dropout(x)
    torch.manual_seed(0)
    assert_same(after, x * torch.empty_like(x).bernoulli_(0.5).div_(0.5))  # a CPU's, as before


def test_a_budget_beyond_a_virtual_device_is_not_taken_on_trust():
    with pytest.warns(snugfit.BudgetWarning, match="less than the budget"):
        analysis = snugfit.plan(deep(), rows(2**18), device="t4", budget="100GiB")
    assert (
        analysis.planned_peak <= analysis.budget == analysis.hardware.memory < analysis.plain_peak
    )


def test_a_refusal_tells_the_plain_peak():
    with pytest.raises(snugfit.BudgetError) as caught:
        snugfit.plan(deep(), rows(64), device="cortex-m4")
    assert caught.value.plain_peak > 96 * MiB


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"device": "h1000"}, "h100"),
        ({"device": "cuda:x"}, "number after the colon"),
        ({"device": "h100", "disk_budget": "1TiB"}, "no disk tier"),
        ({"optimizer": "adamv"}, "did you mean adam"),
        ({"dtype": "int8"}, "floating type"),
        ({"largest": "depth"}, '"batch", "context" or "side"'),
        ({"largest": "batch", "budget": "min"}, "needs a budget"),
    ],
)
def test_a_bad_option_says_what_was_expected(options, text):
    with pytest.raises(InputError, match=text):
        snugfit.plan(deep(), rows(64), **options)

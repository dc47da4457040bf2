"""Needs only torch, numpy and pytest."""

import pytest
import torch
from torch import nn
from twins import WAYS, Net, assert_same, same_when_fitted, stack, state_of, train

import snugfit
from snugfit.units import MiB

pytestmark = pytest.mark.gpu
TIERS = {**WAYS, "disk": {"host_budget": 0}, "host and disk": {"host_budget": "100MiB"}}


def wide():
    return stack(nn.LayerNorm(512), nn.Dropout(0.1), depth=16, width=512).cuda()


def rows():
    return torch.randn(16384, 512, device="cuda")  # 32 MiB


@pytest.mark.parametrize("tiers", TIERS)
def test_results_and_random_draws_are_plain_pytorchs(tiers):
    def program(fit):
        model = fit(wide())
        return [train(model, rows()) for _ in range(3)], torch.cuda.get_rng_state()

    report = same_when_fitted(program, "512MiB", **TIERS[tiers])
    assert report.plain_peak > 1500 * MiB


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("autocast", [False, True])
def test_convolutions_and_running_statistics(way, autocast):
    def program(fit):
        blocks = (
            (nn.Conv2d(32, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU(True)) for _ in range(24)
        )
        model = fit(nn.Sequential(*(layer for block in blocks for layer in block)).cuda())
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                output = model(torch.randn(16, 32, 128, 128, device="cuda"))
            output.float().var().backward()
        return state_of(model)

    same_when_fitted(program, "512MiB", **WAYS[way])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_with_dropout(way, dtype):
    def program(fit):
        layers = (nn.TransformerEncoderLayer(256, 4, 512, batch_first=True) for _ in range(6))
        model = fit(nn.Sequential(*layers).to("cuda", dtype))
        # Over longer sequences, plain PyTorch's own gradients differ from run to run.
        return train(model, torch.randn(256, 64, 256, device="cuda", dtype=dtype))

    same_when_fitted(program, **WAYS[way])


@pytest.mark.parametrize("way", WAYS)
def test_reserved_memory_stays_within_the_budget(way):
    train(wide(), rows())  # cuBLAS takes its workspace once
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    model = Net(lambda net, x: net.body(x).var(), body=wide())
    optimizer = torch.optim.AdamW(model.parameters())
    snugfit.fit(model, "512MiB", optimizer=optimizer, **WAYS[way])
    for _ in range(3):
        optimizer.zero_grad()
        model(rows()).backward()
        optimizer.step()
    snugfit.release(model)
    assert torch.cuda.max_memory_reserved() - before <= 512 * MiB
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_transfers_wait_for_a_device_that_lags_behind_python():
    def program(fit):
        model = fit(wide())
        seen = [train(model, rows()) for _ in range(2)]  # these are timed, and so in step
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            torch.cuda._sleep(10**9)
            seen.append(train(model, rows()))
        torch.cuda.synchronize()
        return seen

    same_when_fitted(program, "512MiB", methods="offload")


def test_an_impossible_budget_names_one_that_works():
    model, x = snugfit.fit(wide().cpu(), "64MiB", device="cuda"), rows()
    before = torch.cuda.get_rng_state()
    with pytest.raises(snugfit.BudgetError) as caught:
        model(x)
    assert_same(torch.cuda.get_rng_state(), before)
    snugfit.fit(model, caught.value.needed)(x).sum().backward()
    assert snugfit.report(model).budget == caught.value.needed
    snugfit.release(model)

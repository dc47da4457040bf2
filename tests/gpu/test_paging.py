"""Paged weights on CUDA, against plain PyTorch and the allocator's reserved bytes."""

import copy
import gc
from math import isqrt

import pytest
import torch
from devices import SCALE, room_of
from torch import nn
from twins import stack

import snugfit
from snugfit.checkpoint.streaming import Stored, fill, is_paged
from snugfit.units import MiB

pytestmark = pytest.mark.gpu
WIDTH = 512 * isqrt(SCALE)  # a layer has SCALE MiB of weights
BUDGET = room_of(f"{14 * SCALE}MiB", "cuda")
TIERS = {"host": {}, "disk": {"host_budget": 0}, "both": {"host_budget": 32 * SCALE * MiB}}


def trained(model, optimizer):
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(64, WIDTH, device="cuda")).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return [p.detach().cpu() for p in model.parameters()]


def reserved_from_now():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    return lambda: torch.cuda.max_memory_reserved() - before


@pytest.mark.parametrize(
    ("tiers", "fused"),
    [
        *(("host", None), ("disk", True)),
        *(pytest.param("both", fused, marks=pytest.mark.slow) for fused in (None, True)),
        pytest.param("host", True, marks=pytest.mark.slow),
        pytest.param("disk", None, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_never_is_whole_on_the_gpu(tiers, fused):
    model = stack(depth=24, width=WIDTH)
    plain = copy.deepcopy(model).cuda()
    want = trained(plain, torch.optim.AdamW(plain.parameters(), fused=fused))
    del plain
    peak, optimizer = reserved_from_now(), torch.optim.AdamW(model.parameters(), fused=fused)
    snugfit.fit(model, BUDGET, device="cuda", optimizer=optimizer, **TIERS[tiers])
    assert is_paged(model[0].weight)
    torch.testing.assert_close(trained(model, optimizer), want, rtol=0, atol=0)
    assert peak() <= BUDGET


def test_frozen_weights_go_to_the_gpu_from_their_file(tmp_path):
    plain, x = stack(depth=24, width=WIDTH), torch.randn(8, WIDTH, device="cuda")
    with torch.device("meta"):
        model = stack(depth=24, width=WIDTH).requires_grad_(False)
    sources = {}
    with (path := tmp_path / "weights").open("wb") as file:
        for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            sources[mine] = Stored(path, file.tell(), theirs.shape, theirs.dtype)
            file.write(theirs.detach().numpy().data)
    want = plain.cuda()(x).detach()
    del plain
    peak = reserved_from_now()
    fill(snugfit.fit(model, BUDGET), sources)
    assert is_paged(model.to("cuda")[0].weight)
    assert torch.equal(model(x), want)
    assert peak() <= BUDGET


@pytest.mark.slow
def test_a_torchao_model_that_is_larger_than_the_budget_moves_to_the_gpu():
    from quantised_layers import LAYERS, WIDTH, adapted

    model, x = adapted(LAYERS["torchao-8"], 48), torch.randn(8, WIDTH, device="cuda")
    with torch.no_grad():
        want = copy.deepcopy(model).to("cuda")(x).cpu()
        snugfit.fit(model, room_of("8MiB", "cuda")).to("cuda")
        assert torch.equal(model(x).cpu(), want)
    assert is_paged(model[0].base.weight)
    assert (report := snugfit.report(model)).measured_peak <= report.budget
    snugfit.release(model)

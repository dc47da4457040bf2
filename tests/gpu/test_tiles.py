"""Needs only torch, numpy and pytest."""

from math import isqrt

import cuda_stub
import pytest
import torch
from devices import SCALE, room_of
from tiles import assert_close, close_when_fitted, close_when_tiled, float64
from torch import nn
from twins import Net, state_of, train

import snugfit

pytestmark = pytest.mark.gpu


def unet(width=8):
    def run(net, x):
        skip = net.first(x)
        return net.last(torch.cat([skip, net.inner(skip)], 1)).logsumexp(1).mean()

    first = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    inner = nn.MaxPool2d(2), nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(2, width)
    return Net(
        run,
        first=nn.Sequential(*first),
        inner=nn.Sequential(*inner, nn.SiLU(), nn.ConvTranspose2d(width, width, 2, 2)),
        last=nn.Conv2d(2 * width, 3, 1),
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_tiles_are_plain_pytorch(seed, device):
    close_when_tiled(lambda fit: train(fit(unet().to(device)), image(38, device)), seed)


def test_tiles_of_whole_samples_keep_their_memory_format(device, monkeypatch):
    seen, convolve = [], torch.convolution

    def watched(tile, *args):
        seen.append(tile.shape[2:] == (6, 6) and len(tile) < 96 and tile.is_contiguous())
        return convolve(tile, *args)

    def program(fit):
        return train(fit(unet().to(device)), torch.randn(96, 3, 6, 6, device=device))

    monkeypatch.setattr(torch, "convolution", watched)
    for seed in range(2):
        close_when_tiled(program, seed)
    assert any(seen)


@pytest.mark.parametrize(
    "tiers",
    [
        {"host_budget": f"{20 * SCALE}MiB"},
        *(pytest.param(tiers, marks=pytest.mark.slow) for tiers in ({}, {"host_budget": 0})),
    ],
)
def test_a_layer_larger_than_the_budget(tiers, device):
    def program(fit):
        return train(fit(unet(16).to(device)), image(384 * isqrt(SCALE), device))

    budget = room_of(f"{16 * SCALE}MiB", device)  # a layer's result is 18 * SCALE MiB
    with float64():
        report = close_when_fitted(program, budget, **tiers)
    assert report.tiles > 1


def test_a_tensor_of_more_than_two_to_the_31_elements(device, dry):
    """Plain PyTorch is no witness at this size. The image is one patch over and over, and no
    window straddles two, so the means and the gradients are those of the patch."""

    def step(x, budget=None):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 128, 2, 2), nn.BatchNorm2d(128, track_running_stats=False), nn.Tanh()
        model = nn.Sequential(*layers, nn.Conv2d(128, 4, 1), nn.AdaptiveAvgPool2d(1)).to(device)
        output = (snugfit.fit(model, budget, disk_budget=0) if budget else model)(x)
        output.square().sum().backward()
        assert not budget or snugfit.report(model).tiles > 1
        snugfit.release(model)
        return output, state_of(model)

    patch, times = image(64, device), 129
    assert 128 * (32 * times) ** 2 > 2**31
    found = step(patch.repeat(1, 1, times, times), "4GiB")
    if not cuda_stub.ACTIVE:
        assert_close(found, step(patch), tolerance=1e-3)


def image(side, device):
    return torch.randn(1, 3, side, side, device=device)

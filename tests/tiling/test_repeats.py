"""Blank background is computed for one period, with the same results."""

import random
from unittest import mock

import pytest
import torch
from tiles import close_when_fitted, close_when_tiled, float64
from torch import nn
from twins import Net, train

from snugfit.capture.tile_kernel import TileKernel

pytestmark = pytest.mark.any_device


def mostly_blank(rng, height, width):
    x = torch.randn(rng.choice([1, 2]), 3, 1, 1).repeat(1, 1, height, width)
    top, left = rng.randrange(height), rng.randrange(width)
    x[..., top : top + 9, left : left + 7].normal_()
    return x


def layer(rng):
    side, stride = rng.randint(1, 4), rng.choice([1, 1, 2, 3])
    residual = Net(lambda net, x: x + net.branch(x), branch=nn.Conv2d(3, 3, 3, padding=1))
    by_pixels = Net(
        lambda net, x: net.mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        mix=nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 3)),
    )
    return rng.choice(
        [
            nn.Conv2d(3, 3, side, stride, rng.randint(0, 2), rng.randint(1, 2), rng.choice([1, 3])),
            nn.ConvTranspose2d(3, 3, side, min(stride, 2), side // 2),
            nn.AvgPool2d(3, min(stride, 2), 1, ceil_mode=True, count_include_pad=False),
            *(nn.BatchNorm2d(3).eval(), nn.BatchNorm2d(3), nn.SiLU(), residual, by_pixels),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_networks_on_blank_pictures(seed):
    def program(fit):
        rng = random.Random(seed)
        layers = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), *(layer(rng) for _ in range(4)))
        model = fit(Net(lambda net, x: net.layers(x).square().mean((2, 3)), layers=layers))
        return train(model, mostly_blank(rng, rng.randint(120, 200), rng.randint(120, 200)))

    close_when_tiled(program, seed, in_memory=bool(seed % 2))


def flops_of_a_step(picture):
    done, compute = [], TileKernel.compute

    def counting(kernel, tile, operands):
        done.append(kernel.prediction.flops * kernel.access.share(tile))
        return compute(kernel, tile, operands)

    def program(fit):
        stem = nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4).eval(), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        trunk = nn.Conv2d(4, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU()
        return train(fit(nn.Sequential(*stem, *trunk, nn.AdaptiveAvgPool2d(1))), picture)

    with mock.patch.object(TileKernel, "compute", counting):
        close_when_fitted(program, "40MiB")
    return sum(done)


@pytest.mark.slow
@pytest.mark.cpu_only("a GPU keeps more than this budget for its libraries")
def test_a_blank_picture_takes_a_fraction_of_the_arithmetic():
    with float64():
        noise = torch.randn(1, 3, 1600, 500)
        blank = torch.full_like(noise, 0.9)
        blank[..., 700:740, 200:300] = noise[..., :40, :100]
        assert flops_of_a_step(blank) < 0.5 * flops_of_a_step(noise)

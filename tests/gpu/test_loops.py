"""A warm tile loop waits for the device at most once, and still skips zeros and background."""

from functools import partial
from math import inf
from unittest import mock

import cuda_stub
import pytest
import torch
from tiles import assert_close, float64, random_tiles
from torch import nn

import snugfit
from snugfit.capture.tile_kernel import TileKernel
from snugfit.engine.costs import WARM
from snugfit.engine.tiler import Tiler
from snugfit.runtime.loops import LoopRunner
from snugfit.units import MiB

pytestmark = pytest.mark.gpu


class Source:
    def __init__(self, tensor):
        self.tensor, self.shape, self.dtype = tensor.cpu(), tensor.shape, tensor.dtype

    def read(self, box):
        return self.tensor[box]


def network(pool):
    torch.manual_seed(0)
    stem = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh()
    return nn.Sequential(*stem, nn.Conv2d(2, 2, 3), nn.Tanh(), nn.Conv2d(2, 1, 1), pool(1))


def gradients(model, x):
    model.zero_grad()
    model(x).sum().backward()
    return [weight.grad.nan_to_num(77, 77, 77) for weight in model.parameters()]


def tiled_step(stub, pool, x, wrap=torch.clone, in_memory=True, steps=1, seed=1):
    """Returns the last step's FLOPs, and the waits of each of its loops."""
    flops, waits, compute, run = [], [], TileKernel.compute, LoopRunner.run

    def counting(kernel, tile, operands):
        flops.append(kernel.prediction.flops * kernel.access.share(tile))
        return compute(kernel, tile, operands)

    def waiting(runner):
        with stub.counting() as counts:
            run(runner)
        waits.append(counts["host_waits"])

    with float64(), random_tiles(seed, in_memory):
        model, x = network(pool).cuda().eval(), x.double().cuda()
        want = gradients(model, x)
        snugfit.fit(model, "256MiB", spill_dir=None)
        with (
            mock.patch.object(TileKernel, "compute", counting),
            mock.patch.object(LoopRunner, "run", waiting),
        ):
            for _ in range(steps):
                del flops[:], waits[:]
                got = gradients(model, wrap(x))
        assert snugfit.report(model).tiles > 1
        snugfit.release(model)
    assert_close(got, want)
    return sum(flops), waits


def noise(shape=(1, 1, 150, 40)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("pool", "wrap", "in_memory"),
    [(nn.AdaptiveMaxPool2d, Source, False), (nn.AdaptiveAvgPool2d, torch.clone, True)],
)
def test_a_warm_loop_waits_at_most_once(stub, pool, wrap, in_memory):
    assert max(tiled_step(stub, pool, noise(), wrap, in_memory, WARM + 1)[1]) <= 1


@pytest.mark.parametrize("in_memory", [True, False])
def test_tiles_with_no_gradient_are_skipped_unless_they_are_not_finite(stub, in_memory):
    spoilt = noise()
    spoilt[..., 100, 20] = inf
    step = partial(tiled_step, stub, nn.AdaptiveMaxPool2d, in_memory=in_memory)
    # The saving depends on the grid, which is random.
    flops = [sum(step(x, seed=seed)[0] for seed in range(1, 5)) for x in (noise(), spoilt)]
    assert flops[0] < 0.8 * flops[1]


@pytest.mark.parametrize("wrap", [torch.clone, Source])
def test_background_is_computed_for_one_period(stub, wrap):
    blank = torch.full((1, 1, 240, 160), 0.9)
    blank[..., 10:30, 10:30] = noise((20, 20))
    flops = [
        tiled_step(stub, nn.AdaptiveAvgPool2d, x, wrap)[0] for x in (blank, noise(blank.shape))
    ]
    assert flops[0] < 0.8 * flops[1]


def test_background_after_steps_with_none_is_still_skipped(stub):
    tissue, blank = noise((1, 1, 80, 320)), torch.full((1, 1, 80, 320), 0.9)
    earlier = [tissue.double().cuda()] * 3

    def wrap(x):
        return earlier.pop() if earlier else x

    late = tiled_step(stub, nn.AdaptiveAvgPool2d, blank, wrap, steps=4)[0]
    assert late < 0.8 * tiled_step(stub, nn.AdaptiveAvgPool2d, tissue)[0]


def dropped(x, room):
    """Returns the mask of a tiled dropout that may take `room` bytes, and the report."""
    with random_tiles(0), mock.patch.object(Tiler, "_room_for_a_draw", return_value=room):
        model = snugfit.fit(nn.Sequential(nn.Dropout(0.3), nn.PReLU()).cuda(), "1GiB")
        torch.manual_seed(0)
        model(x).sum().backward()
        report = snugfit.report(model)
        snugfit.release(model)
    return x.grad != 0, report


@pytest.mark.parametrize("room", [0, 64 * MiB], ids=["hashed", "packed"])
def test_the_launches_of_a_dropout_do_not_grow_with_its_tiles(stub, dry, room):
    launches = []
    for side in 200, 1000:
        x = torch.ones(2, side, side, device="cuda", requires_grad=True)
        with stub.counting() as counts:
            tiles = dropped(x, room)[1].tiles
        launches.append(counts["kernels"])
    assert tiles > 1
    assert launches[1] <= launches[0]


@pytest.mark.parametrize("room", [0, 64 * MiB, 256 * MiB], ids=["hashed", "pieces", "whole"])
def test_the_report_says_whether_a_dropout_drew_other_numbers(room):
    x = torch.ones(8, 1000, 1001, device="cuda", requires_grad=True)
    torch.manual_seed(0)
    wanted, state = nn.Dropout(0.3)(x) != 0, torch.cuda.get_rng_state()
    mask, report = dropped(x, room)
    is_exact = torch.equal(mask, wanted) and torch.equal(torch.cuda.get_rng_state(), state)
    assert report.exactness == ("reordered" if is_exact else "redrawn")
    assert mask.float().mean().item() == pytest.approx(0.7, abs=0.002)
    # The stub's numbers depend on the size of a draw, and a card's do not.
    assert is_exact == (room > 64 * MiB if cuda_stub.ACTIVE else room > 0)

"""`parallelize(split="space")`, beside plain PyTorch in one process."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torchvision
from ranks import on_ranks, rank, size
from tiles import assert_close, float64, random_tiles
from torch import nn
from torch.nn import functional

import snugfit
from snugfit.checkpoint.streaming import is_paged
from snugfit.distributed import parallelize
from snugfit.errors import SharingWarning


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()

        def block(before, after, norm):
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), norm, nn.ReLU())

        self.down = block(3, width, nn.BatchNorm2d(width))
        self.middle = block(width, 2 * width, nn.GroupNorm(2, 2 * width))
        self.up = block(3 * width, width, nn.InstanceNorm2d(width, affine=True))
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(functional.max_pool2d(skip, 2))
        low = functional.interpolate(low, skip.shape[2:], mode="bilinear")
        return self.head(self.up(torch.cat([skip, low], 1)))


def resnet():
    return torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5)


def train(make, shape, steps, prepare=lambda model: model):
    torch.manual_seed(rank())
    model = prepare(parallelize(make(), split="space"))
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for step in range(steps):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(step), requires_grad=True)
        outputs.append(model(x))
        outputs[-1].sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert size() == 1 or snugfit.report(model).tiles >= size()
    return model.state_dict(), [output.detach() + 0 for output in outputs], x.grad


def stock_networks():
    with float64():
        return [train(resnet, (1, 3, 97, 131), 5), train(UNet, (2, 3, 67, 53), 5)]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_rank_has_the_weights_and_outputs_of_one_process(ranks):
    first, *others = on_ranks(ranks, stock_networks)
    assert_close(first, stock_networks())
    for other in others:
        assert_close(other, first, tolerance=0)


def cut_at_random(seeds):
    found = []
    for seed in seeds:
        with float64(), random_tiles(seed):
            budget = "256MiB" if size() > 1 else None
            fit = lambda model: snugfit.fit(model, budget) if budget else model  # noqa: E731, B023
            found.append(train(lambda: UNet(4), (2, 3, 23, 19), 1, fit))
    return found


def test_no_way_to_cut_or_to_store_the_tiles_changes_the_result():
    expected = cut_at_random([0])
    for found in on_ranks(3, cut_at_random, range(4)):
        assert_close(found, expected * 4)


class Slide:
    def __init__(self):
        self.pixels = np.random.default_rng(0).random((1, 3, 601, 500), np.float32)
        self.shape, self.dtype = self.pixels.shape, self.pixels.dtype
        self.was_read = np.zeros(self.shape, bool)

    def read(self, box):
        self.was_read[box] = True
        return self.pixels[box]


def on_a_lazy_source():
    torch.manual_seed(0)
    model, slide = UNet(), Slide()
    if size() > 1:  # budgets may differ, and `fit` may come first
        parallelize(snugfit.fit(model, (24 + 8 * rank()) * 2**20), split="space")
    output = model(slide if size() > 1 else torch.from_numpy(slide.pixels))
    written = np.zeros(output.shape, np.float32)
    output.square().mean().backward()
    share = slide.was_read.mean()
    snugfit.write(output, written)
    gradients = [p.grad for p in model.parameters()]
    return [torch.from_numpy(written), gradients], share, size() > 1 and snugfit.report(model)


def test_each_rank_reads_its_part_of_a_source_and_stays_in_its_budget():
    expected, *_ = on_a_lazy_source()
    for found, share, report in on_ranks(2, on_a_lazy_source):
        assert_close(found, expected, tolerance=1e-3)
        assert 0.49 < share < 0.55
        assert report.bytes_offloaded
        assert report.measured_peak <= 24 * 2**20


def paged_and_branching():
    """Twice in a step, with ops that have no rule, and with rank 0 looking at the weights."""

    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Conv2d(3, 16, 3, padding=1, padding_mode="circular")
            self.head = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))

        def forward(self, x):
            x = self.first(x).relu_()
            x = torch.fft.rfft2(x).abs() if x.mean() > 0 else x
            return self.head(functional.adaptive_max_pool2d(x, 8).flatten(1))

    with float64(), warnings.catch_warnings(action="error"):
        torch.manual_seed(0)
        model, x = parallelize(Branching(), split="space"), torch.randn(3, 3, 37, 30)
        optimizer = torch.optim.SGD(model.parameters(), 1e-7, momentum=0.9)
        if size() > 1:
            snugfit.fit(model, "40MiB", optimizer=optimizer)
            assert is_paged(model.head[0].weight)
        for _ in range(2):
            (model(x) * model(x.flip(3))).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            assert rank() or model.head[0].weight.norm().item()
        return copy.deepcopy(model.state_dict())


def test_paged_weights_branches_and_ops_without_rules():
    assert_close(on_ranks(2, paged_and_branching), [paged_and_branching()] * 2)


def with_dropout():
    torch.manual_seed(rank())
    model = nn.Sequential(nn.Dropout(), nn.Conv2d(4, 4, 1, bias=False))
    parallelize(model, split="space")
    x = torch.ones(1, 4, 100, 100, requires_grad=True)
    seen = []
    model[0].register_forward_hook(lambda *call: seen.append(call[2]))
    model(x).sum().backward()
    assert torch.equal(seen[0] != 0, x.grad != 0)
    return seen[0].detach(), model[1].weight.grad


def mistakes():
    model = parallelize(UNet(), split="space")
    with pytest.raises(ValueError, match=r"same sample, but rank 1 has other values"):
        model(torch.full((1, 3, 64, 64), float(rank())))
    spotted, slide = torch.ones(1, 3, 300, 301), Slide()
    spotted[0, 1, 200, 7] += rank()
    slide.pixels = np.flip(slide.pixels, 3) if rank() else slide.pixels
    for sample in spotted, slide:
        with pytest.raises(ValueError, match=r"same sample, but rank 1 has other values"):
            model(sample)
    with pytest.raises(ValueError, match=r"rank 1 has .*\(1, 3, 64, 65\)"):
        model(torch.ones(1, 3, 64, 64 + rank()))
    with pytest.warns(SharingWarning, match="too small to share among 2 ranks"):
        model(torch.ones(1, 3, 4, 4)).sum().backward()
    with pytest.raises(snugfit.BudgetError):
        snugfit.fit(model, "1GiB" if rank() else "100KiB")(torch.ones(1, 3, 256, 256))
    with pytest.raises(ValueError, match='"tile" has to be among the methods'):
        snugfit.fit(model, methods="recompute")(torch.ones(1, 3, 64, 64))
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings(
            "ignore", "Sparse invariant"
        )  # torch 2.11 warns whatever it is told
        snugfit.fit(model)(torch.ones(1, 3, 64, 64)).sum().backward()
    return with_dropout()


def test_mistakes_are_named_on_all_ranks_and_ranks_draw_alike():
    first, second = on_ranks(2, mistakes)
    assert_close(first, second, tolerance=0)
    assert 0.48 < first[0].count_nonzero() / first[0].numel() < 0.52

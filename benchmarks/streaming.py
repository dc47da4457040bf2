"""A frozen ResNet-50 under lightstream, at several tile sizes, and under snugfit. Needs Linux.

Usage: python -m benchmarks.streaming [SIDE [TILE ...]]
"""

import contextlib
import io
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import torchvision
from lightstream.modules.streaming import StreamingModule
from torch import Tensor, nn

import snugfit
from benchmarks.measuring import MiB, Point, baseline, isolated, point, shown

SIDE = 3072
TILES = 1632, 2016  # the least that cover it with 3 x 3 and with 2 x 2 tiles
STEPS = 2
LIBRARY_ALLOWANCE = 160  # MiB left out of the budget


def _job(side: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model = torchvision.models.resnet50(num_classes=2).eval().to(memory_format=torch.channels_last)
    return model, torch.randn(1, side, side, 3).permute(0, 3, 1, 2)


def _loss(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, logits.detach().argmin(1))


def _streamed(model: nn.Module, tile: int, cache: Path) -> StreamingModule:
    trunk = nn.Sequential(*list(model.children())[:-2])
    options = {"mean": [0] * 3, "std": [1] * 3, "verbose": False}
    options |= dict.fromkeys(["normalize_on_gpu", "statistics_on_cpu"], False)
    # Its constructor moves the model to CUDA whatever the options. The rest runs on a CPU.
    with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(trunk, "to"):
        return StreamingModule(trunk, tile, cache, add_keep_modules=[nn.BatchNorm2d], **options)


def _calibrate(tile: int, cache: Path) -> None:
    """lightstream works out its halos once, and keeps them in a file. That is not measured.
    They come out wrong in the channels-last format."""
    _streamed(torchvision.models.resnet50().eval(), tile, cache)


def _lightstream(side: int, tile: int, cache: Path) -> tuple[Point, list[float]]:
    before, (model, image) = baseline(), _job(side)
    trunk = _streamed(model, tile, cache)

    def step() -> None:
        model.zero_grad()
        trunk.zero_grad()  # it has its own copy of the first layer
        features = trunk(image).detach().requires_grad_()
        _loss(model.fc(features.mean((2, 3)))).backward()
        trunk.backward_streaming(image, features.grad)

    found = point(f"lightstream, tile {tile}", step, before, STEPS)
    return found, next(trunk.parameters()).grad.flatten().tolist()


def _snugfit(side: int, budget: int) -> tuple[Point, list[float]]:
    before, (model, image) = baseline(partial(snugfit.fit, budget="64MiB")), _job(side)
    snugfit.fit(model, budget * MiB)

    def step() -> None:
        model.zero_grad()
        _loss(model(image)).backward()

    found = point(f"snugfit in {budget} MiB", step, before, STEPS)
    return found, model.conv1.weight.grad.flatten().tolist()


def main(side: int = SIDE, *tiles: int) -> None:
    rivals = {}
    with tempfile.TemporaryDirectory() as folder:
        for tile in tiles or TILES:
            isolated(_calibrate, tile, cache := Path(folder, str(tile)))
            found, gradient = isolated(_lightstream, side, tile, cache)
            rivals[shown("frozen", found)] = torch.tensor(gradient)
    best, least = min(rivals, key=lambda rival: rival.seconds), min(r.mib for r in rivals)
    ours, gradient = isolated(_snugfit, side, int(least / 4) - LIBRARY_ALLOWANCE)
    shown("frozen", ours)
    speed, share = best.seconds / ours.seconds, ours.mib / best.mib
    gap = (torch.tensor(gradient) - rivals[best]).norm() / rivals[best].norm()
    print(f"{speed:.2f}x the speed of {best.way}, in {share:.0%} of its memory")
    print(f"the gradients of the first layer differ by {gap:.0e}")
    if speed < 2 or share > 1 / 4:
        sys.exit("snugfit was not twice as fast in a quarter of the memory")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

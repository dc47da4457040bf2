"""ResNet-50 and GPT-2 in plain torch, so that the benchmarks run offline. Each returns its loss."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = nn.Sequential(
            _convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        self.blocks, inputs = nn.Sequential(stem), 64
        for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
            for number in range(depth):
                self.blocks.append(Bottleneck(inputs, width, 1 if number or width == 64 else 2))
                inputs = 4 * width
        self.head = nn.Linear(inputs, 2)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(images).mean((2, 3))), labels)


class Decoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh")),
            *(nn.Linear(4 * width, width), nn.Dropout(0.1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self, depth: int = 12, width: int = 768) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(50257, width), nn.Embedding(1024, width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.blocks = nn.Sequential(*(Decoder(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.words(tokens) + self.places.weight[: tokens.shape[1]])
        logits = F.linear(self.norm(x), self.words.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class Job(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]

    def step(self) -> None:
        self.model.zero_grad()
        self.model(*self.inputs).backward()

    def checkpoint_each_block(self) -> None:
        for block in self.model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def resnet50(batch: int = 1, side: int = 2048) -> Job:
    images = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
    model = ResNet50().to(memory_format=torch.channels_last)
    return Job(model, (images, torch.randint(2, (batch,))))


def gpt2(batch: int = 2, tokens: int = 1024) -> Job:
    return Job(GPT2(), (torch.randint(50257, (batch, tokens)),))


JOBS: dict[str, Callable[..., Job]] = {"resnet50": resnet50, "gpt2": gpt2}

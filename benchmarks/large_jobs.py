"""Library models on inputs for which a single layer is too large for the budget."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import monai
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.models import resnet50


class LargeJob(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]
    criterion: nn.Module | None = None

    def step(self) -> None:
        self.model.zero_grad()
        self.loss().backward()


class Noise:
    """A region source that costs no memory: one patch of noise, over and over."""

    dtype = torch.float32

    def __init__(self, side: int) -> None:
        self.shape, self._patch = (1, 3, side, side), torch.randn(1, 3, 509, 509)

    def read(self, box: tuple[slice, ...]) -> Tensor:
        rows, columns = (torch.arange(part.start, part.stop) % 509 for part in box[2:])
        return self._patch[box[:2]].index_select(2, rows).index_select(3, columns)


def resnet(side: int = 2048, frozen: bool = False, lazy: bool = False) -> LargeJob:
    model, (images, labels) = resnet50(side=32 if lazy else side)
    model.train(not frozen)
    return LargeJob(model, partial(model, Noise(side) if lazy else images, labels))


def efficientnet() -> LargeJob:
    model = timm.create_model("efficientnet_b0").to(memory_format=torch.channels_last)
    images = torch.randn(1, 2048, 2048, 3).permute(0, 3, 1, 2)
    return LargeJob(model, lambda: F.cross_entropy(model(images), torch.tensor([1])))


def unet() -> LargeJob:
    model = monai.networks.nets.BasicUNet(2, 3, 3, norm=("group", {"num_groups": 8}))
    model.to(memory_format=torch.channels_last)
    images = torch.randn(1, 1536, 1536, 3).permute(0, 3, 1, 2)
    criterion, mask = nn.CrossEntropyLoss(), torch.randint(3, (1, 1536, 1536))
    return LargeJob(model, lambda: criterion(model(images), mask), criterion)


def dynunet(side: int, dtype: torch.dtype) -> LargeJob:
    """With deep supervision and a Dice loss. bfloat16 stands for autocast."""
    shape: Any = (3, 1, 4, [3] * 4, [1, 2, 2, 2], [2] * 3)
    model = monai.networks.nets.DynUNet(*shape, deep_supervision=True, deep_supr_num=2)
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    volume, mask = torch.randn(1, 1, side, side, side), torch.randint(4, (1, 1, side, side, side))
    if dtype is torch.float64:
        model, volume = model.double(), volume.double()

    def loss() -> Tensor:
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            heads = enumerate(model(volume).unbind(1))
            return torch.stack([criterion(head, mask) / 2**level for level, head in heads]).sum()

    return LargeJob(model, loss, criterion)


def llama() -> LargeJob:
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32000, (1, 8192))
    return LargeJob(model, lambda: model(tokens, labels=tokens).loss)

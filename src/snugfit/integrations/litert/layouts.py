"""A module as firmware calls it: one sample at a time, with a flat tuple of outputs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.integrations.litert.samples import Samples


class Deployed(torch.nn.Module):
    """A copy of a module for inference in float32, so that the user's own stays as it is. With
    `channels_last`, inputs and outputs of three axes or more have their second axis last."""

    def __init__(self, module: torch.nn.Module, channels_last: bool) -> None:
        super().__init__()
        self.net = copy.deepcopy(module).cpu().float()
        self.channels_last = channels_last
        self.requires_grad_(False).eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = (it.movedim(-1, 1) if self.moves_channels(it.ndim) else it for it in inputs)
        return tuple(map(self.laid_out, _tensors(self.net(*given))))

    def moves_channels(self, rank: int) -> bool:
        return self.channels_last and rank >= 3

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns one of the module's tensors as the C has it."""
        return tensor.movedim(1, -1).contiguous() if self.moves_channels(tensor.ndim) else tensor

    def runs_of(self, samples: Samples) -> list[Samples]:
        """Returns the inputs of each run, as batches of one."""
        return [*zip(*(self.laid_out(it).split(1) for it in samples), strict=True)]


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, tuple | list | Mapping):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors(item)
    elif result is not None:
        raise InputError(f"the module returns a {type(result).__name__}, and not only tensors")

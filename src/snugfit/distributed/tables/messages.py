"""Puts rows and numbers into the form that messages and barriers take."""

import struct
from collections.abc import Iterable
from itertools import pairwise

from torch import Tensor

from snugfit.distributed.group.messages import ByRank


def by_rank(tensor: Tensor, counts: Iterable[int]) -> dict[int, Tensor]:
    return dict(enumerate(tensor.split(list(counts))))


def partitioned(tensors: ByRank, count: int) -> list[dict[int, Tensor]]:
    """Splits each tensor's rows into `count` parts, and returns the parts of each partition."""
    if count == 1:
        return [dict(tensors)]
    parts: list[dict[int, Tensor]] = [{} for _ in range(count)]
    for rank, tensor in tensors.items():
        bounds = pairwise(len(tensor) * at // count for at in range(count + 1))
        for part, (start, stop) in zip(parts, bounds, strict=True):
            part[rank] = tensor[start:stop]
    return parts


def as_int(number: float) -> int:
    """Returns the bits of a float as an integer, since a barrier passes only integers."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def as_float(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])

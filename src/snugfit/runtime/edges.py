"""The tensors at the edges of a loop: what it reads tiles from, and writes tiles to."""

from collections.abc import Callable
from functools import partial
from math import prod
from operator import mul
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from snugfit.graph.access import Box, Operand, Shape, extents


class Edge(Protocol):
    """A tensor that a loop reads or writes tile by tile. A tile of None stands for zeros."""

    def fetch(self, box: Box) -> Callable[[], Tensor | None]:
        """Starts to read. The result waits for the tile, and is called once."""

    def write(self, box: Box, tile: Tensor | None) -> None: ...

    def flush(self) -> None:
        """Waits for all that was written."""


class Dense:
    """A tensor in memory. With no `stride`, it is laid out like the first tile that it is given."""

    def __init__(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, stride: Shape | None = None
    ) -> None:
        self._shape, self._stride = shape, stride
        self._kind = {"dtype": dtype, "device": device}
        self.tensor: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Dense":
        edge = Dense(tensor.shape, tensor.dtype, tensor.device)
        edge.tensor = tensor
        return edge

    def fetch(self, box: Box) -> Callable[[], Tensor | None]:
        return partial(self.at, box)

    def at(self, box: Box, like: Tensor | None = None) -> Tensor:
        if self.tensor is None and self._stride is not None:
            self.tensor = torch.empty_strided(self._shape, self._stride, **self._kind)  # type: ignore[arg-type]
        elif self.tensor is None:
            order = list(range(len(self._shape))) if like is None else axis_order(like)
            self.tensor = torch.empty_permuted(self._shape, order, **self._kind)  # type: ignore[arg-type]
        return cropped(self.tensor, box)

    def write(self, box: Box, tile: Tensor | None) -> None:
        if tile is None:
            self.at(box).zero_()
        elif self.tensor is None and self._can_adopt(tile):
            self.tensor = tile
        else:
            self.at(box, tile).copy_(tile)

    def flush(self) -> None:
        pass

    def _can_adopt(self, tile: Tensor) -> bool:
        fills = tile.untyped_storage().nbytes() == tile.nbytes
        is_dense = fills and tile.permute(axis_order(tile)).is_contiguous()
        is_same = (tile.shape, tile.dtype) == (self._shape, self._kind["dtype"])
        return is_dense and is_same and self._stride in (None, tile.stride())


def axis_order(tile: Tensor) -> list[int]:
    """Returns the axes of a tile, from the outermost in memory to the innermost."""
    strides = tile.stride()
    if 0 in strides:
        return list(range(tile.dim()))
    shape = tile.shape
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))


class Crop(NamedTuple):
    """A box, relative to the tile that holds it."""

    starts: Shape
    shape: Shape

    def of(self, tile: Tensor) -> Tensor:
        strides = tile.stride()
        offset = tile.storage_offset() + sum(map(mul, self.starts, strides))
        return tile.as_strided(self.shape, strides, offset)


def crop_of(box: Box, origin: Box) -> Crop | None:
    """Returns where `box` lies in a tile that covers `origin`, or None if it is all of it."""
    if box == origin:
        return None
    starts = [start - first for (start, _), (first, _) in zip(box, origin, strict=True)]
    return Crop((*starts,), extents(box))


def cropped(tile: Tensor, box: Box, origin: Box | None = None) -> Tensor:
    """Returns a view of `box`. `origin` is the box that the tile covers, if it is only a part."""
    if origin:
        return crop.of(tile) if (crop := crop_of(box, origin)) else tile
    shape = extents(box)
    return tile if shape == tile.shape else Crop(tuple([a for a, _ in box]), shape).of(tile)


def viewed(tile: Tensor, inner: Box, operand: Operand, box: Box) -> Tensor:
    """Returns a `box` of a strided operand, from the tile of the `inner` box of its buffer."""
    strands, base = operand.view, operand.base
    if strands is None or base is None:
        return tile
    order = [axis for strand in strands for axis in strand.axes]
    flat = tile.permute(order).reshape([prod([tile.shape[a] for a in s.axes]) for s in strands])
    shape, offset = extents(box), flat.storage_offset()
    strides = [0] * len(box)
    for strand, stride in zip(strands, flat.stride(), strict=True):
        first = 0
        for axis in strand.axes:
            first = first * base[axis] + inner[axis][0]
        offset += (strand.first(box) - first) * stride
        for axis, step in strand.steps:
            strides[axis] = step * stride
    # Kernels tell a memory format by the strides, even by those of an axis of one.
    for axis in reversed(range(len(box))):
        if operand.shape[axis] == 1:
            inside = zip(shape[axis + 1 :], strides[axis + 1 :], strict=True)
            strides[axis] = max([1, *(size * step for size, step in inside)])
    return flat.as_strided(shape, strides, offset)

"""Crops and pads tiles."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from snugfit.graph.access import Box, Span, extents, overlap, volume


def shifted(axis: int, by: int) -> Span:
    """Returns the span of an operand that starts at position `by` of the domain."""
    return Span(axis, low=-by, high=-by)


def within(tile: Tensor, box: Box, have: Box) -> Tensor:
    """Returns a view of a `box` of a tile that covers the box `have`."""
    pairs = zip(box, have, strict=True)
    return tile[tuple([slice(start - first, stop - first) for (start, stop), (first, _) in pairs])]


def refit(tile: Tensor, have: Box, want: Box, fill: float = 0) -> Tensor:
    """Returns the box `want`, with `fill` wherever the tile has nothing."""
    if have == want:
        return tile
    if (common := overlap(have, want)) == want:
        return within(tile, want, have)
    result = empty_as(tile, extents(want)).fill_(fill)
    if volume(common):
        within(result, common, want).copy_(within(tile, common, have))
    return result


def empty_as(tile: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns an empty tensor whose axes are in the same order in memory as those of `tile`."""
    order, strides, sizes = list(range(tile.dim())), tile.stride(), tile.shape
    if 0 not in strides:
        order.sort(key=lambda axis: (-strides[axis], sizes[axis] == 1))
    return torch.empty_permuted(shape, order, dtype=tile.dtype, device=tile.device)


def empty_channels_last(like: Tensor, shape: Sequence[int]) -> Tensor:
    rank = len(shape)
    order = (0, *range(2, rank), 1) if rank > 3 else range(rank)
    return torch.empty_permuted(shape, [*order], dtype=like.dtype, device=like.device)


def has_channels_last_strides(tile: Tensor) -> bool:
    """Returns whether it is dense in that format, with the usual stride even on an axis of one."""
    shape, strides, expected = tile.shape, tile.stride(), 1
    for axis in 1, *range(len(shape) - 1, 1, -1), 0:
        if strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True


def channels_last(tile: Tensor) -> Tensor:
    """Returns a tile in channels last, where windows run fastest and a strip is contiguous."""
    if tile.dim() < 4:
        return tile.contiguous()
    if has_channels_last_strides(tile):
        return tile
    dense = tile.movedim(1, -1).contiguous()
    return dense.view(-1).view(dense.shape).movedim(-1, 1)  # an axis of one gets its usual stride


def formatted(tile: Tensor, image: Sequence[int]) -> Tensor:
    """Returns a tile of an `image` for a window op: in channels last, unless it is whole samples.

    An accelerator takes those as it takes the whole batch, and they are contiguous in any format.
    """
    is_ready = not tile.is_cpu and tile.shape[1:] == image[1:] and tile.is_contiguous()
    return tile if is_ready else channels_last(tile)


def each(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    """Returns a size for each of `count` axes. torch lets one number stand for all of them."""
    return tuple(sizes) * count if len(sizes) == 1 else tuple(sizes)


def rebased(local: Tensor, box: Box, shape: Sequence[int]) -> Tensor:
    """Turns flat indices into a box into flat indices into the tensor that it is a box of."""
    return _reindexed(local, extents(box), [start for start, _ in box], shape)


def localised(flat: Tensor, box: Box, shape: Sequence[int]) -> Tensor:
    """Turns flat indices into a tensor into flat indices into a box of it."""
    return _reindexed(flat, shape, [-start for start, _ in box], extents(box))


def _reindexed(flat: Tensor, old: Sequence[int], shift: list[int], new: Sequence[int]) -> Tensor:
    # Each whole line or plane before an element adds its change of length.
    result = flat + sum(by * prod(new[axis + 1 :]) for axis, by in enumerate(shift))
    for axis in range(1, len(old)):
        if gap := new[axis] - old[axis]:  # division is slow, and a strip needs none
            result.add_(flat // prod(old[axis:]), alpha=gap * prod(new[axis + 1 :]))
    return result

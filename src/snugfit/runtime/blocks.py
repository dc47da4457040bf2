"""A tensor that lives in a slower tier, as the tiles that it was written in."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.graph.access import Box, Shape, extents, overlap, volume
from snugfit.runtime.edges import axis_order, cropped
from snugfit.runtime.extents import Copy, Piece
from snugfit.runtime.transfers import Backing, Transfer

# A read of more runs than this, and of shorter ones, takes what lies between them too.
_MOST_RUNS, _SHORT_RUN = 256, 16384


class _Part(NamedTuple):
    """Stands for a `Copy` in a transfer of only some of its bytes."""

    pieces: list[Piece]


class _Block(NamedTuple):
    box: Box
    copy: Copy | None  # None if it is all zeros


class Blocks:
    """The boxes that are written must form a grid. Any box can be read.

    Below the public methods, boxes have their axes in the order of the blocks' bytes.
    """

    def __init__(
        self, tier: str, backing: Backing, shape: Shape, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.tier, self.nbytes = tier, 0
        self._backing, self._dtype, self._device = backing, dtype, device
        self._order: list[int] | None = None
        self._starts: list[list[int]] = [[] for _ in shape]
        self._blocks: dict[tuple[int, ...], _Block] = {}
        self._writing: tuple[Transfer, Any] | None = None

    def write(self, box: Box, tile: Tensor | None) -> None:
        self.flush()
        copy = None
        if tile is not None:
            self._order = self._order or axis_order(tile)
            dense = tile.permute(self._order).contiguous()
            copy = self._backing.reserve(dense.nbytes)
            skipped = dense.storage_offset() * dense.itemsize
            pairs: Any = [(dense.untyped_storage(), _Part(_run(copy, 0, dense.nbytes, skipped)))]
            self._writing = self._backing.store(pairs), pairs
            self.nbytes += dense.nbytes
        self._blocks[tuple(start for start, _ in box)] = _Block(box, copy)
        for starts, (start, _) in zip(self._starts, box, strict=True):
            if bisect_left(starts, start) == bisect_right(starts, start):
                insort(starts, start)

    def flush(self) -> None:
        if self._writing:
            self._writing[0].wait()
            self._writing = None

    def fetch(self, box: Box) -> Callable[[], Tensor | None]:
        blocks = list(self._within(box))
        if not any(block.copy for block in blocks):
            return lambda: None
        wanted = self._ordered(box)
        tile = torch.empty(extents(wanted), dtype=self._dtype, device=self._device)
        pieces: list[Piece] = []
        for block in blocks:
            there = self._ordered(block.box)
            common = overlap(there, wanted)
            if block.copy is None:
                cropped(tile, common, wanted).zero_()
            elif runs := self._runs(block.copy, there, wanted, common):
                pieces += runs
            else:
                self._sift(block.copy, there, common, cropped(tile, common, wanted))
        pairs: Any = [(tile.untyped_storage(), _Part(pieces))]
        transfer = self._backing.load(pairs)

        def arrived() -> Tensor:
            transfer.wait()
            assert self._order is not None
            return tile.permute([self._order.index(axis) for axis in range(len(box))])

        return arrived

    def copy_to(self, tensor: Tensor) -> None:
        for box, _ in self._blocks.values():
            tile = self.fetch(box)()
            cropped(tensor, box).zero_() if tile is None else cropped(tensor, box).copy_(tile)

    @property
    def largest_block(self) -> int:
        return max(volume(block.box) for block in self._blocks.values()) * self._dtype.itemsize

    def _within(self, box: Box) -> Iterator[_Block]:
        corners = (
            starts[bisect_right(starts, start) - 1 : bisect_left(starts, stop)]
            for starts, (start, stop) in zip(self._starts, box, strict=True)
        )
        return map(self._blocks.__getitem__, product(*corners))

    def _ordered(self, box: Box) -> Box:
        assert self._order is not None
        return tuple([box[axis] for axis in self._order])

    def _runs(self, copy: Copy, there: Box, wanted: Box, common: Box) -> list[Piece]:
        """Stretches that are unbroken both in the block and in the tile; none if too many."""
        outer = len(common) - 1
        while outer > 0 and there[outer] == common[outer] == wanted[outer]:
            outer -= 1
        length = volume(common[outer:]) * self._dtype.itemsize
        if volume(common[:outer]) > _MOST_RUNS and length < _SHORT_RUN:
            return []
        offsets = (self._offsets(box, common, outer) for box in (there, wanted))
        return [p for at, to in zip(*offsets, strict=True) for p in _run(copy, at, length, to)]

    def _offsets(self, box: Box, common: Box, outer: int) -> list[int]:
        """Where, in a dense `box`, each index on the `outer` axes of `common` begins."""
        offsets = [0]
        steps = _strides(extents(box), self._dtype.itemsize)
        for axis, ((start, stop), (first, _)) in enumerate(zip(common, box, strict=True)):
            indices = range(start - first, (stop if axis < outer else start + 1) - first)
            offsets = [offset + index * steps[axis] for offset in offsets for index in indices]
        return offsets

    def _sift(self, copy: Copy, there: Box, common: Box, target: Tensor) -> None:
        """Reads all from the first element to the last, in stretches no larger than `target`."""
        steps, size = _strides(extents(there), 1), self._dtype.itemsize
        limit, stack = max(target.numel(), _SHORT_RUN), [common]
        while stack:
            shape = extents(part := stack.pop())
            span = 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
            if span > limit:
                axis = next(axis for axis, n in enumerate(shape) if n > 1)
                start, stop = part[axis]
                halves = (start, (start + stop) // 2), ((start + stop) // 2, stop)
                stack += [(*part[:axis], half, *part[axis + 1 :]) for half in halves]
                continue
            stretch = torch.empty(span, dtype=self._dtype, device=self._device)
            pieces = _run(copy, self._offsets(there, part, 0)[0], span * size, 0)
            pairs: Any = [(stretch.untyped_storage(), _Part(pieces))]
            self._backing.load(pairs).wait()
            cropped(target, part, common).copy_(stretch.as_strided(shape, steps))


def _strides(shape: Shape, unit: int) -> list[int]:
    return [unit * prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _run(copy: Copy, offset: int, nbytes: int, start: int) -> list[Piece]:
    """The pieces that pair `nbytes` of a copy from `offset` with those of a buffer from `start`."""
    found = []
    for piece in copy.pieces:
        low, high = max(offset, piece.start), min(offset + nbytes, piece.start + piece.nbytes)
        if low < high:
            found.append(Piece(start + low - offset, piece.place + low - piece.start, high - low))
    return found

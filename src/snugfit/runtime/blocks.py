"""A tensor that lives in a slower tier, as the tiles that it was written in."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.backends.streams import Transfer
from snugfit.graph.access import Box, Shape, extents, overlap, volume, whole
from snugfit.graph.loops import WHOLE_READ_PARTS
from snugfit.runtime.bands import LONG_RUN, Part, band_widths, is_one_band, parts_of
from snugfit.runtime.edges import axis_order, cropped
from snugfit.runtime.extents import BLOCK, Copy, Piece, joined, whole_blocks
from snugfit.runtime.transfers import Backing

_FEW_RUNS = 4  # so many are read straight into a tile, however short they are


class _Block(NamedTuple):
    box: Box
    copy: Copy | None  # None if it is all zeros


Stored = list[tuple[Box, Copy]]
Parts = list[tuple[Copy, Part]]


class Blocks:
    """A tensor in a slower tier, stored as a grid of blocks.

    The boxes that are written must form a grid. Any box can be read; `read` is the smallest that is
    expected.

    Below the public methods, boxes have their axes in the order of the blocks' bytes.
    """

    def __init__(
        self,
        tier: str,
        backing: Backing,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        read: Shape | None = None,
    ) -> None:
        self.tier, self.nbytes = tier, 0
        self._backing, self._dtype, self._device = backing, dtype, device
        self._shape, self._read = shape, read or shape
        self._order: list[int] = []  # these two follow from the first tile
        self._widths = shape
        self._starts: list[list[int]] = [[] for _ in shape]
        self._blocks: dict[tuple[int, ...], _Block] = {}
        self._writing: tuple[Transfer, Any] | None = None
        self._origin = None

    def lay_over(self, copy: Copy, order: list[int]) -> "Blocks":
        """Makes this one block, over the copy of a dense tensor with its axes in `order`."""
        self._order, self._origin = order, copy.origin
        self._widths, self._starts = self._ordered(self._shape), [[0] for _ in self._shape]
        self._blocks = {(0,) * len(order): _Block(whole(self._shape), copy)}
        return self

    def as_copy(self, order: list[int]) -> Copy:
        """Returns the tensor as one dense copy with its axes in `order`, rewritten if need be."""
        self.flush()
        outer = next((axis for axis in order if self._shape[axis] > 1), order[0])
        blocks = sorted(self._blocks.values(), key=lambda block: block.box)
        are_strips = len(blocks) == len(self._starts[outer]) and self._order == order
        copies = [block.copy for block in blocks if block.copy]
        if are_strips and self._widths == self._ordered(self._shape) and len(copies) == len(blocks):
            return joined(copies)
        strips = Blocks(self.tier, self._backing, self._shape, self._dtype, self._device)
        box, rows = list(whole(self._shape)), self._shape[outer]
        at_once = max(1, rows // len(blocks))
        for first in range(0, rows, at_once):
            box[outer] = first, min(rows, first + at_once)
            strip = self._empty(*(extents((*box,))[axis] for axis in order))
            tile, there = self.fetch((*box,))(), strip.permute(_inverse(order))
            there.zero_() if tile is None else there.copy_(tile)
            del tile
            strips.write((*box,), there)
        strips.flush()
        return joined([block.copy for block in strips._blocks.values() if block.copy])

    def write(self, box: Box, tile: Tensor | None) -> None:
        self.flush()
        copy = None
        if tile is not None:
            if not self.nbytes:
                self._order = axis_order(tile)
                sizes = self._ordered(self._shape), self._ordered(self._read)
                self._widths = band_widths(*sizes, self._dtype.itemsize)
            dense = self._in_bands(tile.permute(self._order).to(self._dtype), self._ordered(box))
            copy = self._backing.reserve(dense.nbytes)
            skipped = int(dense.storage_offset()) * dense.itemsize
            pairs = [(dense.untyped_storage(), Copy(self.tier, copy.run(0, dense.nbytes, skipped)))]
            self._writing = self._backing.store(pairs), pairs
            self.nbytes += dense.nbytes
        corner = tuple([start for start, _ in box])
        self._blocks[corner] = _Block(box, copy)
        for starts, start in zip(self._starts, corner, strict=True):
            if bisect_left(starts, start) == bisect_right(starts, start):
                insort(starts, start)

    def flush(self) -> None:
        if self._writing:
            self._writing[0].wait()
            self._writing = None

    def fetch(self, box: Box) -> Callable[[], Tensor | None]:
        blocks = list(self._within(box))
        stored = [(there, copy) for there, copy in blocks if copy]
        if not stored:
            return lambda: None
        filled = self._read_strips(stored, box) or self._read_parts(stored, box)

        def arrived() -> Tensor:
            tile = filled().permute(_inverse(self._order))
            for block in blocks:
                if not block.copy:
                    cropped(tile, overlap(block.box, box), box).zero_()
            return tile

        return arrived

    def copy_to(self, tensor: Tensor) -> None:
        for box, _ in self._blocks.values():
            tile = self.fetch(box)()
            cropped(tensor, box).zero_() if tile is None else cropped(tensor, box).copy_(tile)
            del tile

    @property
    def bytes_to_gather(self) -> int:
        """The bytes of staging that `copy_to` takes beside its tensor."""
        copies = 1 if self._widths == self._ordered(self._shape) else 2
        return copies * max(volume(box) for box, _ in self._blocks.values()) * self._dtype.itemsize

    def _within(self, box: Box) -> Iterator[_Block]:
        corners = [
            starts[bisect_right(starts, start) - 1 : bisect_left(starts, stop)]
            for starts, (start, stop) in zip(self._starts, box, strict=True)
        ]
        return map(self._blocks.__getitem__, product(*corners))

    def _ordered(self, by_axis: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(by_axis.__getitem__, self._order))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _in_bands(self, tile: Tensor, box: Box) -> Tensor:
        if is_one_band(box, self._widths):
            return tile.contiguous()
        dense, first = self._empty(tile.numel()), tile.storage_offset()
        for part in parts_of(box, self._widths, box, tile.stride(), self._dtype.itemsize):
            source = tile.as_strided(part.shape, part.tile_strides, first + part.tile_offset)
            dense.as_strided(part.shape, part.block_strides, part.block_offset).copy_(source)
        return dense

    def _has_long_runs(self, part: Part) -> bool:
        length = part.run_length
        return prod(part.shape) <= _FEW_RUNS * length or length * self._dtype.itemsize >= LONG_RUN

    def _read_strips(self, stored: Stored, box: Box) -> Callable[[], Tensor] | None:
        """Starts to read, if the box and the blocks are ranges of the bytes of a dense tensor."""
        sizes, shape = self._ordered(self._shape), self._ordered(extents(box))
        at = next((at for at, size in enumerate(sizes) if size > 1), None)
        if at is None or self._widths != sizes or shape[at + 1 :] != sizes[at + 1 :]:
            return None
        axis, row = self._order[at], prod(sizes[at + 1 :]) * self._dtype.itemsize
        (first, last), pieces = box[axis], []
        for there, copy in stored:
            start, stop = there[axis]
            if volume(there) * self._dtype.itemsize != (stop - start) * row:
                return None
            low, high = max(start, first), min(stop, last)
            pieces += copy.run((low - start) * row, (high - low) * row, (low - first) * row)
        return self._read_direct(pieces, shape)

    def _read_parts(self, stored: Stored, box: Box) -> Callable[[], Tensor]:
        wanted, size = self._ordered(box), self._dtype.itemsize
        shape = extents(wanted)
        strides = tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])
        parts = [
            (copy, part)
            for there, copy in stored
            for part in parts_of(self._ordered(there), self._widths, wanted, strides, size)
        ]
        if not all(self._has_long_runs(part) for _, part in parts):
            return self._read_staged(parts, shape)
        pieces = []
        for copy, part in parts:
            for there, here in part.runs():
                pieces += copy.run(there * size, part.run_length * size, here * size)
        return self._read_direct(pieces, shape)

    def _read_direct(self, pieces: list[Piece], shape: Shape) -> Callable[[], Tensor]:
        """Starts to read straight into a tile. The result waits for it."""
        tile = self._empty(*shape)
        wait = self._load(tile, pieces)

        def arrived() -> Tensor:
            wait()
            return tile

        return arrived

    def _read_staged(self, parts: Parts, shape: Shape) -> Callable[[], Tensor]:
        """Reads whole spans into a staging buffer, no more than the tile's size at a time."""
        limit = prod(shape) // (WHOLE_READ_PARTS if prod(shape) == prod(self._shape) else 1)
        limit += max(limit // 32, BLOCK)
        left = deque((copy, short) for copy, part in parts for short in part.within(limit))
        under_way = [self._stage(left, limit)]

        def filled() -> Tensor:
            tile = self._empty(*shape)
            under_way.pop()(tile)
            while left:
                self._stage(left, limit)(tile)
            return tile

        return filled

    def _stage(self, parts: deque[tuple[Copy, Part]], limit: int) -> Callable[[Tensor], None]:
        """Takes the first of `parts`, and starts to read them. The result puts them in a tile."""
        spans: list[tuple[Copy, int, int, int]] = []  # a copy's bytes, and where they are staged
        taken: list[tuple[Part, int]] = []
        used, size = 0, self._dtype.itemsize
        while parts:
            copy, part = parts[0]
            first = part.block_offset * size
            # Whole blocks suit direct I/O, and parts that meet within one share a transfer.
            span = copy, first - first % BLOCK, whole_blocks(first + part.span * size), used
            if (
                is_joined := spans
                and spans[-1][0] is copy
                and spans[-1][1] <= span[1] <= spans[-1][2]
            ):
                span = copy, spans[-1][1], max(span[2], spans[-1][2]), spans[-1][3]
            _, low, high, staged = span
            if taken and staged + high - low > limit * size:
                break
            spans[len(spans) - bool(is_joined) :] = [span]
            taken.append((parts.popleft()[1], (staged + first - low) // size))
            used = staged + high - low
        staging = self._empty(used // size)
        pieces = [piece for copy, low, high, at in spans for piece in copy.run(low, high - low, at)]
        wait = self._load(staging, pieces)

        def put(tile: Tensor) -> None:
            wait()
            for part, first in taken:
                found = staging.as_strided(part.shape, part.block_strides, first)
                tile.as_strided(part.shape, part.tile_strides, part.tile_offset).copy_(found)

        return put

    def _load(self, tensor: Tensor, pieces: list[Piece]) -> Callable[[], Any]:
        pairs = [(tensor.untyped_storage(), Copy(self.tier, pieces, origin=self._origin))]
        return self._backing.load(pairs).wait


def _inverse(order: list[int]) -> list[int]:
    return list(map(order.index, range(len(order))))

"""Where the elements of a block lie among its bytes. Axes are in the order of those bytes.

A reader of square tiles needs a sliver of each block beside its own. So a block is laid out as
narrow *bands*, one after another, and little more than the sliver has to be read.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from snugfit.graph.access import Box, Range, Shape, extents, overlap, volume

LONG_RUN = 2**18  # bytes that are worth a transfer of their own
_BANDS = 8  # across the width that a reader asks for, shared among the axes that it cuts


class Part(NamedTuple):
    """A `box` within a `band`, which is dense from element `start` of its block."""

    box: Box
    band: Box
    start: int

    @property
    def strides(self) -> list[int]:
        shape = extents(self.band)
        return [prod(shape[axis + 1 :]) for axis in range(len(shape))]

    @property
    def stretch(self) -> Range:
        """From its first element to just after its last."""
        triples = list(zip(self.box, self.band, self.strides, strict=True))
        first = self.start + sum([(low - origin) * step for (low, _), (origin, _), step in triples])
        return first, first + 1 + sum([(high - low - 1) * step for (low, high), _, step in triples])

    def starts(self, outer: int) -> list[int]:
        """The first element for each index on the `outer` axes."""
        found = [self.stretch[0]]
        for size, step in zip(extents(self.box[:outer]), self.strides, strict=False):
            found = [first + index * step for first in found for index in range(size)]
        return found

    def within(self, limit: int) -> Iterator["Part"]:
        """The same elements, in parts that stretch over no more than `limit`."""
        first, last = self.stretch
        if last - first <= limit:
            yield self
            return
        axis = next(axis for axis, size in enumerate(extents(self.box)) if size > 1)
        low, high = self.box[axis]
        for half in pairwise((low, (low + high) // 2, high)):
            box = (*self.box[:axis], half, *self.box[axis + 1 :])
            yield from self._replace(box=box).within(limit)


def band_widths(shape: Shape, read: Shape, itemsize: int) -> Shape:
    """For a tensor that is read in boxes as small as `read`."""
    outermost = next((axis for axis, size in enumerate(read) if size > 1), len(read))
    cut = [axis for axis in range(outermost + 1, len(shape)) if read[axis] < shape[axis]]
    if not cut or prod(read[cut[-1] :]) * itemsize >= LONG_RUN:
        return shape
    count = max(2, _BANDS // len(cut))
    return tuple(-(-read[a] // count) if a in cut else size for a, size in enumerate(shape))


def parts_of(block: Box, widths: Shape, wanted: Box) -> Iterator[Part]:
    """What a block has of a box, band by band."""
    common, lines = overlap(block, wanted), []
    for (low, high), (first, last), width in zip(block, common, widths, strict=True):
        starts = range(first - first % width, last, width)
        lines.append([(max(low, start), min(high, start + width)) for start in starts])
    for band in product(*lines):
        before = (
            volume((*band[:axis], (block[axis][0], band[axis][0]), *block[axis + 1 :]))
            for axis in range(len(block))
        )
        yield Part(overlap(band, common), band, sum(before))

"""Pooling. The op itself runs on a tile as if that were a little image, which starts at a multiple
of the stride. It pads where it likes; the windows that it gets wrong by that are cropped off."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit._torch.dispatch import schema_of
from snugfit.capture.rules.boxes import each, empty_as, formatted, localised, refit
from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError
from snugfit.capture.rules.table import rule
from snugfit.graph.access import Box, Range, Span, Tile, extents, volume


class _Axis(NamedTuple):
    stride: int
    size: int
    dilation: int
    padding: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation

    def to_image(self, at: int) -> Span:
        # Some kernels want a whole window of real data.
        before = -(-self.reach // self.stride) * self.stride * bool(self.padding or self.ceil_mode)
        return Span(at, self.stride, 1, -before, max(self.reach, self.stride - 1))

    def to_windows(self, at: int) -> Span:
        return Span(at, 1, self.stride, self.padding - self.reach + self.stride - 1, self.padding)

    def windows_of(self, image: Range) -> Range:
        """Returns the windows that the op computes if it is given just this range of the image."""
        length, first = image[1] - image[0] + self.padding, image[0] // self.stride
        room = length + self.padding - self.reach - 1 + (self.stride - 1) * self.ceil_mode
        last = room // self.stride
        return first, first + last + (not self.ceil_mode or last * self.stride < length)


class _Pool:
    def __init__(self, cut: Lowering) -> None:
        args, count = cut.args, 3 if "3d" in cut.name else 2
        self.shape, self._device = args.self.layout.shape, cut.device
        self.lead = lead = len(self.shape) - count
        self._op = getattr(torch.ops.aten, cut.name.removesuffix("_backward")).default
        self._options = [cut.get(a.name) for a in schema_of(self._op).arguments[1:]]
        sizes = args.stride or args.kernel_size, args.kernel_size, cut.get("dilation", [1])
        columns = (each(column, count) for column in (*sizes, args.padding, [args.ceil_mode]))
        self.axes = list(map(_Axis, *columns))
        placed = list(enumerate(self.axes, lead))
        self.to_image: list[Any] = [*range(lead), *(axis.to_image(at) for at, axis in placed)]
        self.to_windows: list[Any] = [*range(lead), *(axis.to_windows(at) for at, axis in placed)]

    def run(self, tile: Tile, part: Tensor, which: int) -> Tensor:
        """Returns one of the op's results for a tile. Indices count from the tile's own corner."""
        returned = self._op(self.formatted(part, self.shape), *self._options)
        pooled = returned if isinstance(returned, Tensor) else returned[which]
        return refit(pooled, self.windows_of(tile.boxes[0]), tile.box)

    def formatted(self, part: Tensor, whole: Sequence[int]) -> Tensor:
        return formatted(part, whole) if self.lead == 2 else part.contiguous()

    def windows_of(self, image: Box) -> Box:
        return *image[: self.lead], *map(_Axis.windows_of, self.axes, image[self.lead :])

    def image_of(self, windows: Box) -> Box:
        spans = list(zip(self.to_image, windows, self.shape, strict=True))[self.lead :]
        return *windows[: self.lead], *(span.of(part, size) for span, part, size in spans)

    def corners(self, windows: Box, image: Box) -> Tensor:
        """Returns the flat index into `image` at which each window starts."""
        triples = zip(self.axes, windows[self.lead :], image[self.lead :], strict=True)
        lines = [(w[0] * a.stride - a.padding - i[0], w[1] - w[0], a.stride) for a, w, i in triples]
        return self._flat(lines, image)

    def places(self, image: Box) -> Tensor:
        """Returns the flat index of each place in a window, counted from the window's corner."""
        return self._flat([(0, axis.size, axis.dilation) for axis in self.axes], image).flatten()

    def last_place(self, image: Box) -> int:
        pairs = zip(self.axes, extents(image[self.lead :]), strict=True)
        return reduce(lambda outer, pair: outer * pair[1] + pair[0].reach, pairs, 0)

    def _flat(self, lines: list[tuple[int, int, int]], image: Box) -> Tensor:
        """Returns the flat indices of a grid, given its first, count and step on each axis."""
        terms = []
        for at, (first, count, step) in enumerate(lines, self.lead + 1):
            unit = volume(image[at:])
            ends = first * unit, (first + count * step) * unit
            terms.append(torch.arange(*ends, step * unit, device=self._device))
        return reduce(lambda outer, inner: outer[..., None] + inner, terms)


_WINDOWS = "by windows, with a halo"


@rule("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d", _WINDOWS)
def pool(cut: Lowering) -> None:
    geometry, domain = _Pool(cut), cut.result.layout.shape
    cut.tile(
        lambda tile, part: geometry.run(tile, part, 0),
        *(domain, [(cut.args.self, geometry.to_image)], [(cut.result, range(len(domain)))]),
        workspace=16 * prod(domain),
        uniform=True,
    )
    if len(cut.results) > 1:
        _indices(cut, geometry)


def _indices(cut: Lowering, geometry: _Pool) -> None:
    """Adds the kernels for the indices of a max pool.

    On a flat background, rounding picks a window's maximum, and two tiles could disagree. So each
    choice is made once, and kept as a place in the window: mostly one byte.
    """
    domain, image = cut.result.layout.shape, tuple((0, size) for size in geometry.shape)
    inner = zip(geometry.axes[1:], geometry.shape[geometry.lead + 1 :], strict=True)
    if any(axis.reach >= size for axis, size in inner):  # a flat index would not tell the place
        raise WholeError
    dtype = torch.uint8 if prod(axis.size for axis in geometry.axes) <= 256 else torch.int32
    choices, everywhere = cut.temporary(domain, dtype), range(len(domain))

    def choose(tile: Tile, part: Tensor) -> Tensor:
        places = geometry.places(tile.boxes[0])
        table = places.new_zeros(geometry.last_place(tile.boxes[0]) + 1, dtype=dtype)
        table[places] = torch.arange(len(places), dtype=dtype, device=places.device)
        flat = geometry.run(tile, part, 1) - geometry.corners(tile.box, tile.boxes[0])
        return _looked_up(table, flat)

    def expand(tile: Tile, part: Tensor) -> Tensor:
        places = geometry.places(image)
        # Where no kernel has run, as on a dry stub, the codes are any bytes.
        flat = _looked_up(places, part.int().clamp(0, len(places) - 1))
        return flat.add_(geometry.corners(tile.box, image))

    operands = [(cut.args.self, geometry.to_image)]
    cut.tile(
        *(choose, domain, operands, [(choices, everywhere)]),
        workspace=24 * prod(domain),
        once=True,
        uniform=True,
    )
    cut.tile(expand, domain, [(choices, everywhere)], [(cut.results[1], everywhere)])


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    """Returns the table's entries at `indices`, which are dense, in the layout of those."""
    found = table.index_select(0, indices.as_strided([indices.numel()], [1]))
    return found.as_strided(indices.shape, indices.stride())


@rule(
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward""",
    _WINDOWS,
)
def unpool(cut: Lowering) -> None:
    geometry, again, pooled = _Pool(cut), cut.again(), cut.args.grad_output.layout.shape

    def compute(tile: Tile, gradient: Tensor, *indices: Tensor) -> Tensor:
        if not gradient.numel():
            return empty_as(gradient, extents(tile.box)).zero_()
        image, lead = geometry.image_of(tile.boxes[0]), geometry.lead
        # The kernel checks no index, and a tile that is only timed has made-up ones.
        last = volume(image[lead:]) - 1
        local = (localised(i, image[lead:], geometry.shape[lead:]).clamp_(0, last) for i in indices)
        gradient, *rest = (
            geometry.formatted(refit(part, tile.boxes[0], geometry.windows_of(image)), pooled)
            for part in (gradient, *local)
        )
        blank = geometry.formatted(empty_as(gradient, extents(image)), geometry.shape)
        return refit(again(tile, gradient, blank, *rest), image, tile.box)

    by_windows = filter(None, (cut.args.grad_output, cut.get("indices")))
    cut.tile(
        *(compute, geometry.shape, [(ref, geometry.to_windows) for ref in by_windows]),
        [(cut.result, range(len(geometry.shape)))],
        gates=FIRST,
        workspace=24 * cut.args.grad_output.layout.numel + cut.result.nbytes,
    )

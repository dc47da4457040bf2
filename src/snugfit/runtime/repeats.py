"""Computes a tile that repeats itself, such as one of blank background, for one period only.

A constant input stays constant in a forward pass. Its gradient does not: each stride on the way
back doubles the period.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from math import gcd, lcm, prod
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.graph.access import Access, Range, Shape, Tile, extents, whole
from snugfit.runtime.edges import Crop, axis_order, crop_of, cropped

# An axis of one would lose its place in the memory format, so a constant has a period of two.
_PERIODS = (2, 4, 8, 16, 32)
_LEAST_GAIN = 4
_GROWTH = 32  # periods that one copy adds; with more, its short inner loop would be slow
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Repeating(NamedTuple):
    """Stands for a tile of `shape`, which is `core` over and over."""

    core: Tensor
    shape: Shape
    tile: Tensor | None = None  # all of it, if that is in memory anyway

    def period(self, axis: int) -> int | None:
        return self.core.shape[axis] if self.core.shape[axis] < self.shape[axis] else None

    def dense(self) -> Tensor:
        core = self.core
        if core.shape == self.shape:
            return core
        if self.tile is not None:
            return self.tile
        kind = {"dtype": core.dtype, "device": core.device}
        tile = torch.empty_permuted(self.shape, axis_order(core), **kind)  # type: ignore[arg-type]
        filled = list(whole(core.shape))
        cropped(tile, (*filled,)).copy_(core)
        for axis in reversed(axis_order(core)):
            filled[axis], done = (0, self.shape[axis]), core.shape[axis]
            lines = cropped(tile, (*filled,))
            while left := self.shape[axis] - done:
                length, count = min(done, left), min(_GROWTH, left // done) or 1
                target = lines.narrow(axis, done, count * length).unflatten(axis, (count, length))
                target.copy_(lines.narrow(axis, 0, length).unsqueeze(axis))
                done += count * length
        return tile


Part = Tensor | Repeating


def dense(part: Part) -> Tensor:
    return part.dense() if isinstance(part, Repeating) else part


def crop(part: Part, where: Crop | None) -> Part:
    if where is None:
        return part
    if not isinstance(part, Repeating):
        return where.of(part)
    core = part.core
    for axis, (start, size) in enumerate(zip(*where, strict=True)):
        if not (period := part.period(axis)):
            core = core.narrow(axis, start, size)
            continue
        if shift := start % period:
            core = torch.empty_like(core).copy_(core.roll(-shift, axis))
        core = core.narrow(axis, 0, min(period, size))
    return Repeating(core, where.shape, None if part.tile is None else where.of(part.tile))


def uniform_axes(access: Access, position: int) -> list[int]:
    """Returns the axes of an operand along which its op treats every position alike."""
    spans = access.operands[position].spans
    return [axis for axis, span in enumerate(spans) if span and span.axis in access.uniform]


def with_repeats(access: Access, operands: list[Part]) -> list[Part]:
    """Returns the operands, with each that repeats itself as a `Repeating`."""
    return [_folded(part, uniform_axes(access, at)) for at, part in enumerate(operands)]


def uploaded(tile: Tensor, device: torch.device) -> Part:
    """Starts to copy a tile from the host; only one period of it, if it repeats itself."""
    part = _folded(tile, range(tile.dim())) if tile.device != device else tile
    if isinstance(part, Repeating) and part.core.numel() * _LEAST_GAIN <= tile.numel():
        return Repeating(part.core.contiguous().to(device, non_blocking=True), part.shape)
    return tile.to(device, non_blocking=True)


def probed_periods(size: int) -> list[int]:
    """Returns the period of a constant, and one that is a multiple of all others that fit."""
    periods = _periods_within(size)
    return periods[:1] + periods[1:][-1:]


def _periods_within(size: int) -> list[int]:
    return [period for period in _PERIODS if 2 * period <= size]


def differs(tile: Tensor, axis: int, period: int) -> Tensor:
    """Returns a flag on the device that is false if the tile has this period."""
    return torch.ne(*_shifted(tile, axis, period, tile.shape[axis] - period)).any()


def folded_by(tile: Tensor, periods: Mapping[int, int]) -> Part:
    """Returns a tile that is known to have these periods, by axis."""
    core = tile
    for axis, period in periods.items():
        core = core.narrow(axis, 0, period)
    return tile if core.shape == tile.shape else Repeating(core, tuple(tile.shape), tile)


def _folded(part: Part, axes: Iterable[int]) -> Part:
    if isinstance(part, Repeating):
        return part
    core = part
    for axis in axes:
        size = core.shape[axis]
        periods = _periods_within(size)
        if periods and _recurs(core, axis, periods[-1], 1):  # tissue ends here, and at once
            fitting = (period for period in periods if _recurs(core, axis, period, size - period))
            core = core.narrow(axis, 0, next(fitting, size))
    return part if core.shape == part.shape else Repeating(core, tuple(part.shape), part)


def _recurs(tile: Tensor, axis: int, period: int, length: int) -> bool:
    return torch.equal(*_shifted(tile, axis, period, length))


def _shifted(tile: Tensor, axis: int, period: int, length: int) -> tuple[Tensor, Tensor]:
    # Bits are compared: 0.0 equals -0.0, but their reciprocals are opposite infinities.
    if tile.is_floating_point() and not tile.is_neg():
        tile = tile.view(_INTEGERS.get(tile.itemsize, torch.int8))
    return tile.narrow(axis, 0, length), tile.narrow(axis, period, length)


def computed(
    compute: Callable[[Tile, list[Tensor]], Sequence[Tensor]],
    access: Access,
    tile: Tile,
    operands: list[Part],
) -> Sequence[Part]:
    """Computes a tile of which some operands repeat, for as few positions as those allow."""
    periods = _periods(access, tile, operands)
    if prod(extents(tile.box)[axis] / period for axis, period in periods.items()) < _LEAST_GAIN:
        return compute(tile, list(map(dense, operands)))
    shares = (
        _shares(extent, periods.get(axis), axis in access.reduced)
        for axis, extent in enumerate(tile.box)
    )
    totals: list[Tensor] = []
    for choice in product(*shares):
        box, counts = zip(*choice, strict=True)
        boxes = tuple(operand.needed(box) for operand in access.operands)
        short = list(map(dense, map(crop, operands, map(crop_of, boxes, tile.boxes))))
        parts, count = compute(Tile(box, boxes), short), prod(counts)
        if totals:
            for total, part in zip(totals, parts, strict=True):
                total.add_(part, alpha=count)
        else:
            totals = [part if count == 1 else part.mul_(count) for part in parts]
    pairs = zip(totals, access.results, strict=True)
    return [Repeating(total, extents(result.made(tile.box))) for total, result in pairs]


def _periods(access: Access, tile: Tile, operands: list[Part]) -> dict[int, int]:
    """Returns, by axis of the domain, the number of positions after which the work repeats."""
    periods = dict.fromkeys(access.uniform, _PERIODS[0])
    for operand, part in zip(access.operands, operands, strict=True):
        for at, (span, size) in enumerate(zip(operand.spans, operand.shape, strict=True)):
            if span and span.axis in periods:
                period = isinstance(part, Repeating) and part.period(at)
                if period and span.is_inside(tile.box[span.axis], size):
                    own = period * span.per // gcd(period * span.per, span.step)
                    periods[span.axis] = lcm(periods[span.axis], own)
                else:
                    del periods[span.axis]
    return {axis: period for axis, period in periods.items() if period < extents(tile.box)[axis]}


def _shares(extent: Range, period: int | None, is_summed: bool) -> list[tuple[Range, int]]:
    """Returns the ranges of an axis that have to be computed, and how many times each counts."""
    start, stop = extent
    if not period:
        return [(extent, 1)]
    count, rest = divmod(stop - start, period) if is_summed else (1, 0)
    return [((start, start + period), count), *[((start, start + rest), 1)] * bool(rest)]

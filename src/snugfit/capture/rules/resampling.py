"""Interpolation, adaptive averages and mirrored paddings, and their gradients.

Each is a banded matrix along each axis. The matrices are not derived here: they are read from
torch's own kernel, by running it on a comb of ones. So every mode and every rounding is its own.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from snugfit._torch import settings
from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError
from snugfit.capture.rules.table import rule
from snugfit.capture.tile_kernel import exact
from snugfit.graph.access import Range, Span, Tile

_WIDEST = 10  # source positions that one result reads, with room to spare, at a scale of one
_PROBED_AT_ONCE = 2**16  # elements
_ACROSS = 2  # the width of a probe: torch's antialiased kernels get a width of one wrong
_SHRINKS = 64  # a result this many times smaller than its source is summed over tiles of that


class _Band(NamedTuple):
    rows: Tensor
    columns: Tensor
    weights: Tensor
    span: Span

    def product(self, lines: Tensor, have: Range, want: Range) -> Tensor:
        """Returns the rows `want` of the result, from the rows `have` of the source."""
        inside = (self.rows >= want[0]) & (self.rows < want[1])
        inside &= (self.columns >= have[0]) & (self.columns < have[1])
        places = torch.stack([self.rows[inside] - want[0], self.columns[inside] - have[0]])
        size = want[1] - want[0], have[1] - have[0]
        matrix = torch.sparse_coo_tensor(places, self.weights[inside], size, check_invariants=False)
        flat = lines.reshape(size[1], prod(lines.shape[1:])).to(self.weights.dtype).contiguous()
        return torch.sparse.mm(matrix, flat)  # type: ignore[no-any-return]


class _DeviceBand:
    """A band that is copied to an accelerator once, so that no tile waits for the device."""

    def __init__(self, band: _Band, size: int, device: torch.device) -> None:
        self._band, self._size, self._device = band, size, device

    @cached_property
    def _compressed(self) -> tuple[list[int], Tensor, Tensor, Tensor]:
        """The matrix in CSR form: row starts on the host and the device, columns and weights."""
        rows, order = self._band.rows.sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(self._size + 1))
        parts = starts, self._band.columns[order], self._band.weights[order]
        return starts.tolist(), *(part.to(self._device) for part in parts)  # type: ignore[return-value]

    def product(self, lines: Tensor, have: Range, want: Range) -> Tensor:
        on_host, starts, columns, weights = self._compressed
        first, stop, count = on_host[want[0]], on_host[want[1]], have[1] - have[0]
        flat = weights.new_empty(count + 1, prod(lines.shape[1:]))
        flat[:count].view(lines.shape).copy_(lines)
        flat[count].zero_()  # stands for the rows of other tiles
        local = columns[first:stop] - have[0]
        local = local.where((local >= 0) & (local < count), count)
        offsets, factors = starts[want[0] : want[1]] - first, weights[first:stop]
        return embedding_bag(local, flat, offsets, mode="sum", per_sample_weights=factors)


def _applied(
    band: _Band | _DeviceBand, part: Tensor, axis: int, have: Range, want: Range
) -> Tensor:
    others = sorted(set(range(part.dim())) - {axis}, key=lambda a: -part.stride()[a])
    lines = part.permute(axis, *others)
    made = band.product(lines, have, want).view(want[1] - want[0], *lines.shape[1:])
    return made.movedim([*range(part.dim())], [axis, *others])


def _names(*families: str) -> str:
    return " ".join(f"{name} {name}_backward" for family in families for name in family.split())


@rule(
    _names(
        *(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3)),
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d",
        "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _adaptive_avg_pool2d _adaptive_avg_pool3d",
        *(f"reflection_pad{n}d replication_pad{n}d" for n in (1, 2, 3)),
    ),
    "as a banded matrix along each axis",
    is_cached=False,  # its matrices may be on a device
)
def resample(cut: Lowering) -> None:
    source, shape = cut.refs[0], cut.result.layout.shape
    if not source.layout.dtype.is_floating_point:
        raise WholeError
    count = int(next(letter for letter in cut.name if letter.isdigit()))
    lead, sizes = len(shape) - count, source.layout.shape
    bands = {}
    for axis in range(lead, len(shape)):
        options = tuple(_along(cut, axis - lead, count, sizes[axis], shape[axis]))
        line = cut.op, options, axis - lead, count, sizes[axis], shape[axis]
        bands[axis] = _band(*line, exact(source.layout.dtype))
    sums = prod(sizes) > _SHRINKS * prod(shape)
    matrices = {
        axis: band if cut.backend.shares_ram else _DeviceBand(band, shape[axis], cut.device)
        for axis, band in bands.items()
    }

    def compute(tile: Tile, part: Tensor) -> Tensor:
        for axis in reversed(bands):
            want = (0, shape[axis]) if sums else tile.box[axis]
            part = _applied(matrices[axis], part, axis, tile.boxes[0][axis], want)
        return part

    everywhere: list[Any] = list(range(len(shape)))
    spans = [*range(lead), *(band.span._replace(axis=axis) for axis, band in bands.items())]
    cut.tile(
        *(compute, sizes if sums else shape, [(source, everywhere if sums else spans)]),
        [(cut.result, [*range(lead), *[None] * count] if sums else everywhere)],
        gates=FIRST,
        workspace=2 * max(prod(sizes), prod(shape)) * exact(source.layout.dtype).itemsize,
    )


def _along(cut: Lowering, axis: int, count: int, source: int, result: int) -> Any:
    """Yields the op's arguments after the first, for a line along one spatial axis."""
    before, after = (result, source) if cut.name.endswith("backward") else (source, result)
    scales = [name for name in vars(cut.args) if name.startswith("scale")]
    for name, value in list(vars(cut.args).items())[1:]:
        if name in ("output_size", "input_size"):
            size = after if name == "output_size" else before
            yield name, tuple(size if at == axis else _ACROSS for at in range(count))
        elif name == "padding":
            yield name, tuple(p * (at // 2 == count - 1 - axis) for at, p in enumerate(value))
        elif name in scales:
            yield name, value if name == scales[axis] else None
        else:
            yield name, None if name == "self" else value


@lru_cache(64)
def _band(
    op: Callable[..., Tensor],
    options: Any,
    axis: int,
    count: int,
    source: int,
    result: int,
    dtype: torch.dtype,
) -> _Band:
    padding = max(map(abs, dict(options).get("padding", [0])))
    teeth = min(source, ceil((_WIDEST + 6 * padding) * max(1, source / result)))
    chunk = max(1, _PROBED_AT_ONCE // max(source, result))
    found = []
    with settings.bare(), torch.no_grad():
        for first in range(0, teeth, chunk):
            phases = torch.arange(first, min(teeth, first + chunk))
            combs = (torch.arange(source) % teeth == phases[:, None]).to(dtype)
            args = dict(options)
            if "input_size" in args:
                args["input_size"] = (1, len(phases), *args["input_size"])
            if "self" in args:
                args["self"] = _as_image(combs.new_zeros(len(phases), result), axis, count)
            image = op(_as_image(combs, axis, count), *args.values())
            answer = image[0].movedim(1 + axis, 1).reshape(len(phases), result, -1)[..., 0]
            phase, rows = answer.nonzero(as_tuple=True)
            found.append((rows, phases[phase], answer[phase, rows]))
        rows, phases, weights = map(torch.cat, zip(*found, strict=True))
        # Within one comb's period of where a row is centred, a phase names a single column.
        start = ((2 * rows + 1) * source // (2 * result) - teeth // 2).clamp(0, source - teeth)
        columns = start + (phases - start) % teeth
        low = int((columns * result - rows * source).min())
        high = int((columns * result - rows * source).max())
    return _Band(rows, columns, weights, Span(0, source, result, low, high))


def _as_image(lines: Tensor, axis: int, count: int) -> Tensor:
    """Returns an image with a channel for each line, along one of `count` spatial axes."""
    wide = lines.view(*lines.shape, *[1] * (count - 1)).expand(-1, -1, *[_ACROSS] * (count - 1))
    return wide.movedim(1, 1 + axis)[None].contiguous()

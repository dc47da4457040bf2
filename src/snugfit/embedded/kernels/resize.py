"""RESIZE_NEAREST_NEIGHBOR and RESIZE_BILINEAR.

Positions are worked out here and kept in tables, so that the spans are those of the very indices
that the C reads, however its compiler rounds.
"""

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Kernel, Read, grid_of
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    integers,
    operands,
    require,
    require_shape,
    result,
    suffix_of,
)
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.graph.access import Span

_MOST_POSITIONS = 2**16 - 1
_HALF = np.float32(0.5)


class _Side(NamedTuple):
    size: int
    new_size: int
    align_corners: bool
    half_pixel_centers: bool

    @property
    def ratio(self) -> tuple[int, int]:
        ends = self.align_corners and self.new_size > 1
        return self.size - ends, self.new_size - ends

    @property
    def positions(self) -> Array:
        """The position in the input of each result, in float32, which decides the ties."""
        centres = np.arange(self.new_size, dtype=np.float32) + _HALF * self.half_pixel_centers
        return np.asarray(centres * np.divide(*np.array(self.ratio, np.float32)))


# For each new position: the first old one that it reads, and the weight of the one after that.
Sampling = Callable[[_Side], tuple[Array, Array]]


def _nearest(side: _Side) -> tuple[Array, Array]:
    chosen = np.floor(side.positions.astype(np.float64) + side.align_corners / 2)
    return chosen.clip(0, side.size - 1), np.zeros(side.new_size)


def _linear_f32(side: _Side) -> tuple[Array, Array]:
    positions = side.positions - _HALF * side.half_pixel_centers
    return divmod(positions.clip(0, side.size - 1), np.float32(1))


def _linear_fixed(side: _Side) -> tuple[Array, Array]:
    old, new = side.ratio
    step = (1024 * old + new // 2) // new
    positions = np.arange(side.new_size) * step + (step // 2 - 512) * side.half_pixel_centers
    firsts, weights = divmod(positions.clip(0, 1024 * (side.size - 1)), 1024)
    return firsts, weights.astype(np.uint16)


_SAMPLINGS: dict[str, Sampling] = {
    "sf_resize_nearest": _nearest,
    "sf_resize_bilinear_f32": _linear_f32,
    "sf_resize_bilinear_s8": _linear_fixed,
    "sf_resize_bilinear_s16": _linear_fixed,
}


@register_kernel("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
def resize(layer: Layer) -> Kernel:
    (x, given), y = operands(layer, 2), result(layer)
    require(len(x.shape) == 4, f"its input is {x.layout}, and needs 4 axes")
    require(given.size == 2, f"its size is {given.layout}, and not a height and a width")
    (batch, height, width, depth), (new_height, new_width) = x.shape, integers(given, "size")
    require_shape(y, (batch, new_height, new_width, depth))
    require(
        max(batch * height, batch * new_height, width, new_width) <= _MOST_POSITIONS,
        f"it has more than {_MOST_POSITIONS} rows or columns",
    )
    modes = [bool(layer.options.get(it)) for it in ("align_corners", "half_pixel_centers")]
    if is_bilinear := layer.op == "RESIZE_BILINEAR":
        require(not all(modes), "it has both align_corners and half_pixel_centers")
        common_type(x, y, among=REALS)
        function = f"sf_resize_bilinear_{suffix_of(y)}"
    else:
        function = "sf_resize_nearest"
        common_type(x, y, among=(x.dtype,))

    down, across = _Side(height, new_height, *modes), _Side(width, new_width, *modes)
    if batch == height == new_height == 1:  # a sequence streams along its length
        down, across = across, down
    (rows, downs), (columns, rights) = map(_SAMPLINGS[function], (down, across))
    # The images of a batch are one below the other.
    rows, downs = np.add.outer(np.arange(batch) * down.size, rows).ravel(), np.tile(downs, batch)
    tables = {"rows": rows.astype(np.uint16), "columns": columns.astype(np.uint16)}
    tables |= {"downs": downs, "rights": rights} if is_bilinear else {}
    spans = (
        _span(0, down.size, down.new_size, rows, downs),
        _span(1, across.size, across.new_size, columns, rights),
    )
    return Kernel(
        f"{function}($in0, $out0, $part, {', '.join(f'${name}' for name in tables)});",
        (Read(x, (batch * down.size, across.size), *spans),),
        (y,),
        (len(rows), len(columns)),
        tables,
        flops=8 * y.size * is_bilinear,
    )


def take_pixels(x: Tensor, y: Tensor, rows: Array, columns: Array) -> Kernel | None:
    """Returns a kernel that copies these rows and columns of the grid of `x`, each of which is near
    its own place. None if there are too many."""
    if max(*grid_of(x), *grid_of(y)) > _MOST_POSITIONS:
        return None
    down, across = (_span(axis, 1, 1, it, np.zeros(1)) for axis, it in enumerate((rows, columns)))
    return Kernel(
        "sf_resize_nearest($in0, $out0, $part, $rows, $columns);",
        (Read(x, grid_of(x), down, across),),
        (y,),
        grid_of(y),
        {"rows": rows.astype(np.uint16), "columns": columns.astype(np.uint16)},
    )


def _span(axis: int, size: int, new_size: int, firsts: Array, weights: Array) -> Span:
    """Returns the narrowest span with the slope of the sizes that covers what each
    position reads."""
    step, per = (it // gcd(size, new_size) for it in (size, new_size))
    offsets = firsts.astype(np.int64) * per - np.arange(len(firsts)) * step
    high = int((offsets + per * (weights > 0)).max())
    return Span(axis, step, per, min(int(offsets.min()) + per - 1, high), high)

"""Ops that put tensors together, pad them, or make them from nothing."""

from itertools import accumulate, product
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from snugfit.embedded.kernel import Kernel, grid_axes
from snugfit.embedded.kernels.checks import (
    axis_of,
    integers,
    operands,
    optional,
    require,
    require_shape,
    result,
)
from snugfit.embedded.kernels.lines import AxisStep, Walk, broadcast_shape
from snugfit.embedded.kernels.pieces import MOST_PIECES, Piece, register_pieces
from snugfit.embedded.kernels.resize import take_pixels
from snugfit.embedded.network import Layer, Tensor


@register_pieces("CONCATENATION")
def concatenate(layer: Layer) -> list[Piece]:
    parts, y = operands(layer, max(1, len(layer.inputs))), result(layer)
    activation = layer.options.get("fused_activation_function", "NONE")
    require(activation == "NONE", f"it has a fused {activation}")
    axis = axis_of(layer.options.get("axis", 0), len(y.shape))
    for part in parts:
        require(len(part.shape) == len(y.shape), f"it joins {part.layout} into {y.layout}")
        require_shape(part, (*y.shape[:axis], part.shape[axis], *y.shape[axis + 1 :]), "input")
        _require_same_scale(part, y, "inputs")
    *starts, total = accumulate((part.shape[axis] for part in parts), initial=0)
    require(total == y.shape[axis], f"its inputs add up to {total}, and not {y.shape[axis]}")
    return [
        Piece(Walk.straight(part), Walk.straight(y).starting(axis, start), part.shape)
        for part, start in zip(parts, starts, strict=True)
    ]


@register_pieces("PACK")
def pack(layer: Layer) -> list[Piece]:
    parts, y = operands(layer, max(1, len(layer.inputs))), result(layer)
    shape = parts[0].shape
    axis = axis_of(layer.options.get("axis", 0), len(shape) + 1)
    require_shape(y, (*shape[:axis], len(parts), *shape[axis:]))
    for part in parts:
        require_shape(part, shape, "input")
    moves: list[AxisStep | None] = [*map(AxisStep, range(len(shape)))]
    moves.insert(axis, None)
    return [
        Piece(
            Walk.straight(part)._replace(moves=tuple(moves)),
            Walk.straight(y).starting(axis, at),
            (*shape[:axis], 1, *shape[axis:]),
        )
        for at, part in enumerate(parts)
    ]


@register_pieces("PAD", "PADV2")
def pad(layer: Layer) -> list[Piece]:
    x, y, widths = _padding(layer)
    if value := optional(layer, 2):
        _require_same_scale(value, y, "value")
    outside = _filled(y, value) if value else zeros_of(y)
    inside = Piece(Walk.straight(x), Walk.straight(y, [it for it, _ in widths]), x.shape)
    return [outside, inside] if y.shape != x.shape else [inside]


def _mirrored_pixels(layer: Layer) -> Kernel | None:
    """Returns a kernel for a layer that pads only rows and columns, since a piece that goes
    backwards does not stream."""
    x, y, widths = _padding(layer)
    axes, mode = grid_axes(x), layer.options.get("mode", "REFLECT").lower()
    padded = {axis for axis, pair in enumerate(widths) if any(pair)}
    if not padded or axes != grid_axes(y) or not padded <= set(axes):
        return None
    tables = [np.pad(np.arange(x.shape[axis]), widths[axis], mode) for axis in axes]
    return take_pixels(x, y, tables[0], tables[1] if axes[1:] else np.zeros(1, int))


@register_pieces("MIRROR_PAD", streamed=_mirrored_pixels)
def mirror_pad(layer: Layer) -> list[Piece]:
    x, y, widths = _padding(layer)
    mode = layer.options.get("mode", "REFLECT")
    require(mode in ("REFLECT", "SYMMETRIC"), f"its mode is {mode}")
    skip, sides = int(mode == "REFLECT"), []
    for size, (before, after) in zip(x.shape, widths, strict=True):
        require(max(before, after) <= size - skip, f"it pads an axis of {size} by too much")
        # Each has its starts in the input and in the output, its step and its count.
        left = before - 1 + skip, 0, -1, before
        right = size - 1 - skip, before + size, -1, after
        sides.append([it for it in (left, (0, before, 1, size), right) if it[3]])
    require(prod(map(len, sides)) <= MOST_PIECES, "it pads too many axes")
    pieces = []
    for box in product(*sides):
        sources, targets, steps, counts = (tuple(it[at] for it in box) for at in range(4))
        moves = tuple(AxisStep(*it) for it in enumerate(steps))
        pieces.append(Piece(Walk(x, sources, moves), Walk.straight(y, targets), counts))
    return pieces


@register_pieces("BROADCAST_TO")
def broadcast_to(layer: Layer) -> list[Piece]:
    (x, shape), y = operands(layer, 2), result(layer)
    require_shape(y, tuple(integers(shape, "shape")))
    require_shape(y, broadcast_shape(x.shape, y.shape))
    return [Piece.whole(Walk.broadcast(x, len(y.shape)), y)]


@register_pieces("TILE")
def tile(layer: Layer) -> list[Piece]:
    (x, given), y = operands(layer, 2), result(layer)
    times = integers(given, "multiples")
    require(len(times) == len(x.shape), "it needs a multiple for each axis")
    require_shape(y, tuple(size * n for size, n in zip(x.shape, times, strict=True)))
    require(y.size, "its output is empty")
    # An axis of one item is broadcast, in one piece.
    counts = tuple(size if size > 1 else n for size, n in zip(x.shape, times, strict=True))
    require(y.size <= MOST_PIECES * prod(counts), f"it repeats more than {MOST_PIECES} times")
    starts = product(*(range(0, *it) for it in zip(y.shape, counts, strict=True)))
    return [Piece(Walk.broadcast(x, len(counts)), Walk.straight(y, it), counts) for it in starts]


@register_pieces("FILL")
def fill(layer: Layer) -> list[Piece]:
    (shape, value), y = operands(layer, 2), result(layer)
    require_shape(y, tuple(integers(shape, "shape")))
    return [_filled(y, value)]


@register_pieces("ZEROS_LIKE", reads_input=False)
def zeros_like(layer: Layer) -> list[Piece]:
    (x,), y = operands(layer, 1), result(layer)
    require_shape(y, x.shape)
    return [_filled(y, _literal(0, y))]


@register_pieces("SHAPE", reads_input=False)
def shape_of(layer: Layer) -> list[Piece]:
    (x,), y = operands(layer, 1), result(layer)
    require(y.dtype in ("int32", "int64"), f"its output is {y.dtype}, not int32 or int64")
    require_shape(y, (len(x.shape),))
    return [Piece.whole(Walk.straight(_literal(x.shape, y)), y)]


def zeros_of(y: Tensor) -> Piece:
    """Returns the piece that fills a tensor with what stands for 0."""
    return _filled(y, _literal(y.quantization.zero_points[0] if y.quantization else 0, y))


def _padding(layer: Layer) -> tuple[Tensor, Tensor, list[tuple[int, int]]]:
    """Returns the input, the output, and the widths before and after each axis."""
    (x, paddings), y = operands(layer, 2), result(layer)
    require_shape(paddings, (len(x.shape), 2), "list of paddings")
    widths = integers(paddings, "paddings")
    require(min(widths, default=0) >= 0, "it has a negative padding")
    before, after = widths[::2], widths[1::2]
    require_shape(y, tuple(map(sum, zip(before, x.shape, after, strict=True))))
    return x, y, list(zip(before, after, strict=True))


def _filled(y: Tensor, value: Tensor) -> Piece:
    require(value.size == 1, f"its value is {value.layout}, and not one number")
    return Piece.whole(Walk(value, (0,) * len(value.shape), (None,) * len(y.shape)), y)


def _literal(values: ArrayLike, like: Tensor) -> Tensor:
    data = np.array(values, like.dtype)
    return Tensor(like.name, data.shape, like.dtype, data=data)


def _require_same_scale(x: Tensor, y: Tensor, role: str) -> None:
    if y.dtype != "float32" and x.quantization and y.quantization:
        require(
            x.quantization[:2] == y.quantization[:2],
            f"its {role} must have the scale and the zero point of its output",
        )
